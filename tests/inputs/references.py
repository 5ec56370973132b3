"""Our tokenizer and template beside transformers', read from the same files."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from tests.support.published import published_files
from tests.support.tokenizer import tokenizer_files
from zoo.inputs.chat import read_chat_template
from zoo.inputs.tokenizer import read_tokenizer

CHECKPOINTS = ["tiny", "qwen3-0.6b", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)]


def open_both(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        reference = AutoTokenizer.from_pretrained(folder)
    return SimpleNamespace(tokenizer=read_tokenizer(files), template=read_chat_template(files), reference=reference)


@functools.cache
def open_checkpoint(name):
    if name == "tiny":
        return open_both(tokenizer_files())
    if "/" not in name:
        return open_both(published_files(name))
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    return open_both({file: Path(hf_hub_download(name, file)).read_bytes() for file in names})
