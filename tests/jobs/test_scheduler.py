import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support.compare import compilations
from tests.support.jobs import OPTIONS, by_id, questions
from tests.support.tiny import picture, token_ids
from zoo.generation import scheduler, slots
from zoo.generation.engine import Engine
from zoo.generation.row import RowMaker
from zoo.inputs.processor import PromptOptions


@pytest.fixture
def bursts(monkeypatch):
    """(slots, capacity, active rows) of each burst."""
    seen, burst = [], Engine.burst

    def watched(self, variant, controls, cache, rows, steps):
        seen.append((cache.batch, cache.capacity, int(np.sum(np.asarray(rows.active)))))
        return burst(self, variant, controls, cache, rows, steps)

    monkeypatch.setattr(Engine, "burst", watched)
    return seen


def test_fifty_mixed_rows_compile_a_few_programs_once_and_equal_generate(hybrid, bursts):
    rng = np.random.default_rng(0)
    rows = [
        {
            "prompt": "x" * rng.integers(12, 50),
            "images": [picture(*rng.integers(32, 130, 2)) for _ in range(rng.integers(3))],
            "max_new_tokens": int(rng.integers(1, 20)),
        }
        for _ in range(50)
    ]
    options = {"slots": 4, "repetition_penalty": 1.3, "presence_penalty": 0.5, "logprobs": True}
    with compilations() as first:
        records = by_id(hybrid.generate_rows(rows, **options))
    # Two lengths of prompt, each with a program for both kinds of layer, and one decode loop.
    assert first.count("jit(_apply_block)") <= 4 and len(first) <= 40 and len({burst[:2] for burst in bursts}) == 1
    with compilations() as second:
        drawn = by_id(hybrid.generate_rows(rows, **options, temperature=1.0, seed=1))
    assert second == [] and drawn != records

    # The last rows take over slots that others have used.
    late, options = rows[-4:], {name: options[name] for name in options if name != "slots"}
    prompts, images = ([row[name] for row in late] for name in ("prompt", "images"))
    assert any(images) and not all(images)
    replies = hybrid.generate_batch(prompts, images=images, max_new_tokens=20, **options)
    for number, (row, reply) in enumerate(zip(late, replies, strict=True), 46):
        assert records[number]["token_ids"] == reply.token_ids[: row["max_new_tokens"]]
        np.testing.assert_allclose(records[number]["logprobs"], reply.logprobs[: row["max_new_tokens"]], rtol=1e-4)


def test_a_result_depends_on_the_seed_and_the_id_alone(dense):
    rows = questions(20)
    records = by_id(dense.generate_rows(rows, **OPTIONS))
    assert by_id(dense.generate_rows(iter(rows[::-1]), **OPTIONS, seed=0)) == records
    assert by_id(dense.generate_rows(rows[7:8], **OPTIONS)) == {"q7": records["q7"]}
    assert by_id(dense.generate_rows(rows, **OPTIONS, seed=1)) != records
    assert len({record["text"] for record in dense.generate_rows(["Same"] * 4, **OPTIONS)}) == 4
    assert [records[row["id"]]["label"] for row in rows] == [row["label"] for row in rows]


def test_slots_stay_full_and_prefills_are_grouped(dense, bursts, monkeypatch):
    groups, prefill = [], Engine.prefill
    monkeypatch.setattr(Engine, "prefill", lambda *args: groups.append(len(args[2])) or prefill(*args))
    rows = [row | {"max_new_tokens": 2 + number} for number, row in enumerate(questions(20))]
    records = dense.generate_rows(rows, **OPTIONS, ignore_eos=True)
    assert {record["id"]: record["new_tokens"] for record in records} == {r["id"]: r["max_new_tokens"] for r in rows}
    active = [count for *_, count in bursts]
    assert active[0] == 4 and active == sorted(active, reverse=True) and groups == [2] * 10


