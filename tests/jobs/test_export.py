import contextlib
import csv
import json
import uuid

import fsspec
import pytest
from pyarrow import parquet

import zoo
from zoo.cli import main
from zoo.data.jsonl import encode_line
from zoo.jobs import export
from zoo.jobs.manifest import Manifest
from zoo.jobs.outputs import output_at


def stored(location, records):
    with contextlib.closing(output_at(str(location))) as output:
        output.claim(Manifest({}, {}))
        for record in records:
            output.add(encode_line(record | {"row_hash": "0"}))
        output.save()
    return str(location)


def read_sheet(path, separator=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def test_json_answers_become_typed_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_ROWS_IN_A_GROUP", 1)
    first = {"damaged": True, "size": {"mm": 2}, "site": "mine", "tags": [], "mixed": 1, "spots": [{"x": 1}]}
    second = {"damaged": False, "size": {"mm": 2.5}, "tags": ["a", None], "mixed": "one", "long": 2**60}
    records = [
        {"id": "007", "text": json.dumps(first), "site": "north"},
        {"id": 8, "error": "half \ud83d"},
        {"id": "9", "text": json.dumps(second), "logprobs": [-1, -0.5]},
        {"id": "10", "text": "{not JSON"},
    ]
    table = f"memory://{uuid.uuid4().hex}/results.parquet"
    zoo.export_results(stored(f"{table}-parts", records), table)
    with fsspec.open(table) as file:
        columns = parquet.read_table(file).to_pydict()
    expected = {
        "id": ["007", "8", "9", "10"],
        "text": [record.get("text") for record in records],
        "damaged": [True, None, False, None],
        "size.mm": [2, None, 2.5, None],
        "answer_site": ["mine", None, None, None],
        "tags": [[], None, ["a", None], None],
        "mixed": ["1", None, "one", None],
        "spots": ['[{"x": 1}]', None, None, None],
        "long": [None, None, 2**60, None],
        "site": ["north", None, None, None],
        "error": [None, "half \\ud83d", None, None],
        "logprobs": [None, None, [-1, -0.5], None],
    }
    assert list(columns.items()) == list(expected.items())


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.TSV", "\t")])
def test_no_cell_runs_as_a_formula(tmp_path, name, separator):
    formulas, plain = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", " =1", "\t1", "\r\n=1", "＝1"], ["007", "-2.5", 'a,"b"\n=c']
    records = [{"id": index, "text": text} for index, text in enumerate(formulas + plain)]
    records.append({"id": -1, "text": '{"=key": "=value"}', "@field": -3})
    assert main(["export", stored(tmp_path / "out.jsonl", records), str(tmp_path / name)]) == 0
    header, *rows, last = read_sheet(tmp_path / name, separator)
    assert header == ["id", "text", "'=key", "'@field"] and last == ["-1", records[-1]["text"], "'=value", "-3"]
    assert [row[1] for row in rows] == [f"'{text}" for text in formulas] + plain


def test_too_many_keys_stay_in_the_text(tmp_path):
    output = stored(tmp_path / "out.jsonl", [{"id": n, "text": json.dumps({n: 1})} for n in range(1100)])
    with pytest.warns(UserWarning, match="over 1,000 keys"):
        zoo.export_results(output, tmp_path / "out.csv")
    assert read_sheet(tmp_path / "out.csv")[:2] == [["id", "text"], ["0", '{"0": 1}']]


def test_a_file_is_replaced_only_when_asked(tmp_path, capsys):
    output, table = stored(tmp_path / "out.jsonl", []), tmp_path / "out.csv"
    table.write_text("mine")
    assert main(["export", output, str(table)]) == 1 and table.read_text() == "mine"
    assert main(["export", output, str(tmp_path / "out.xlsx")]) == 1 and "must end in .csv" in capsys.readouterr().err
    assert main(["export", output, str(table), "--overwrite"]) == 0 and read_sheet(table) == [["id", "text"]]
