"""A real trained model, from the hub."""

import numpy as np
import pytest

import zoo
from benchmarks.perplexity import passages, perplexity
from tests.support.compare import assert_close, relative_error
from zoo.cli import main
from zoo.configs.presets import PRESETS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.hub
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France, and what is it known for?"


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).requires_grad_(False)
    messages = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = peer.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    return peer(**inputs).logits.numpy(), ids, tokenizer.decode(ids, skip_special_tokens=True)


def test_logits_and_greedy_tokens_equal_transformers(expected):
    logits, ids, text = expected
    model = zoo.load(SMOLLM2, dtype="float32")
    assert model.config == PRESETS["smollm2-135m"]
    assert_close(model.logits(model.prepare(QUESTION)), logits)
    reply = model.generate(QUESTION, max_new_tokens=40)
    assert (reply.token_ids, reply.text) == (ids, text)
    assert "Paris" in reply.text


def test_the_command_answers(expected, capsys):
    assert main(["generate", SMOLLM2, QUESTION, "--max-new-tokens", "40", "--dtype", "float32"]) == 0
    assert capsys.readouterr().out == expected[2] + "\n"


def test_bfloat16_is_as_near_to_float32_as_transformers_own(expected):
    model = zoo.load(SMOLLM2, dtype="bfloat16")
    inputs = model.prepare(QUESTION)
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16).requires_grad_(False)
    theirs = peer(torch.tensor(np.asarray(inputs.token_ids)).long()).logits.float().numpy()
    assert relative_error(model.logits(inputs), expected[0]) < 1.5 * relative_error(theirs, expected[0])


@pytest.mark.slow
def test_int8_keeps_the_perplexity_within_one_percent():
    whole, int8 = (zoo.load(SMOLLM2, dtype="float32", quantize=quantize) for quantize in (None, "int8"))
    rows = passages(whole, 4, 256)
    assert 0 < abs(perplexity(int8, rows) / perplexity(whole, rows) - 1) < 0.01
