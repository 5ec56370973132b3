"""A CSV file as people save it gives the rows of a clean one, or an error that names the cause."""

import gzip
import re
import warnings

import fsspec
import pytest

import zoo
from tests.support.rows import values
from zoo.data.columns import TO_ANSWER, Columns
from zoo.data.reader import open_rows

CLEAN = 'id,part,image,note\n007,hinge,a.png,"rust, ""dents"""\n1e3,Tür; left,b.png,"two\nlines"\nNA,latch,c.png,\n'
ROWS = [
    {"id": "007", "part": "hinge", "image": "a.png", "note": 'rust, "dents"', "prompt": "Is the hinge damaged?"},
    {"id": "1e3", "part": "Tür; left", "image": "b.png", "note": "two\nlines", "prompt": "Is the Tür; left damaged?"},
    {"id": "NA", "part": "latch", "image": "c.png", "note": None, "prompt": "Is the latch damaged?"},
]
ASK = "Is the {part} damaged?"
SEMICOLONS = (
    'id;part;image;note\n007;hinge;a.png;"rust, ""dents"""\n1e3;"Tür; left";b.png;"two\nlines"\nNA;latch;c.png;\n'
)
HEADER, BODY = CLEAN.split("\n", 1)


def saved(tmp_path, content, name="in.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "tabs in UTF-16": SEMICOLONS.replace(";", "\t").replace("\t left", "; left").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "header in other cases": f"ID ,Part,IMAGE, Note\n{BODY}",
    "empty rows": "\n,,,\n" + CLEAN.replace("\nNA", "\n,,,\n  \nNA") + ",,,\n\n",
    "spaces around cells": CLEAN.replace("007,hinge,a.png,", " 007 , hinge , a.png , "),
    "an empty last column": f"{HEADER},\n" + BODY.replace('"\n', '",\n').replace(",\nNA", ",,\nNA"),
    "joined files": CLEAN.replace("\nNA", f"\n\ufeff{HEADER}\nNA"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_reads_as_the_clean_one(tmp_path, content):
    assert values(saved(tmp_path, content, "in.CSV"), prompt=ASK) == ROWS


@pytest.mark.parametrize(
    "title", ["Parts, May; north\n\n", "Part\n", "Report,,,\n,,,\n", "By:,Ann,on,Monday\n", "Part,all\n"]
)
@pytest.mark.parametrize("table", [CLEAN, SEMICOLONS], ids=["commas", "semicolons"])
def test_a_title_is_passed_over_with_a_warning(tmp_path, title, table):
    file = saved(tmp_path, title + table)
    with pytest.warns(UserWarning, match=f"header of .* is on line {title.count(chr(10)) + 1}.*{title[:3]}"):
        assert values(file, prompt=ASK) == ROWS
        assert values(file, prompt="What is it?") == [row | {"prompt": "What is it?"} for row in ROWS]
    with warnings.catch_warnings(action="ignore"), pytest.raises(zoo.InputError, match='only "id", "part", "image"'):
        values(saved(tmp_path, "Report\n" + table), prompt="{piece}")


def test_one_column_keeps_its_commas_and_quoted_spaces(tmp_path):
    long = "x" * 200_000
    file = saved(tmp_path, f'Prompt\nHello, world; yes\n" 1, 2, "\nSay "hi"\nprompt\n{long}')
    assert [row["prompt"] for row in values(file)] == ["Hello, world; yes", " 1, 2, ", 'Say "hi"', "prompt", long]


def test_options_get_their_types_and_data_stays_text(tmp_path):
    header = "prompt,temperature,enable_thinking,images,stop,top_k,seed,top_p\n"
    (row,) = values(saved(tmp_path, header + '[1],0.5,TRUE,"[""a.png""]",7,5,007,"0,9"'), carry=["Top_K"])
    typed = {"temperature": 0.5, "enable_thinking": True, "images": ["a.png"]}
    assert row == {"prompt": "[1]", "stop": "7", "top_k": "5", "seed": "007", "top_p": "0,9"} | typed


def test_json_lines_are_read_under_a_tables_name(tmp_path):
    assert values(saved(tmp_path, '\n{"id": 1, "prompt": "a, b"}\n')) == [{"id": 1, "prompt": "a, b"}]


def test_json_lines_under_a_tables_name_are_refused_in_a_bucket(tmp_path):
    with fsspec.open(location := f"memory://{tmp_path.name}/in.csv", "wb") as file:
        file.write(b'{"prompt": "JSON, and no rows below it"}\n')
    with pytest.raises(zoo.InputError, match="holds JSON Lines"):
        open_rows(location, Columns(TO_ANSWER))


def test_a_bad_row_fails_alone(tmp_path):
    lines = b'id,prompt\n1,a, b\n2\n3,caf\xe9\n4,"Hi" she said\n5,fine\n6,"never closed\n7,lost\n'
    rows = list(open_rows(saved(tmp_path, lines), Columns(TO_ANSWER)).rows)
    assert rows.pop(4) == ("line 6", {"id": "5", "prompt": "fine"}, None)
    causes = "line 2 .* more cells", "line 3 .* only 1 of", "line 4 .* not UTF-8", "line 5 .* quotes", "lines 7 to 8"
    for row, cause in zip(rows, causes, strict=True):
        assert row.value is None and re.search(cause, row.error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "id,question\n1,a\n", 'has no "prompt" or .* only "id", "question"; give a prompt'),
        ("in.csv", "prompt,Note,note\na,b,c\n", 'two columns named "note"'),
        ("in.csv", b"PK\x03\x04\x00\x00\xff\xfe", "not text in UTF-8"),
        ("in.xlsx", b"PK\x03\x04", "is a workbook; save"),
        ("in.txt", "id,prompt\n1,a\n", r"line 1 .* not valid JSON.* ends in \.csv"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_on_opening(tmp_path, name, content, message):
    with pytest.raises(zoo.InputError, match=message):
        open_rows(saved(tmp_path, content, name), Columns(TO_ANSWER))


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.data.sheets.MAX_LINE_CHARACTERS", 100)
    with pytest.raises(zoo.InputError, match=r"line 2 .* longer than the limit of 100"):
        values(saved(tmp_path, "prompt\n" + "x" * 101))
