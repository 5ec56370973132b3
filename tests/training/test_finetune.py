"""Whole runs: their results, being killed, and bad input."""

import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import zoo
from tests.support.compare import assert_close
from tests.support.tiny import edit_json, picture, token_ids
from tests.support.training import chat, logged
from zoo.api.finetuning import rows_to_learn
from zoo.cli import main
from zoo.training.dataset import Dataset
from zoo.training.recipe import Recipe
from zoo.training.run_folder import RunFolder

WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu"]
ROWS = [{"messages": chat(word, word.upper())} for word in WORDS]
RECIPE = {"steps": 120, "batch_size": 3, "learning_rate": 0.01, "save_every": 25}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in RECIPE.items()]
KILLED_AT_STEP_37 = """
import os, signal, sys
from zoo.cli import main
from zoo.training.run_folder import RunFolder

append = RunFolder.append_log
RunFolder.append_log = lambda self, r: os.kill(os.getpid(), signal.SIGKILL) if r["step"] == 37 else append(self, r)
main(sys.argv[1:])
"""


def write_rows(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return zoo.finetune(small, ROWS, folder, **RECIPE), folder


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "run")


def test_a_run_learns_and_leaves_its_model_as_it_was(small, small_folder, finished):
    trained, folder = finished
    assert [reply.text for reply in trained.generate_batch(WORDS, max_new_tokens=5)] == [w.upper() for w in WORDS]
    assert logged(folder, "step") == list(range(1, 121))
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["100", "120"]
    jax.tree.map(np.testing.assert_array_equal, small.params, zoo.load(small_folder, dtype="float32").params)


def test_transformers_opens_the_result(finished):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    trained, folder = finished
    peer, ids = transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), token_ids(1, 5)
    assert_close(trained.logits(ids), peer(torch.tensor(ids).long()).logits.detach().numpy())


def test_a_killed_run_ends_with_the_weights_of_an_undisturbed_one(small_folder, finished, tmp_path):
    data, out = write_rows(tmp_path / "data.jsonl", ROWS), tmp_path / "run"
    arguments = ["finetune", str(small_folder), str(data), str(out), "--dtype=float32", *FLAGS]
    assert subprocess.run([sys.executable, "-c", KILLED_AT_STEP_37, *arguments], timeout=300).returncode == -9
    assert logged(out, "step")[-1] == 36 and not (out / "model").exists()
    with (out / "loss.jsonl").open("a") as log:
        log.write('{"step": 3')
    first_lines = (out / "loss.jsonl").read_text().splitlines()[:25]

    assert main(arguments) == 0
    assert (out / "loss.jsonl").read_text().splitlines()[:25] == first_lines
    assert logged(out) == logged(finished[1])
    jax.tree.map(np.testing.assert_array_equal, zoo.load(out / "model", dtype="float32").params, finished[0].params)


def test_the_command_trains_an_adapter_over_a_quantised_base_and_generates_with_it(small_folder, tmp_path, capsys):
    data, base = write_rows(tmp_path / "data.jsonl", ROWS[:2]), [str(small_folder), "--quantize=int8"]
    options = ["--lora-rank=8", "--epochs=60", "--batch-size=1", "--accumulate=2", "--learning-rate=0.02"]
    assert main(["finetune", *base, str(data), str(tmp_path), *options]) == 0
    adapter = capsys.readouterr().out.strip()
    assert main(["generate", *base, "bee", "--adapter", adapter, "--max-new-tokens=5"]) == 0
    assert capsys.readouterr().out == "BEE\n"

    before = contents(tmp_path)
    assert main(["finetune", *base, str(data), str(tmp_path), "--adapter", adapter, "--overwrite"]) == 1
    assert "adapter, which this run starts from" in capsys.readouterr().err
    assert main(["finetune", *base, str(data), str(tmp_path), *options, "--lora-rank=4"]) == 1
    assert "LoRA of rank 8" in capsys.readouterr().err and contents(tmp_path) == before


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint(small, tmp_path):
    exploding = optax.sgd(lambda step: jax.numpy.where(step < 5, 0.01, np.inf))
    with pytest.raises(zoo.NumericsError, match=r"step 6 is not finite.*last good checkpoint is step 4"):
        zoo.finetune(small, ROWS, tmp_path, optimizer=exploding, steps=9, save_every=2)
    assert logged(tmp_path, "step") == [1, 2, 3, 4, 5] and not (tmp_path / "model").exists()
    kept = zoo.finetune(small, ROWS, tmp_path, optimizer=exploding, steps=4, resume=True)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(kept.params))
    assert not np.array_equal(kept.params["decoder"]["head"]["weight"], small.params["decoder"]["head"]["weight"])


