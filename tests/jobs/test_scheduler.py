import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.compare import compilations
from tests.support.engine import only_caches_count
from tests.support.jobs import OPTIONS, by_id, questions
from tests.support.tiny import picture, token_ids
from zoo.models.cache import copy_rows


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


def test_slots_stay_full_and_prefills_are_grouped(dense, bursts, passes):
    rows = [row | {"max_new_tokens": 2 + number} for number, row in enumerate(questions(20))]
    records = dense.generate_rows(rows, **OPTIONS, ignore_eos=True)
    assert {record["id"]: record["new_tokens"] for record in records} == {r["id"]: r["max_new_tokens"] for r in rows}
    active = [count for *_, count in bursts]
    assert active[0] == 4 and active == sorted(active, reverse=True) and len(passes) <= 6


def test_refilling_a_slot_copies_no_cache(hybrid):
    many, few = hybrid.init_cache(32, 512), hybrid.init_cache(2, 256)
    memory = copy_rows.lower(hybrid.config.decoder, many, few, np.arange(2)).compile().memory_analysis()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(many))
    assert memory.alias_size_in_bytes == size and memory.temp_size_in_bytes < size / 8


def test_the_input_is_streamed(dense):
    numbers = itertools.count()
    records = dense.generate_rows(({"prompt": f"Row {number}"} for number in numbers), **OPTIONS)
    assert len(list(itertools.islice(records, 20))) == 20 and next(numbers) < 200


def test_the_slots_follow_the_memory_plan_as_rows_grow_and_shrink(dense, bursts, monkeypatch):
    monkeypatch.setattr("zoo.jobs.feed._MOST_AHEAD", 4)
    budgets = [5] * 12 + [230, 3000] + [5] * 40
    rows = [{"prompt": token_ids(40, seed=n), "max_new_tokens": budget} for n, budget in enumerate(budgets)]
    fixed = by_id(dense.generate_rows(rows[:13], slots=4, ignore_eos=True))
    bursts.clear()
    plan = dense.plan(context=256, batch=8, pixels=1)
    only_caches_count(monkeypatch, plan.cache)
    planned = by_id(dense.generate_rows(rows, ignore_eos=True))
    assert "do not fit" in planned.pop(13)["error"] and all("text" in record for record in planned.values())
    assert {(4, 256), (2, 512)} <= {burst[:2] for burst in bursts} and max(b[0] * b[1] for b in bursts) == 1024
    assert all(record == planned[number] for number, record in fixed.items())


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


def test_a_row_has_its_own_options(dense):
    own = [
        {"temperature": 0},
        {"top_k": 3.0, "repetition_penalty": 1.5, "ignore_eos": True},
        {"top_p": 0.3, "min_p": 0.2, "presence_penalty": 1},
        {"stop": list("aeiou")},
        {"choices": ["yes", "no"]},
        {"json_schema": {"enum": [1, 2]}},
    ]
    rows = [{"id": number, "prompt": "Well?"} for number in range(len(own))]
    records = by_id(dense.generate_rows([row | fields for row, fields in zip(rows, own, strict=True)], **OPTIONS))
    for row, fields in zip(rows, own, strict=True):
        options = OPTIONS | fields | ({"top_k": 3} if "top_k" in fields else {})
        assert next(dense.generate_rows([row], **options)).items() <= records[row["id"]].items()
    assert records[4]["text"] in ("yes", "no") and records[5]["text"] in "12"
    bad, carried = (
        next(dense.generate_rows([{"prompt": "?", "choices": [1]}], **OPTIONS, carry=c)) for c in (None, "choices")
    )
    assert "choices must be a list of strings" in bad["error"] and "--carry" in bad["error"] and "text" in carried


def test_rows_share_what_they_begin_with(hybrid, passes, tmp_path):
    rows = [{"prompt": [*token_ids(100).tolist(), *token_ids(10, seed=n + 1).tolist()]} for n in range(12)]
    summary = hybrid.run_job(rows, tmp_path / "out.jsonl", **OPTIONS)
    assert sum(tokens for *_, tokens in passes) == 100 + 12 * 10 and summary.cached_tokens == 11 * 100
    assert "1,100 shared" in repr(summary)
