"""One of two processes that share a model: python -m tests.sharding.one_process PORT INDEX MODEL OUT"""

import json
import pathlib
import sys

import jax
import numpy as np
import pytest

import zoo
from tests.support.tiny import token_ids
from zoo.checkpoint.tensors import StoredTensor


def results(model):
    ids = token_ids(2, 13)
    replies = model.generate_batch([ids[0], ids[1, :6]], max_new_tokens=20, temperature=0.8, seed=3, ignore_eos=True)
    return {
        "logits": np.asarray(model.prefill(model.params, model.init_cache(2, 256), ids)[0]).tolist(),
        "tokens": [reply.token_ids for reply in replies],
        "unseeded": model.generate_batch(ids, max_new_tokens=20, temperature=1.0, ignore_eos=True)[0].token_ids,
    }


if __name__ == "__main__":
    port, index, folder, out = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    expert_bytes, part = [], StoredTensor.part

    def counted(tensor, rows):
        expert_bytes.append(part(tensor, rows).nbytes if ".experts." in tensor.name else 0)
        return part(tensor, rows)

    StoredTensor.part = counted
    model = zoo.load(folder, mesh="expert=2,data=2")
    found = {"expert_bytes": sum(expert_bytes)} | results(model)
    model.save(pathlib.Path(out, "saved"))
    assert pathlib.Path(out, "saved", "config.json").exists()
    with pytest.raises(zoo.CheckpointError, match=r"not empty|could not save"):
        model.save(pathlib.Path(out, "saved"))
    pathlib.Path(out, f"{index}.json").write_text(json.dumps(found))
