import importlib.util
import json
import sys

import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.tasks import QUESTIONS, write_task
from tests.support.tiny import DENSE, write_checkpoint
from zoo.cli import main

pytest.importorskip("lm_eval")

from zoo.evaluation import tasks


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Listing lm-eval's own tasks and describing the machine would take longer than all the rest."""
    manager = tasks.TaskManager
    monkeypatch.setattr(tasks, "TaskManager", lambda include_path, **_: manager(None, include_path, False))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def test_a_group_by_name_and_a_file_are_asked_as_a_chat(tmp_path, capsys):
    folder, output = write_checkpoint(DENSE, tmp_path / "model"), tmp_path / "results.json"
    (mine := tmp_path / "mine").mkdir()
    write_task(mine, "quiz")
    (mine / "all.yaml").write_text("group: quizzes\ntask: [quiz]\naggregate_metric_list: [{metric: acc}]\n")
    written = {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"]}, "doc_to_choice": None}
    essay = write_task(tmp_path, "essay", **written, doc_to_target="question", metric_list=[{"metric": "exact_match"}])
    flags = f"--include-path {mine} --limit 2 --apply-chat-template --system Hi --output {output} --log-samples".split()
    assert (
        main(["eval", str(folder), "--tasks", f"quizz*, {essay}", *flags, "--gen-kwargs", '{"max_gen_toks": 1}']) == 0
    )

    results, model = json.loads(output.read_text()), zoo.load(folder)
    assert results["config"]["model"] == str(folder) and "acc,none" in results["groups"]["quizzes"]
    assert "|quizzes" in capsys.readouterr().out and len(results["samples"]["quiz"]) == 2
    for row, quiz, reply in zip(QUESTIONS, results["samples"]["quiz"], results["samples"]["essay"], strict=False):
        chat = [{"role": "system", "content": "Hi"}, {"role": "user", "content": f"Q: {row['question']}\nA:"}]
        # lm-eval counts the line ends that close a context as the start of its continuation.
        prompt = model.prepare(chat).token_ids[0]
        totals = [score.total for score in model.score(prompt[:-2], ["\n\n" + choice for choice in row["choices"]])]
        assert_close([total for total, _ in quiz["filtered_resps"]], totals)
        assert quiz["acc"] == (totals.index(max(totals)) == row["answer"])
        assert reply["filtered_resps"] == [model.generate(chat, max_new_tokens=1, stop="\n").text]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tasks ,", "names no task"),
        ("--tasks quis --include-path .", "there is no task quis; did you mean quiz?"),
        ("--tasks other.yaml", "cannot read other.yaml"),
        ("--tasks quiz --include-path nowhere", "cannot read nowhere"),
        ("--tasks broken.yaml", "cannot load broken.yaml: FileNotFoundError"),
        ("--tasks code.yaml", "--confirm-run-unsafe-code"),
        ("--tasks seen.yaml", "only text tasks"),
        ("--tasks quiz.yaml --limit 0", "--limit must be a whole number"),
        ("--tasks quiz.yaml --thinking", "add --apply-chat-template"),
        ("--tasks quiz.yaml --drop-reasoning", "none of these does"),
        ("--tasks quiz.yaml --log-samples", "give --output"),
        ("--tasks quiz.yaml --output .", "is a folder"),
        ("--tasks quiz.yaml --output nowhere/results.json", "nowhere is missing"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path, "quiz")
    write_task(tmp_path, "code", unsafe_code=True)
    write_task(tmp_path, "seen", doc_to_image="question")
    write_task(tmp_path, "broken", dataset_kwargs={"data_files": "missing.jsonl"})
    assert main(["eval", "./no-model", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_without_the_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "zoo.evaluation")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["eval", "demo", "--tasks", "piqa"]) == 1
    assert "install the `eval` extra" in capsys.readouterr().err
