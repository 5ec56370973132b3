import gzip
import io
import json
import re
import uuid

import fsspec
import numpy as np
import pytest
from PIL import Image

import zoo
from tests.support.http import serve
from tests.support.jobs import OPTIONS, by_id, questions, read_rows, write_rows
from tests.support.tiny import picture

SEEING = {"slots": 4, "max_new_tokens": 6, "logprobs": True}
QUESTION = "What is in this picture? " * 2


def encoded(seed, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(picture(64, 64, seed)).save(file, kind)
    return file.getvalue()


SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "from a data frame": lambda text: re.sub(r'(": \d+),', r'\1.0, "images": NaN,', text).encode(),
    "no ids": lambda text: "".join("{" + line.partition(", ")[2] + "\n" for line in text.split("\n")[:-1]).encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_reads_as_the_clean_one(dense, tmp_path, save):
    rows = [row | {"id": number, "note": "a\u2028b"} for number, row in enumerate(questions(4))]
    text = write_rows(tmp_path / "clean.jsonl", rows).read_text(encoding="utf-8")
    (tmp_path / "saved.jsonl").write_bytes(save(text))
    dense.run_job(tmp_path / "saved.jsonl", tmp_path / "out.jsonl", **OPTIONS)
    dense.run_job(rows, tmp_path / "expected.jsonl", **OPTIONS)
    assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / "expected.jsonl")


def test_bad_rows_get_error_records(dense, tmp_path):
    bad = {
        b'{"id": 1, "prompt": "cut': "line 1 of",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b"17": "must be an object",
        b'{"id": [1], "prompt": "a"}': "must be a string or a number",
        b'{"question": "a"}': "has only question",
        b'{"prompt": "a", "messages": []}': "has both",
        b'{"prompt": 5}': "not int",
        b'{"prompt": "a\\ud83d", "note": "\\ud83d"}': "lone surrogate",
        b'{"messages": [{"role": "robot", "content": "a"}]}': "robot",
        b'{"prompt": "a", "max_new_tokens": 0}': "max_new_tokens must be",
        b'{"prompt": "a", "images": ["cat.png"]}': "no vision tower",
        json.dumps({"prompt": "a" * 9000}).encode(): "context of 8192",
    }
    good = questions(4)
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([*bad, *(json.dumps(row).encode() for row in good)]))
    summary = dense.run_job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", **OPTIONS)
    records = read_rows(tmp_path / "out.jsonl")
    assert (summary.answered, summary.failed) == (4, len(bad)) and "and 7 more" in str(summary)
    for record, cause in zip(records, bad.values(), strict=False):
        assert cause in record["error"] and "text" not in record
    assert all("text" in record for record in records[len(bad) :]) and records[7]["note"] == "\ud83d"


def test_extra_fields_are_kept_whatever_their_names(dense, tmp_path):
    extras = {"text": "mine", "input_text": "also", "error": None, "score": np.float32(0.5), "image": "cat.png"}
    rows = [{"id": np.int64(9), "prompt": "Hi", **extras}, {"id": "b", "prompt": "Hi", "raw": b"?"}, *questions(3)]
    dense.run_job(rows, tmp_path / "out.jsonl", carry=["image"], **OPTIONS)
    kept, refused, *_ = read_rows(tmp_path / "out.jsonl")
    expected = {"id": 9, "input_input_text": "mine", "input_text": "also", "input_error": None, "score": 0.5}
    assert kept.items() >= expected.items() and "error" not in kept and "'raw' cannot be stored" in refused["error"]


def test_media_come_from_beside_the_file_a_bucket_or_bytes(hybrid, tmp_path):
    files = {"media/a [1].png": encoded(0), "media/b.png": encoded(1)}
    rows = [
        {"prompt": QUESTION, "images": ["media/a [1].png"]},
        {"prompt": QUESTION, "images": "media\\b.png"},
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "./media/b.png"}, QUESTION]}]},
        {"prompt": "What moves here?", "videos": [list(files)]},
    ]
    files["in.jsonl"] = write_rows(tmp_path / "in.jsonl", rows).read_bytes()
    bucket = f"memory://{uuid.uuid4().hex}"
    for name, content in files.items():
        for root in (tmp_path, bucket):
            with fsspec.open_files([f"{root}/{name}"], "wb", expand=False)[0] as file:
                file.write(content)
    given = [{"prompt": QUESTION, "images": [encoded(seed)]} for seed in (0, 1, 1)]
    given.append({"prompt": "What moves here?", "videos": [[encoded(0), encoded(1)]]})
    expected = by_id(hybrid.generate_rows(given, **SEEING))
    assert expected[0]["logprobs"] != expected[1]["logprobs"] and "text" in expected[3]
    for root in (tmp_path, f"file://{tmp_path}", bucket):
        assert by_id(hybrid.generate_rows(f"{root}/in.jsonl", **SEEING)) == expected
    (lost,) = hybrid.generate_rows([{"prompt": "?", "images": [f"{bucket}/gone.png"]}], **SEEING)
    assert f"{bucket}/gone.png: No such file" in lost["error"]


def test_urls_are_fetched_only_when_asked(hybrid):
    with serve({"/a.png": encoded(0)}) as (base, requested):
        rows = [{"prompt": QUESTION, "images": [f"{base}/a.png"]}, {"prompt": QUESTION, "videos": [[f"{base}/a.png"]]}]
        assert all("allow_urls" in record["error"] for record in hybrid.generate_rows(rows, **SEEING))
        assert requested == []
        assert all("text" in record for record in hybrid.generate_rows(rows * 2, **SEEING, allow_urls=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slots": 0}, "slots must be"),
        ({"temprature": 1}, "did you mean temperature"),
        ({"template_options": {"tone": "dry"}}, "does not use tone"),
        ({"image_options": {"max_pixels": -1}}, "max_pixels must be"),
        ({"host_index": 2, "host_count": 2}, "from 0 to 1"),
        ({"host_count": 2}, "both"),
        ({"save_every": -1}, "save_every"),
    ],
)
def test_a_bad_option_fails_the_job_and_writes_nothing(hybrid, tmp_path, options, message):
    with pytest.raises(zoo.InputError, match=message):
        hybrid.run_job(questions(2), tmp_path / "out.jsonl", **options)
    assert not list(tmp_path.iterdir())


def test_a_json_array_is_named(dense, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(questions(2), indent=2))
    with pytest.raises(zoo.InputError, match="JSON, not JSON Lines"):
        list(dense.generate_rows(tmp_path / "in.json"))
