"""How an engine schedules for a server, whose requests come one by one."""

import pytest

from tests.support.engine import assert_same_reply, drain
from zoo.engine.room import served_slots


@pytest.fixture
def engine(dense, monkeypatch):
    """With an accelerator's patience, and a CPU's shapes."""
    monkeypatch.setattr("zoo.engine.scheduler.on_cpu", lambda: False)
    engine = dense.engine(slots=16)
    engine.scheduler.pools.serving = True
    return engine


def submit(engine, number, tokens):
    return engine.submit([number] * 10, max_new_tokens=tokens, ignore_eos=True)


def test_a_crowded_server_gathers_prompts_but_not_for_long(engine, dense, passes):
    running = [submit(engine, number, 200) for number in range(12)]
    engine.step()
    assert [len(request.token_ids) for request in running] == [1] * 8 + [0] * 4
    engine.step()
    early = submit(engine, 20, 2)
    engine.step()
    assert not early.token_ids
    late = submit(engine, 21, 2)
    engine.step()
    assert early.token_ids and late.token_ids and passes == [(8, 16, 80), (8, 16, 40), (8, 16, 20)]
    engine.step()
    assert late.done and not engine.prefix_bytes
    lone = submit(engine, 22, 2)
    for _ in range(3):
        engine.step()
    assert lone.token_ids and passes[3:] == [(1, 32, 10)]
    drain(engine)
    assert engine.prefix_bytes
    assert_same_reply(late.reply, dense.generate([21] * 10, max_new_tokens=2, ignore_eos=True))


def test_prompts_that_keep_coming_do_not_stop_a_reply(engine):
    running = submit(engine, 0, 20)
    for number in range(1, 8):
        engine.step()
        submit(engine, number, 1)
    assert running.done


def test_a_few_known_tokens_do_not_split_a_group(engine, dense, passes):
    engine.generate([1, 2, 3, 4], max_new_tokens=1)
    prompts = [[1, 2, 3, 9, 9], [1, 2, 7, 7], [1, 2, 8]]
    replies = engine.generate_batch(prompts, max_new_tokens=1, ignore_eos=True)
    assert [reply.cached_tokens for reply in replies] == [2, 2, 2] and len(passes) == 2
    assert_same_reply(replies[0], dense.generate(prompts[0], max_new_tokens=1, ignore_eos=True))


def test_batches_have_few_sizes():
    assert sorted(set(map(served_slots, range(1, 257)))) == [1, 4, 16, 64, 256]
