"""One of two hosts that run a job on a shared mesh: python -m tests.sharding.one_host PORT INDEX MODEL OUT [doomed]"""

import dataclasses
import json
import os
import pathlib
import signal
import sys
import time

import jax
import pytest

import zoo
from tests.support.jobs import OPTIONS
from tests.support.tiny import token_ids
from zoo.engine.runner import Runner

ROWS = [{"prompt": [*token_ids(20).tolist(), 1 + n], "max_new_tokens": 2 + n % 9} for n in range(24)]

if __name__ == "__main__":
    port, index, folder, out, *doomed = sys.argv[1:]
    address, output = f"127.0.0.1:{port}", pathlib.Path(out, "out.jsonl")
    jax.distributed.initialize(
        address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    model, burst = zoo.load(folder, mesh="expert=2"), Runner.burst

    def uneven(*arguments):
        if index == "1":
            # Only the results may steer a host, and not how long they take.
            time.sleep(0.05)
            if doomed and output.read_text().count("\n") >= 6:
                os.kill(os.getpid(), signal.SIGKILL)
        return burst(*arguments)

    Runner.burst = uneven
    # As if the second host lacked a file.
    odd = {"id": "odd", "prompt": [1, 2] if index == "0" else [-1]}
    summary = model.run_job([*ROWS, odd], output, **OPTIONS, save_every=0)
    assert output.read_text().count("\n") == len(ROWS) + 1
    with pytest.raises(zoo.JobError, match=r"other settings|stopped on the first host"):
        model.run_job(ROWS, output, **OPTIONS, top_k=3)
    pathlib.Path(out, f"{index}.json").write_text(json.dumps(dataclasses.asdict(summary)))