def test_nothing_is_overwritten_unasked(small, finished, copied, tmp_path):
    before = contents(copied)
    again = zoo.finetune(small, ROWS, copied, **RECIPE)
    jax.tree.map(np.testing.assert_array_equal, again.params, finished[0].params)
    for model, rows, changes, message in [
        (small, ROWS, {"learning_rate": 0.5}, "learning_rate was 0.01, not 0.5"),
        (small, ROWS[1:], {}, "whose data was"),
        (small, ROWS, {"freeze": "head", "resume": True}, "whose trained weights"),
        (again, ROWS, {"resume": True}, "whose base model"),
        (small, [{}], {"overwrite": True}, "row 0"),
        (zoo.load(copied / "model"), ROWS, {"overwrite": True}, "which this run starts from"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            zoo.finetune(model, rows, copied, **RECIPE | changes)
    assert contents(copied) == before
    (copied / "run.json").unlink()
    with pytest.raises(zoo.CheckpointError, match="checkpoints is in the way"):
        zoo.finetune(small, ROWS, copied, **RECIPE)


def test_a_run_whose_checkpoints_are_gone_replaces_its_result(small, tmp_path):
    model, recipe = small.with_lora(2), {"steps": 2, "learning_rate": 0.01}
    first = zoo.finetune(model, ROWS, tmp_path, **recipe)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.warns(UserWarning, match="starts again"):
        second = zoo.finetune(model, ROWS[:2], tmp_path, resume=True, **recipe)
    saved = small.with_adapter(tmp_path / "adapter")
    jax.tree.map(np.testing.assert_array_equal, saved.params, second.params)
    assert not np.array_equal(saved.logits(token_ids(1, 5)), first.logits(token_ids(1, 5)))


def test_another_base_or_optimiser_makes_another_run(small, tmp_path):
    zoo.finetune(small, ROWS, tmp_path, steps=1, optimizer=optax.adam(1e-3))
    zoo.finetune(small, ROWS, tmp_path, steps=1, optimizer=optax.adam(1e-3))
    negated = jax.tree.map(lambda weight: -weight if weight.ndim == 2 else weight, small.params)
    for model, rate, name in (
        (small, 1e-4, "optimizer"),
        (dataclasses.replace(small, params=negated), 1e-3, "base model"),
    ):
        with pytest.raises(zoo.CheckpointError, match=f"whose {name} was"):
            zoo.finetune(model, ROWS, tmp_path, steps=1, optimizer=optax.adam(rate))


def test_a_run_given_in_place_of_its_result_says_where_that_is(small, copied):
    for opening in (zoo.load, small.with_adapter):
        with pytest.raises(zoo.CheckpointError, match="its result is in model/ or adapter/"):
            opening(copied)


def test_a_resume_that_cannot_do_what_was_meant_says_so(small, copied):
    with pytest.warns(UserWarning, match="none of the new data was trained on"):
        zoo.finetune(small, ROWS[1:], copied, resume=True)
    with pytest.raises(zoo.CheckpointError, match="another optimiser"):
        zoo.finetune(small, ROWS, copied, resume=True, optimizer=optax.sgd(0.1))


def test_overwriting_keeps_other_files_and_two_runs_cannot_share_a_folder(small, copied):
    (copied / "notes.txt").write_text("mine")
    with RunFolder(copied).claimed({}, dict, resume=False, overwrite=True):
        assert sorted(path.name for path in copied.iterdir()) == ["notes.txt", "run.json"]
        with pytest.raises(zoo.CheckpointError, match="another run is using"):
            zoo.finetune(small, ROWS, copied)


def test_checkpoints_that_are_newer_or_damaged_are_refused(small, copied):
    record = copied / "checkpoints/120/record/metadata"
    edit_json(record, format=3)
    with pytest.raises(zoo.CheckpointError, match="format version 3"):
        zoo.finetune(small, ROWS, copied, **RECIPE)
    record.write_text("")
    with pytest.raises(zoo.CheckpointError, match="go back to the one before"):
        zoo.finetune(small, ROWS, copied, **RECIPE)


def test_every_bad_example_is_reported_with_its_line_before_anything_is_written(hybrid, tmp_path):
    rows = [
        ROWS[0],
        "",
        '{"messages": [',
        {"messages": chat("Nothing to learn")},
        {"messages": chat("?", "long " * 20)},
        {"messages": [{"role": "human", "content": "?"}]},
        ROWS[0] | {"images": ["absent.png"]},
        ROWS[0] | {"image_path": "one.png"},
        {"sentence": "plain"},
        [1],
    ]
    with pytest.raises(zoo.InputError) as raised:
        zoo.finetune(hybrid, write_rows(tmp_path / "data.jsonl", rows), tmp_path / "run", max_length=64)
    heading, *problems = str(raised.value).split("\n  ")
    causes = [
        "not valid JSON",
        "no assistant",
        "max_length, 64",
        "'human'",
        "absent.png",
        '"images"',
        "has sentence",
        "list",
    ]
    assert heading.startswith("8 of the 9 examples") and not (tmp_path / "run").exists()
    for line, (problem, cause) in enumerate(zip(problems, causes, strict=True), 3):
        assert problem.startswith(f"line {line}") and cause in problem


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number above 0"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"warmup": 100}, "share of the steps"),
        ({"epochs": 2, "steps": 9}, "pass only one"),
        ({"epoch": 2}, "did you mean epochs"),
        ({"optimizer": optax.adam}, "must be an optax optimiser"),
        ({"optimizer": optax.sgd(0.1), "clip": 2}, "clip would have no effect"),
    ],
)
def test_bad_settings(small, tmp_path, options, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.finetune(small, ROWS, tmp_path, **options)


def test_a_tower_alone_needs_pictures(hybrid, tmp_path):
    with pytest.raises(zoo.InputError, match="no example has an image"):
        zoo.finetune(hybrid, ROWS, tmp_path, freeze="decoder")


def test_a_file_as_people_save_it_is_the_same_data(hybrid, tmp_path):
    (tmp_path / "pictures").mkdir()
    Image.fromarray(picture(32, 32)).save(tmp_path / "pictures/one.png")
    clean = [{"messages": chat("Café?", "Oui."), "images": [picture(32, 32)]}, ROWS[0]]
    rows = [{"prompt": "Café?", "completion": "Oui.", "images": ["pictures\\one.png"]}, ROWS[0] | {"images": None}]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    expected = Dataset(clean, hybrid.processor, Recipe()).digest
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "data.jsonl").write_bytes(text.encode(encoding))
        assert Dataset(tmp_path / "data.jsonl", hybrid.processor, Recipe()).digest == expected


