"""The trained SmolLM2, as llama.cpp converts and quantises it."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import zoo
from benchmarks.gguf_file import perplexities, their_logits
from benchmarks.perplexity import prose
from tests.support import llama_cpp
from tests.support.compare import assert_close
from zoo.layers.quantized import bytes_of

pytestmark = pytest.mark.large
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_q4_k_m_agrees_with_the_original_with_transformers_and_with_llama_cpp(tmp_path):
    original = zoo.load(SMOL)
    folder = Path(huggingface_hub.hf_hub_download(SMOL, "config.json")).parent
    llama_cpp.convert([folder, "--outtype", "bf16", "--outfile", tmp_path / "wide.gguf"], tiny=False)
    llama_cpp.run("llama-quantize", tmp_path / "wide.gguf", file := tmp_path / "small.gguf", "Q4_K_M")
    model = zoo.load(file)
    assert bytes_of(model.params) < 1.15 * file.stat().st_size
    text = prose()[:20_000] + " naïve 12345 東京\n\n\tend"
    assert model.tokenizer.encode(text) == original.tokenizer.encode(text)
    np.testing.assert_array_equal(
        ids := model.prepare("Who is it?").token_ids, original.prepare("Who is it?").token_ids
    )
    assert_close(model.logits(ids), their_logits(file, SMOL, np.asarray(ids)))
    ours, theirs = perplexities(model, file, 4)
    assert ours == pytest.approx(theirs, rel=0.01)
