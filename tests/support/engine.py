"""Driving an engine, and making its memory short."""

import functools

import numpy as np

from tests.support.script import saying
from zoo.engine import room


def only_caches_count(monkeypatch, free):
    """A device with `free` bytes beside the weights. A tiny model's work space would dwarf its caches."""
    monkeypatch.setattr("zoo.memory.plan.free_device_bytes", lambda: free)
    monkeypatch.setattr("zoo.memory.plan.MemoryPlan.work", 0)
    monkeypatch.setattr(room, "_needs", functools.cache(room._needs.__wrapped__))


def drain(engine):
    ended = []
    while engine.busy:
        ended += engine.step()
    return ended


def assert_same_reply(reply, expected):
    """A cancelled reply is the beginning of the whole one."""
    count = reply.new_tokens if reply.finish_reason == "cancelled" else expected.new_tokens
    assert reply.token_ids == expected.token_ids[:count]
    if expected.logprobs is not None:
        np.testing.assert_allclose(reply.logprobs, expected.logprobs[:count], rtol=1e-4, atol=1e-5)
    if reply.finish_reason != "cancelled":
        assert (reply.text, reply.finish_reason) == (expected.text, expected.finish_reason)


def assert_drafts_change_nothing(model):
    """The script repeats itself with changes, so rounds are partly right. The log-probabilities show the state."""
    script = [*range(1, 9), *range(1, 7), 20, *range(1, 7), 21, 3, 4, 5, 22, 23]
    options = {"logits_processor": saying(*script), "max_new_tokens": len(script), "logprobs": True, "ignore_eos": True}
    reply = model.generate([30, 31, 32], speculate="ngram", **options)
    assert_same_reply(reply, model.generate([30, 31, 32], **options))
    assert 0 < reply.acceptance < 1