@pytest.mark.filterwarnings("error")
def test_a_sheet_and_a_folder_are_the_same_data_as_rows(hybrid, tmp_path):
    (tmp_path / "pictures/007").mkdir(parents=True)
    Image.fromarray(picture(32, 32)).save(tmp_path / "pictures/007/hinge.png")
    (tmp_path / "data.csv").write_text("Photo;System;Label\npictures/007/hinge.png;hinge;007\n")
    rows = [{"messages": chat("Which hinge?", "007"), "images": [picture(32, 32)]}]
    sheet = rows_to_learn(tmp_path / "data.csv", None, "Which {system}?", "{label}", {"image": "photo"})[0]
    folder = rows_to_learn(tmp_path / "pictures", None, "Which {name}?", "{folder}", None)[0]
    assert len({Dataset(data, hybrid.processor, Recipe()).digest for data in (rows, sheet, folder)}) == 1


def test_each_epoch_takes_every_example_once_in_a_new_order(small):
    def order(recipe):
        dataset = Dataset(ROWS, small.processor, recipe)
        taken = [dataset[index][0] for positions in (range(5), range(5, 14)) for index in dataset.shuffled(positions)]
        return [small.tokenizer.decode(example.prompt.token_ids[example.learnt]).lower() for example in taken]

    found = order(Recipe())
    assert sorted(found[:7]) == sorted(found[7:]) == WORDS and found[:7] != found[7:]
    assert order(dataclasses.replace(Recipe(), seed=1)) != found
