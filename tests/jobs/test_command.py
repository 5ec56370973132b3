import os
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image

import zoo
from tests.support.jobs import OPTIONS, by_id, folder_of, questions, read_rows, write_rows
from tests.support.tiny import picture
from zoo.cli import main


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
def test_a_killed_command_resumes_with_its_compiled_programs(dense, tmp_path):
    rows, output, programs = questions(300), tmp_path / "out.jsonl", tmp_path / "programs"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = [sys.executable, "-m", "zoo", "batch", folder_of(dense), write_rows(tmp_path / "in.jsonl", rows), output]
    kept = []
    for ending, lines, status in ((signal.SIGKILL, 20, -signal.SIGKILL), (signal.SIGTERM, 80, 143)):
        with subprocess.Popen([*command, *flags, "--compilation-cache", programs]) as process:
            while process.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") >= lines):
                time.sleep(0.01)
            process.send_signal(ending)
        assert process.returncode == status
        kept.append({file.name for file in programs.iterdir()})
    assert kept[0] == kept[1] and any("burst" in name for name in kept[0])
    assert dense.run_job(rows, output, **OPTIONS).resumed >= 80
    records = by_id(zoo.read_results(output))
    assert len(read_rows(output)) == len(records) == 300
    assert all(record.items() <= records[record["id"]].items() for record in dense.generate_rows(rows, **OPTIONS))
