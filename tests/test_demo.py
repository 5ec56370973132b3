"""The shipped models, whose trained weights also show that quantising and offloading keep a model's answers."""

import shutil

import pytest
from PIL import Image

import zoo
from benchmarks.demo_accuracy import Quiz
from zoo.checkpoint.source import open_source
from zoo.cli import main
from zoo.demo import blank

FOLDER = open_source("demo").folder


@pytest.fixture(scope="module")
def quiz():
    return Quiz.unseen(12, vae=zoo.load("demo-vae", dtype="float32"))


@pytest.fixture(scope="module")
def replies(quiz):
    return quiz.replies(zoo.load("demo", dtype="float32"))


def test_it_is_right_about_unseen_scenes_that_passed_through_the_vae(quiz, replies):
    assert quiz.scenes_right(replies) >= 0.95


def test_transformers_gives_the_same_answers(quiz, replies):
    pytest.importorskip("transformers")
    assert quiz.peer_replies(FOLDER) == replies


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_it_is_still_right(quiz, kind):
    assert quiz.scenes_right(quiz.replies(zoo.load("demo", dtype="float32", quantize=kind))) >= 0.95


def test_offloaded_it_gives_the_same_answers(quiz, replies):
    model = zoo.load("demo", dtype="float32", cpu_expert_layers=1, disk_experts=True, expert_cache_size=3)
    assert quiz.replies(model) == replies
    assert model.expert_cache_counts().misses[1] > 3


def test_the_checkpoints_are_small_and_what_the_script_starts_from():
    assert sum(file.stat().st_size for file in FOLDER.parent.glob("*/*")) < 8e6
    assert zoo.load("demo").config == blank.MODEL


def test_a_folder_called_demo_comes_first_only_if_it_is_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert open_source("demo").folder == FOLDER
    shutil.copy(FOLDER / "config.json", tmp_path / "demo")
    assert open_source("demo").folder == tmp_path / "demo"


def test_the_command_answers_and_saves_a_picture_over_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zoo-demo.png").write_text("mine")
    assert main(["demo", "--seed", "1"]) == 0
    assert capsys.readouterr().out.count("(right)") == 5
    assert Image.open("zoo-demo-2.png").size == (520, 256)
    assert main(["demo", "--out", "zoo-demo.png"]) == 1
    assert "exists" in capsys.readouterr().err and (tmp_path / "zoo-demo.png").read_text() == "mine"
