"""What release 5896f11 stored opens whole, and its half-done work ends as it would have there."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import zoo
from tests.release import programs

RESULTS = json.loads(Path(__file__).with_name("results.json").read_text())
MODELS = "model", "llama", "pruned", "hybrid", "int8", "int4"


def assert_as_released(name, result):
    programs.assert_same(programs.plain(result), RESULTS[name])


def contents(*patterns):
    return {file: file.read_bytes() for pattern in patterns for file in Path().glob(pattern) if file.is_file()}


@pytest.mark.parametrize("folder", MODELS)
def test_a_saved_model_opens_and_saves_again(folder):
    assert_as_released(folder, programs.opened(folder))
    programs.load(folder).save("again")
    assert_as_released(folder, programs.opened("again"))
    assert {file.name for file in Path("again").iterdir()} == {file.name for file in Path(folder).iterdir()}


@pytest.mark.parametrize("name", ["adapted", "of_a_new_family", "replies", "chat_replies"])
def test_a_program_gives_what_it_gave(name):
    assert_as_released(name, getattr(programs, name)())


def test_a_batch_gives_what_it_gave_though_its_rows_now_share_a_prefix():
    batches = programs.batch_replies()
    assert all(any(reply["cached_tokens"] for reply in batch) for batch in batches)
    assert_as_released("batch_replies", [[reply | {"cached_tokens": 0} for reply in batch] for batch in batches])


@pytest.mark.parametrize(("name", "output"), [("job_in_a_file", "jobs/results.jsonl"), ("job_in_parts", "jobs/parts")])
def test_a_half_done_job_carries_on(name, output):
    answers = [record for record in zoo.read_results(output) if "text" in record]
    result = getattr(programs, name)()
    assert 2 <= result["resumed"] == len(answers) < 6
    assert_as_released(name, result | {"resumed": 0})
    assert all(record in list(zoo.read_results(output)) for record in answers)
    again = getattr(programs, name)()
    assert again == result | {"resumed": 7}


def test_a_job_of_format_1_refuses_what_it_refused_and_from_then_on_more():
    model, options = programs.load("model"), programs.SAMPLED | {"system": "Be brief.", "logprobs": True}
    with pytest.raises(zoo.JobError, match="another model: weights"):
        programs.load("pruned").run_job("rows.jsonl", "jobs/results.jsonl", **options)
    with pytest.raises(zoo.JobError, match="seed was 7 and is now 8"):
        model.run_job("rows.jsonl", "jobs/results.jsonl", **options | {"seed": 8})
    model.run_job([], "jobs/results.jsonl", **options)
    negated = jax.tree.map(lambda weight: -weight if weight.shape == (20, 8) else weight, model.params)
    with pytest.raises(zoo.JobError, match="another model: weights"):
        dataclasses.replace(model, params=negated).run_job([], "jobs/results.jsonl", **options)


@pytest.mark.parametrize(("name", "run", "done"), [("lora_run", "lora", 4), ("full_run", "full", 3)])
def test_a_half_done_run_carries_on(name, run, done):
    log = Path("runs", run, "loss.jsonl")
    earlier = log.read_text().splitlines()[:done]
    assert_as_released(name, getattr(programs, name)())
    # These lines hold the seconds that each step took, so they were not made again.
    assert log.read_text().splitlines()[:done] == earlier
    assert_as_released(name, getattr(programs, name)())


@pytest.mark.parametrize("folder", programs.ENCODINGS)
def test_a_half_done_folder_of_latents_carries_on(folder, capsys):
    earlier = contents(f"{folder}/**/*")
    assert_as_released(folder, programs.encoded(folder))
    assert (
        "1 written, 2 already done" in capsys.readouterr().out and contents(f"{folder}/**/*").items() > earlier.items()
    )

    assert_same_pictures(programs.decoded(folder, "fresh"), folder)


def test_a_half_done_folder_of_pictures_carries_on(capsys):
    assert_same_pictures(programs.decoded("latents/moments", "decoded"), "latents/moments")
    assert "1 written, 1 already done" in capsys.readouterr().out


def assert_same_pictures(pictures, latents):
    for name, expected in RESULTS[f"pictures of {latents}"].items():
        np.testing.assert_allclose(pictures[name].ravel(), expected, atol=1, rtol=0)
