"""Two real processes on loopback, with two simulated devices each."""

import json
import socket
import subprocess
import sys

import numpy as np

import zoo
from tests.sharding.one_process import results
from tests.support.compare import assert_close
from tests.support.devices import environment
from tests.support.fp8 import raw_tensors
from tests.support.sharded import CONFIG
from tests.support.tiny import write_checkpoint


def test_two_processes_give_the_results_of_one(tmp_path):
    folder = write_checkpoint(CONFIG, tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.sharding.one_process", str(port)]
    processes = [subprocess.Popen([*command, index, folder, tmp_path], env=environment(2)) for index in "01"]
    try:
        expected = results(zoo.load(folder))
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    stored = raw_tensors(folder)
    found = [json.loads((tmp_path / f"{index}.json").read_text()) for index in "01"]
    for each in found:
        assert each["tokens"] == expected["tokens"]
        assert_close(np.array(each["logits"]), np.array(expected["logits"]))
        assert 2 * each["expert_bytes"] == sum(len(data) for name, (*_, data) in stored.items() if ".experts." in name)
    assert found[0]["unseeded"] == found[1]["unseeded"] != expected["unseeded"]
    assert raw_tensors(tmp_path / "saved") == stored
