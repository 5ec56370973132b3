"""A grammar's masks reach a loop that keeps running. Without a Hopper card, an emulator runs the kernel."""

import functools
import time

import jax
import numpy as np
import pytest

import zoo
from tests.gpu.operands import lowered_for_hopper
from tests.support import threads
from tests.support.tiny import DENSE, write_checkpoint
from zoo.engine import grammar
from zoo.engine.runner import Runner
from zoo.layers.kernels import mailbox
from zoo.layers.kernels.dispatch import cuda_generation
from zoo.layers.kernels.threads import call

pytest.importorskip("llguidance")
SCHEMA = {"type": "array", "items": {"enum": ["red", "blue", 17]}, "minItems": 3, "maxItems": 5}


@pytest.fixture(autouse=True)
def require_gpu():
    """Takes the place of the folder's."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_checkpoint(DENSE, folder := tmp_path_factory.mktemp("model"))
    return zoo.load(folder, dtype="float32")


@pytest.fixture
def ask(monkeypatch):
    if cuda_generation() != 9:
        monkeypatch.setattr(call, "run", threads.run)
    return lambda: monkeypatch.setattr(Runner, "can_ask_host", True)


def replies(model):
    """Two rows under the grammar, which end at different times, beside a free one. And the engine's steps."""
    engine, drawn, steps = model.engine(), {"temperature": 1.0, "max_new_tokens": 40}, 0
    requests = [engine.submit([5, 6 + seed], json_schema=SCHEMA, seed=seed, **drawn) for seed in (0, 1)]
    requests.append(engine.submit([5, 9], seed=2, ignore_eos=True, **drawn))
    while engine.busy:
        steps, _ = steps + 1, engine.step()
    return [(request.reply.token_ids, request.reply.finish_reason) for request in requests], steps


def test_replies_are_the_same_in_fewer_bursts_and_when_the_host_is_late(model, ask, monkeypatch):
    expected, steps = replies(model)
    ask()
    found, fewer = replies(model)
    assert found == expected and fewer < steps

    def slowly(self, mask, amend=grammar.Guide.amend):
        time.sleep(0.6 * mailbox.PATIENCE_SECONDS)
        amend(self, mask)

    monkeypatch.setattr(grammar.Guide, "amend", slowly)
    found, more = replies(model)
    assert found == expected and more > fewer


def test_an_error_on_the_host_is_raised_and_the_program_ends(ask):
    box = mailbox.Mailbox(2, 3)
    with pytest.raises(ZeroDivisionError), box.answering(lambda _: 1 // 0):
        _, in_time = jax.device_get(jax.jit(mailbox.ask, static_argnums=3)(box.address, 1, np.array([4, 5]), 3))
    assert not in_time


def test_the_kernel_lowers():
    assert "ask_host" in lowered_for_hopper(
        functools.partial(mailbox.ask, size=9), np.zeros(2, np.int32), 1, np.ones(3)
    )
