import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

from tests.inputs.references import CHECKPOINTS, open_both, open_checkpoint
from tests.support.metaspace import metaspace_files
from tests.support.published import published_files
from tests.support.tokenizer import CONTROL_TOKENS, IM_END, THINK, VOCAB_SIZE, byte_vocabulary, tokenizer_files
from zoo.errors import InputError, ZooError
from zoo.inputs.tokenizer import read_tokenizer

FRAGMENTS = [
    "a",
    "b",
    " ",
    "  ",
    "\n",
    "\n\n",
    "12",
    "It's",
    "好",
    "🙂",
    "ď",
    "<",
    "|>",
    "\0",
    "<think>",
    "</s>",
    "<s>",
]
FRAGMENTS += ["<|im_end|>", "<|endoftext|>", "<extra>"]


def assert_matches(both):
    ours, reference = both.tokenizer, both.reference
    assert (ours.vocab_size, ours.eos_token_id) == (len(reference), reference.eos_token_id)
    generator = random.Random(0)
    for _ in range(200):
        text = "".join(generator.choices(FRAGMENTS, k=generator.randrange(8)))
        ids = reference.encode(text, add_special_tokens=False)
        assert ours.encode(text, control_tokens=True) == ids, text
        assert ours.encode(text, control_tokens=True, add_special_tokens=True) == reference.encode(text), text
        assert ours.encode(text) == reference.encode(text, add_special_tokens=False, split_special_tokens=True), text
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == reference.decode(ids, skip_special_tokens=skip)


def with_config(files, **changes):
    config = json.loads(files["tokenizer_config.json"]) | changes
    return files | {"tokenizer_config.json": json.dumps(config).encode()}


def vocabulary_files(kind, **config):
    merges = ["Ġ a", "Ġ Ġ", "1 2", "Ċ Ċ"]
    vocabulary = byte_vocabulary() | {merge.replace(" ", ""): 256 + index for index, merge in enumerate(merges)}
    return {
        "vocab.json": json.dumps(vocabulary).encode(),
        "merges.txt": "\n".join(["#version: 0.2", *merges, ""]).encode(),
        "added_tokens.json": json.dumps({"<|im_end|>": 261, "<|endoftext|>": 260, "<think>": 262}).encode(),
        "special_tokens_map.json": json.dumps({"eos_token": {"content": "<|im_end|>"}}).encode(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": kind, **config}).encode(),
    }


@pytest.fixture(scope="module")
def tiny():
    return read_tokenizer(tokenizer_files())


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_ids_and_text_match_transformers(name):
    assert_matches(open_checkpoint(name))


@pytest.mark.parametrize("legacy", [False, True])
def test_metaspace_tokenizer_matches_transformers(legacy):
    assert_matches(open_both(metaspace_files(legacy=legacy)))


@pytest.mark.parametrize(
    ("kind", "config"), [("Qwen2Tokenizer", {}), ("GPT2Tokenizer", {}), ("GPT2Tokenizer", {"add_bos_token": True})]
)
def test_vocabulary_and_merges_match_transformers(kind, config):
    assert_matches(open_both(vocabulary_files(kind, **config)))


@pytest.mark.parametrize("flags", [{"special": True}, {"special": False}, {"special": True, "rstrip": True}])
def test_token_listed_only_in_the_config_counts(flags):
    listed = {256 + index: {"content": text, "special": True} for index, text in enumerate(CONTROL_TOKENS)}
    listed |= {263: {"content": "<think>"}, 264: {"content": "</think>"}, 265: {"content": "<extra>", **flags}}
    both = open_both(with_config(tokenizer_files(), added_tokens_decoder=listed))
    assert both.tokenizer.token_id("<extra>") == VOCAB_SIZE
    assert_matches(both)


def test_saved_truncation_and_padding_are_ignored():
    pipeline = tokenizers.Tokenizer.from_buffer(tokenizer_files()["tokenizer.json"])
    pipeline.enable_truncation(3)
    pipeline.enable_padding(length=9)
    assert read_tokenizer({"tokenizer.json": pipeline.to_str().encode()}).encode("abcde") == list(b"abcde")


def test_byte_order_marks_and_windows_line_ends_are_read():
    files = vocabulary_files("Qwen2Tokenizer")
    for clean in (files, tokenizer_files()):
        edited = {name: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n") for name, content in clean.items()}
        assert read_tokenizer(edited).encode("b a\n\n") == read_tokenizer(clean).encode("b a\n\n")


@pytest.mark.parametrize("files", [{}, {"tokenizer.model": b"\n", "tokenizer_config.json": b"{}"}])
def test_no_tokenizer_gives_none(files):
    assert read_tokenizer(files) is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": b'{"model": '}, "tokenizer.json cannot be read"),
        ({"tokenizer.json": b"\xff\x00"}, "tokenizer.json is not UTF-8"),
        ({"tokenizer.json": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"vocab.json": b"{}"}, "merges.txt is missing"),
        (vocabulary_files("BertTokenizer"), "BertTokenizer"),
        (vocabulary_files("GPT2Tokenizer") | {"merges.txt": b"no such"}, "do not make a tokenizer"),
        (tokenizer_files() | {"tokenizer_config.json": b"{"}, "tokenizer_config.json is not valid JSON"),
        (with_config(tokenizer_files(), added_tokens_decoder={"3": {}}), "added_tokens_decoder"),
    ],
)
def test_broken_files_are_named(files, message):
    with pytest.raises(ZooError, match=message):
        read_tokenizer(files)


