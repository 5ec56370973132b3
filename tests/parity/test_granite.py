"""The trained Granite MoE against transformers."""

import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.devices import on_devices

pytestmark = pytest.mark.large
GRANITE, QUESTION = "ibm-granite/granite-3.1-1b-a400m-instruct", "What is the capital of France?"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """In a file, which another process can read."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    peer = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).requires_grad_(False)
    messages = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = peer.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    np.savez(
        file := tmp_path_factory.mktemp("granite") / "expected.npz",
        ids=inputs["input_ids"],
        logits=peer(**inputs).logits,
        reply=reply,
    )
    return str(file)


def check_logits(expected, options):
    model, theirs = zoo.load(GRANITE, dtype="float32", **options), np.load(expected)
    assert_close(model.logits(theirs["ids"]), theirs["logits"])
    return model


def test_logits_greedy_tokens_and_padding(expected):
    model, theirs = check_logits(expected, {}), np.load(expected)
    reply = model.generate(QUESTION, max_new_tokens=10)
    assert reply.token_ids == theirs["reply"].tolist() and "Paris" in reply.text
    valid = np.insert(np.ones(theirs["ids"].shape, bool), [0, 0, 9, 20], False, axis=1)
    padded = zoo.Inputs.from_token_ids(np.insert(theirs["ids"], [0, 0, 9, 20], 7, axis=1), valid)
    assert_close(model.logits(padded)[:, valid[0]], theirs["logits"])


def test_offloaded(expected):
    model = check_logits(expected, {"cpu_expert_layers": 4, "disk_experts": True, "expert_cache_size": 12})
    assert sum(model.expert_cache_counts().misses.values()) > 0


def test_sharded(expected):
    on_devices(4, check_logits, expected, {"mesh": "expert=2,tensor=2"})
