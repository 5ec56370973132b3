"""One of two hosts that fine-tune: python -m tests.sharding.one_trainer PORT INDEX MODEL OUT MESH [doomed]"""

import json
import os
import pathlib
import signal
import sys

import jax

import zoo
from tests.support.training import chat
from zoo.training.dataset import Dataset
from zoo.training.trainer import Trainer

ROWS = [{"messages": chat(f"word {index}", str(index * 7))} for index in range(12)]
RECIPE = {"steps": 6, "batch_size": 4, "learning_rate": 0.01, "save_every": 2, "validation": ROWS[:3]}

if __name__ == "__main__":
    port, index, folder, out, mesh, *doomed = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    model, read, learn, made = zoo.load(folder, mesh=mesh), Dataset.__getitem__, Trainer._learn, []

    def watched(self, state, ahead, step, then):
        held = [leaf.addressable_data(0).nbytes / leaf.nbytes for leaf in jax.tree.leaves(state) if leaf.ndim > 2]
        pathlib.Path(out, f"{index}.json").write_text(json.dumps({"rows": len(made), "share": min(held)}))
        if doomed and index == "1" and step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return learn(self, state, ahead, step, then)

    Dataset.__getitem__ = lambda self, row: (made.append(row) if len(self) == len(ROWS) else None) or read(self, row)
    Trainer._learn = watched
    zoo.finetune(model, ROWS, pathlib.Path(out, "run"), **RECIPE)
