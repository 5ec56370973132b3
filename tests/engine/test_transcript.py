import random

import numpy as np
import pytest

from tests.support.metaspace import metaspace_files
from tests.support.tokenizer import END_THINK, IM_START, VOCAB_SIZE, tokenizer_files
from zoo.engine.transcript import Piece, Transcript
from zoo.errors import InputError
from zoo.inputs.tokenizer import read_tokenizer

BYTES = read_tokenizer(tokenizer_files())
METASPACE = read_tokenizer(metaspace_files())


def transcribe(ids, *, prompt="", tokenizer=BYTES, stop_strings=()):
    prompt_ids = np.array(tokenizer.encode(prompt, control_tokens=True), np.int32)
    transcript = Transcript(tokenizer, prompt_ids, stop_strings=stop_strings)
    pieces = [piece for token in ids for piece in transcript.push(token)] + transcript.finish()
    assert all(piece.text for piece in pieces)
    assert "".join(piece.text for piece in pieces if piece.reasoning) == transcript.reasoning
    assert "".join(piece.text for piece in pieces if not piece.reasoning) == transcript.text
    return transcript


def test_gemmas_reasoning_is_a_channel_with_a_label():
    files = {
        name: text.replace(b"</think>", b"<channel|>").replace(b"<think>", b"<|channel>")
        for name, text in tokenizer_files().items()
    }
    words = read_tokenizer(files)
    transcript = transcribe(words.encode("<|channel>thought\nA thought.<channel|>Yes."), tokenizer=words)
    assert (transcript.reasoning, transcript.text) == ("A thought.", "Yes.")


def test_a_character_appears_with_its_last_byte():
    transcript = Transcript(BYTES, [])
    texts = ["".join(piece.text for piece in transcript.push(byte)) for byte in "好🙂 ď".encode()]
    assert texts == ["", "", "好", "", "", "", "🙂", " ", "", "ď"]


@pytest.mark.parametrize("tokenizer", [BYTES, METASPACE])
def test_a_reply_cut_anywhere_joins_to_its_decoding(tokenizer):
    ids = tokenizer.encode(" a  ab 好🙂 ď b\n\ufffd a " * 2)
    for end in range(len(ids) + 1):
        assert transcribe(ids[:end], tokenizer=tokenizer).text == tokenizer.decode(ids[:end])


@pytest.mark.parametrize("tokenizer", [BYTES, METASPACE])
def test_random_tokens_join_to_their_decoding(tokenizer):
    generator = random.Random(0)
    runs = [tokenizer.encode(text) for text in ("好", "🙂", " ", "a b", "\n", "\ufffd")]
    runs += [[token] for run in runs for token in run] + [[1], [IM_START], [END_THINK], [VOCAB_SIZE + 2]]
    for _ in range(300):
        ids = [token for run in generator.choices(runs, k=25) for token in run]
        assert transcribe(ids, tokenizer=tokenizer).text == tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "text"),
    [
        ("", "\n<think>\na \n b\n</think>\n\nc \n", "a \n b", "c \n"),
        ("", "<think>\n\n</think>\n\nc", "", "c"),
        ("", "<think>cut off", "cut off", ""),
        ("", " a <think>b</think>", "", " a <think>b</think>"),
        ("", "<think>a</think>b</think>", "a", "b</think>"),
        ("", " \n", "", " \n"),
        ("<|im_start|>assistant\n<think>\n", "\na\n</think>\n\nb", "a", "b"),
        ("<think>\n", "cut off", "cut off", ""),
        ("<think>\nSo far", " so good</think>b", " so good", "b"),
        ("<think>\n\n</think>\n\n", "a", "", "a"),
        ("What is <think>?<|im_end|>\n<|im_start|>assistant\n", "A tag", "", "A tag"),
    ],
)
def test_reasoning_is_kept_apart(prompt, reply, reasoning, text):
    transcript = transcribe(BYTES.encode(reply), prompt=prompt)
    assert (transcript.reasoning, transcript.text) == (reasoning, text)


@pytest.mark.parametrize(
    ("reply", "stop_strings", "text", "stopped"),
    [
        ("one END two", ["END"], "one ", True),
        ("one END two", "END", "one ", True),
        ("ENEND", ["END"], "EN", True),
        ("one EN", ["END"], "one EN", False),
        ("abcd", ["cd", "bcd"], "a", True),
        ("a好🙂b", ["🙂"], "a好", True),
        ("\n", ["\n"], "", True),
        ("<think>a\n\nb</think>\n\nc\n\nd", ["\n\n"], "c", True),
    ],
)
def test_stop_strings_end_the_answer(reply, stop_strings, text, stopped):
    transcript = transcribe(BYTES.encode(reply), stop_strings=stop_strings)
    assert (transcript.text, transcript.stopped) == (text, stopped)


def test_only_a_possible_stop_string_is_held_back():
    transcript = Transcript(BYTES, [], stop_strings=["ab"])
    assert [transcript.push(byte) for byte in b"xaca"] == [[Piece("x", False)], [], [Piece("ac", False)], []]
    assert not transcript.stopped
    assert transcript.push(ord("b")) == []
    assert transcript.stopped


@pytest.mark.parametrize("stop", ["", 3])
def test_unusable_stop_strings_are_refused(stop):
    with pytest.raises(InputError, match="stop string"):
        Transcript(BYTES, [], stop_strings=[stop])


@pytest.mark.parametrize("run", [b"a", b" ", b"\xf0", b"\x80", "🙂".encode(), [IM_START]])
def test_work_per_token_does_not_grow(run, monkeypatch):
    lengths, decode = [], BYTES.decode
    monkeypatch.setattr(BYTES, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    transcribe(list(run) * 500)
    assert max(lengths) < 12
