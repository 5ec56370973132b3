import itertools
import os
import signal

import pytest
from PIL import Image

from tests.support.jobs import OPTIONS, by_id, folder_of, questions, read_rows, write_rows
from tests.support.tiny import picture
from zoo.cli import main
from zoo.engine.runner import Runner


def test_one_broken_file_in_a_job(hybrid, tmp_path, capsys):
    for number in (1, 2, 3):
        Image.fromarray(picture(64, 64, number)).save(tmp_path / f"{number}.jpg")
    whole = (tmp_path / "2.jpg").read_bytes()
    (tmp_path / "2.jpg").write_bytes(whole[: len(whole) // 2])
    rows = [{"id": number, "prompt": "What is it? " * 4, "images": [f"{number}.jpg"]} for number in (1, 2, 3)]
    files = [str(write_rows(tmp_path / "in.jsonl", rows)), str(tmp_path / "out.jsonl")]
    command = ["batch", folder_of(hybrid), *files, "--max-new-tokens", "1", "--no-compilation-cache"]
    for _ in range(2):
        assert main([*command, "--progress"]) == 3
        printed = capsys.readouterr().err
        assert "0/3" in printed and "2 answered, 1 failed" in printed and "2.jpg" in printed
    first, second, third = read_rows(tmp_path / "out.jsonl")
    assert "text" in first and "text" in third and "text" not in second
    assert second["id"] == 2 and "2.jpg" in second["error"]

    (tmp_path / "2.jpg").write_bytes(whole)
    assert main([*command, "--retry-errors"]) == 0
    mended = read_rows(tmp_path / "out.jsonl")
    assert mended[::2] == [first, third] and "text" in mended[1]


def test_a_missing_input_is_named_before_the_model_loads(tmp_path, capsys):
    assert main(["batch", "no/model", str(tmp_path / "in.jsonl"), str(tmp_path / "out.jsonl")]) == 1
    assert "in.jsonl: No such file" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_terminated_command_saves_a_last_part(dense, tmp_path, monkeypatch):
    rows, output, programs = questions(150), tmp_path / "parts", tmp_path / "programs"
    files = [folder_of(dense), str(write_rows(tmp_path / "in.jsonl", rows)), f"{output}/"]
    command = ["batch", *files, *(f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items())]
    bursts, burst, configured = itertools.count(), Runner.burst, {}

    def terminated(*args):
        if next(bursts) == 5:
            signal.raise_signal(signal.SIGTERM)
        return burst(*args)

    monkeypatch.setattr(Runner, "burst", terminated)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr("jax.config.update", configured.__setitem__)
        main([*command, f"--compilation-cache={programs}"])
    assert configured["jax_compilation_cache_dir"] == str(programs) and programs.is_dir()
    assert 0 < dense.run_job(rows, output, **OPTIONS).resumed < 150
    records = by_id(record for part in output.glob("part-*") for record in read_rows(part))
    assert all(record.items() <= records[record["id"]].items() for record in dense.generate_rows(rows, **OPTIONS))
