"""The engine's choices for a Hopper GPU, with the CPU running the programs. The kernels have tests of their own."""

import dataclasses
import types

import numpy as np
import pytest

import zoo
from tests.support.engine import assert_same_reply
from tests.support.tiny import HYBRID, picture, token_ids
from tests.support.tokenizer import IMAGE_PAD
from zoo.models.programs import SHARED_PROGRAMS, WITHOUT_TRITON

DRAWN = {"temperature": 1.0, "seed": 0, "ignore_eos": True, "logprobs": True, "max_new_tokens": 6}


def as_on_hopper(patch):
    for module in ("engine.batch", "engine.room", "steps.tokens"):
        patch.setattr(f"zoo.{module}.mosaic", types.SimpleNamespace(available=lambda dtype: True))
    for module in ("engine.room", "engine.scheduler", "inputs.buckets"):
        patch.setattr(f"zoo.{module}.on_cpu", lambda: False)


def test_replies_and_steps_are_those_of_the_cpu(hybrid, monkeypatch):
    def work(model):
        prompts = [[*token_ids(70), row] for row in range(3)]
        seeing = model.generate([5, IMAGE_PAD, 6], images=[picture(64, 64)], **DRAWN)
        logits, _ = model.decode_step(model.params, model.init_cache(capacity=8), np.array([3]), donate=True)
        return [seeing, *model.generate_batch(prompts, **DRAWN)], logits

    expected, logits = work(hybrid)
    as_on_hopper(monkeypatch)
    replies, stepped = work(dataclasses.replace(hybrid))
    for reply, wanted in zip(replies, expected, strict=True):
        assert_same_reply(reply, wanted)
    np.testing.assert_allclose(stepped, logits, atol=1e-5)


@pytest.mark.parametrize(("weights", "programs"), [("int8", WITHOUT_TRITON), ("mixed4", SHARED_PROGRAMS)])
def test_only_weights_that_the_kernels_read_are_prefilled_without_triton(monkeypatch, weights, programs):
    """This model's widths are no whole runs of mixed4."""
    as_on_hopper(monkeypatch)
    assert zoo.random(HYBRID, quantize=weights).engine().runner.prefill_programs is programs
