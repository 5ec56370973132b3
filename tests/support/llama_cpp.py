"""llama.cpp's converter, from the source tree that ZOO_LLAMA_CPP names, and its programs, from the PATH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# The converter knows tokenizers by a hash, which the tiny one has none of, and tries SentencePiece first.
CONVERT = """
import json, sys, types
sys.modules["sentencepiece"] = types.SimpleNamespace(SentencePieceProcessor=None, __spec__=types.SimpleNamespace())
import convert_hf_to_gguf, conversion.base
if sys.argv[2] == "True":
    conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
for sys.argv[1:] in json.loads(sys.argv[1]):
    convert_hf_to_gguf.main()
"""


def source_tree():
    if "ZOO_LLAMA_CPP" not in os.environ:
        pytest.skip("ZOO_LLAMA_CPP does not name llama.cpp's source")
    return Path(os.environ["ZOO_LLAMA_CPP"])


def convert(*commands, tiny=True):
    """Each is the converter's arguments. One process runs them all, since it is slow to start."""
    command = [
        sys.executable,
        "-c",
        CONVERT,
        json.dumps([list(map(str, arguments)) for arguments in commands]),
        str(tiny),
    ]
    result = subprocess.run(command, cwd=source_tree(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def run(program, *arguments):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    subprocess.run([program, *map(str, arguments)], capture_output=True, check=True)