@pytest.mark.parametrize("container", [list, np.array, jnp.array])
def test_decode_takes_arrays_and_skips_spare_ids(tiny, container):
    ids = container([104, *range(VOCAB_SIZE, VOCAB_SIZE + 20), 105, IM_END, THINK])
    assert tiny.decode(ids) == "hi<think>"
    assert tiny.decode(ids, skip_special_tokens=False) == "hi<|im_end|><think>"
    assert tiny.decode(container([])) == ""


@pytest.mark.parametrize("ids", [[[1, 2]], [[1], [2, 3]], [1.5], "text", [-100], None])
def test_decode_refuses_what_is_not_ids(tiny, ids):
    with pytest.raises(InputError, match="token id"):
        tiny.decode(ids)


@pytest.mark.parametrize(("text", "message"), [(b"bytes", "must be a string"), ("a\udc80", "surrogate")])
def test_encode_refuses_what_is_not_text(tiny, text, message):
    with pytest.raises(InputError, match=message):
        tiny.encode(text)


def test_threads_and_copies_keep_control_tokens_apart(tiny):
    choices = [True, False] * 200
    for tokenizer in (tiny, pickle.loads(pickle.dumps(tiny))):
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(tokenizer.encode, "<|im_end|>", control_tokens=choice) for choice in choices]
        assert [job.result() for job in jobs] == [[IM_END], list(b"<|im_end|>")] * 200


@pytest.mark.parametrize("says", ["pretokenize_regex", "model_type"])
def test_qwen3_5s_rule_survives_being_saved_by_qwen2s_class(says):
    files = published_files("qwen3-0.6b")
    settings = json.loads(files["tokenizer_config.json"])
    if says == "pretokenize_regex":
        settings[says] = json.loads(published_files("qwen3.5-9b")["tokenizer_config.json"])[says]
    files |= {"tokenizer_config.json": json.dumps(settings).encode(), "config.json": b'{"model_type": "qwen3_5"}'}
    both, older = open_both(files), open_checkpoint("qwen3-0.6b").tokenizer
    texts = "สวัสดีครับ วันนี้อากาศดีมาก", "नमस्ते, आप कैसे हैं?"
    assert [both.tokenizer.encode(text) for text in texts] == [both.reference.encode(text) for text in texts]
    assert [both.tokenizer.encode(text) for text in texts] != [older.encode(text) for text in texts]
