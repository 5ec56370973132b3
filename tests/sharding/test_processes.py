"""Two real processes on loopback, with simulated devices."""

import contextlib
import dataclasses
import json
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import zoo
from tests.sharding import one_trainer
from tests.sharding.one_host import ROWS
from tests.sharding.one_process import results
from tests.support.compare import assert_close
from tests.support.devices import environment
from tests.support.fp8 import raw_tensors
from tests.support.jobs import OPTIONS, by_id
from tests.support.sharded import CONFIG
from tests.support.tiny import HYBRID, token_ids, write_checkpoint
from tests.support.training import logged


@contextlib.contextmanager
def two_processes(module, devices, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", f"tests.sharding.{module}", str(port)]
    processes = [subprocess.Popen([*command, index, *arguments], env=environment(devices)) for index in "01"]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_two_processes_give_the_results_of_one(tmp_path):
    folder = write_checkpoint(CONFIG, tmp_path / "model")
    with two_processes("one_process", 2, folder, tmp_path) as processes:
        expected = results(zoo.load(folder))
        assert [process.wait(400) for process in processes] == [0, 0]

    stored = raw_tensors(folder)
    found = [json.loads((tmp_path / f"{index}.json").read_text()) for index in "01"]
    for each in found:
        assert each["tokens"] == expected["tokens"]
        assert_close(np.array(each["logits"]), np.array(expected["logits"]))
        assert 2 * each["expert_bytes"] == sum(len(data) for name, (*_, data) in stored.items() if ".experts." in name)
    assert found[0]["unseeded"] == found[1]["unseeded"] != expected["unseeded"]
    assert raw_tensors(tmp_path / "saved") == stored


@pytest.mark.slow
def test_a_job_on_a_mesh_of_two_hosts_resumes_after_one_is_killed(tmp_path):
    folder = write_checkpoint(CONFIG, tmp_path / "model")
    with two_processes("one_host", 1, folder, tmp_path, "doomed") as (_, second):
        expected = by_id(zoo.load(folder).generate_rows(ROWS, **OPTIONS))
        assert second.wait(400) == -signal.SIGKILL
    with two_processes("one_host", 1, folder, tmp_path) as processes:
        assert [process.wait(400) for process in processes] == [0, 0]
    records = by_id(zoo.read_results(tmp_path / "out.jsonl"))
    assert "the same files" in records.pop("odd")["error"] and records.keys() == expected.keys()
    assert all(record.items() <= records[number].items() for number, record in expected.items())
    for index in "01":
        summary = json.loads((tmp_path / f"{index}.json").read_text())
        assert (summary["answered"], summary["failed"]) == (24, 1) and 6 <= summary["resumed"] < 24


@pytest.mark.slow
def test_two_hosts_fine_tune_as_one_does_and_resume_on_another_mesh(tmp_path):
    decoder = dataclasses.replace(HYBRID.decoder, blocks=HYBRID.decoder.blocks[:2])
    folder = write_checkpoint(dataclasses.replace(HYBRID, decoder=decoder), tmp_path / "model")
    with two_processes("one_trainer", 1, folder, tmp_path, "fsdp=2", "doomed") as (_, second):
        expected = zoo.finetune(zoo.load(folder), one_trainer.ROWS, tmp_path / "alone", **one_trainer.RECIPE)
        assert second.wait(400) == -signal.SIGKILL
    # Half of the rows of four steps, and half of each bank of experts and of its moments.
    assert json.loads((tmp_path / "1.json").read_text()) == {"rows": 8, "share": 0.5}
    with two_processes("one_trainer", 1, folder, tmp_path, "expert=2") as processes:
        assert [process.wait(400) for process in processes] == [0, 0]
    for key in ("loss", "validation_loss"):
        assert_close(*(np.array(logged(tmp_path / name, key)) for name in ("run", "alone")))
    assert_close(zoo.load(tmp_path / "run" / "model").logits(ids := token_ids(1, 9)), expected.logits(ids))