def test_refilling_a_slot_copies_no_cache(hybrid):
    many, few = hybrid.init_cache(32, 512), hybrid.init_cache(2, 256)
    memory = slots._move_row.lower(hybrid.config.decoder, (many, ()), 0, (few, ()), 0).compile().memory_analysis()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(many))
    assert memory.alias_size_in_bytes == size and memory.temp_size_in_bytes < size / 16


def test_the_input_is_streamed(dense):
    numbers = itertools.count()
    records = dense.generate_rows(({"prompt": f"Row {number}"} for number in numbers), **OPTIONS)
    assert len(list(itertools.islice(records, 20))) == 20 and next(numbers) < 200


def test_the_slots_follow_the_memory_plan_as_rows_grow_and_shrink(dense, bursts, monkeypatch):
    monkeypatch.setattr("zoo.generation.feed._MOST_WAITING", 4)
    monkeypatch.setattr(scheduler, "_REMEMBERED_ROUNDS", 1)
    maker = RowMaker(dense._engine, dataclasses.replace(dense.defaults, ignore_eos=True))
    budgets = [5] * 12 + [230, 600] + [5] * 40

    def run(*plan):
        def prepare(number):
            prompt = dense.processor.prepare(token_ids(40, seed=number), PromptOptions())
            return maker(prompt, np.zeros(2, np.uint32), budgets[number])

        return dict(itertools.chain.from_iterable(scheduler.Scheduler(maker, range(len(budgets)), prepare, *plan)))

    planned = run(lambda context, _: {256: 4, 512: 1}.get(context, 0))
    assert [shape for shape, _ in itertools.groupby(burst[:2] for burst in bursts)] == [(4, 256), (1, 512), (4, 256)]
    assert isinstance(planned.pop(13), zoo.CapacityError)
    # With a fixed number of slots, the cache grows around the running rows instead.
    budgets[13] = 5
    fixed = run(None, 4)
    assert (4, 512) in {burst[:2] for burst in bursts}
    assert all(row.token_ids == fixed[number].token_ids for number, row in planned.items())


def test_the_default_slots_leave_room_for_a_waiting_group(dense, bursts, monkeypatch):
    plan = dense.plan(context=256, batch=8, pixels=1)
    monkeypatch.setattr("zoo.memory.plan.free_device_bytes", lambda: plan.total - plan.weights)
    assert dense.plan(context=256).most_rows == 8
    assert all("text" in record for record in dense.generate_rows(questions(20)))
    assert {slots for slots, *_ in bursts} == {4}


def test_a_row_that_overflows_leaves_nothing_in_its_slot(dense):
    decoder = dense.params["decoder"]
    embedding = {"weight": decoder["embedding"]["weight"].at[ord("§".encode()[1:])].set(jnp.nan)}
    model = dataclasses.replace(dense, params={"decoder": decoder | {"embedding": embedding}})
    rows = [row | {"max_new_tokens": 40} for row in questions(40)]
    clean, records = (by_id(m.generate_rows(rows, **OPTIONS, logprobs=True)) for m in (dense, model))
    spoilt = {name for name, record in clean.items() if "§".encode()[1] in record["token_ids"][:-1]}
    assert spoilt and all("not finite" in records.pop(name)["error"] for name in spoilt)
    assert records == {name: record for name, record in clean.items() if name not in spoilt}


def test_stop_strings_and_system_messages(dense):
    rows = [row | {"prompt": "?", "max_new_tokens": 12} for row in questions(4)]
    free = by_id(dense.generate_rows(rows, **OPTIONS, system="A"))
    opened = [{"role": "system", "content": "A"}, {"role": "user", "content": "?"}]
    own = [row | {"prompt": None, "messages": opened} for row in rows]
    assert by_id(dense.generate_rows(own, **OPTIONS, system="B")) == free
    stop = next(character for character in free["q0"]["text"] if character.isascii())
    stopped = by_id(dense.generate_rows(rows, **OPTIONS, system="A", stop=stop))
    assert all(stopped[name]["text"] == record["text"].partition(stop)[0] for name, record in free.items())
