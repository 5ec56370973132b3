"""Jobs from tables and folders, and to tables."""

import shutil

import pandas
import pytest
from PIL import Image

import zoo
from tests.jobs.test_rows import SEEING, encoded
from tests.support.jobs import OPTIONS, by_id, folder_of, read_rows
from zoo.cli import main

ASK = "What is in this picture of {name}? " * 2


def test_a_folder_a_sheet_and_parquet_give_the_answers_of_rows(hybrid, tmp_path):
    files, photos = {"a": encoded(0), "b": encoded(1)}, tmp_path / "photos"
    photos.mkdir()
    for name, content in files.items():
        (photos / f"{name}.png").write_bytes(content)
    (tmp_path / "in.csv").write_text("Name;Photo\na;photos/a.png\nb;photos/b.png\n")
    cells = [{"bytes": files["a"], "path": "gone.png"}, {"bytes": None, "path": "photos/b.png"}]
    pandas.DataFrame({"name": list(files), "photo": cells}).to_parquet(tmp_path / "in.parquet")

    def answers(rows, **layout):
        return {record["name"]: record["logprobs"] for record in hybrid.generate_rows(rows, **layout, **SEEING)}

    expected = answers([{"prompt": ASK.format(name=name), "images": [files[name]], "name": name} for name in files])
    assert expected["a"] != expected["b"] and answers(photos, prompt=ASK) == expected
    for name in ("in.csv", "in.parquet"):
        assert answers(tmp_path / name, prompt=ASK, columns={"image": "photo"}) == expected


def test_the_command_goes_from_a_sheet_to_a_sheet_and_resumes(dense, tmp_path, capsys):
    sheet, table = tmp_path / "in.csv", tmp_path / "out.csv"
    sheet.write_text("SKU,choices,max_tokens\n007,red or blue,2\n008,,3\n")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = ["batch", folder_of(dense), str(sheet), str(table), "--column=id=sku", "--no-compilation-cache", *flags]
    assert main([*command, "--prompt", "Pick {choices}"]) == 3
    assert '"choices" is empty' in by_id(zoo.read_results(table))["008"]["error"]
    sheet.write_text("sku;Choices;max_tokens\n007;red or blue;2\n008;up or down;3\n")
    assert main([*command, "--prompt", "Pick {choices}"]) == 0 and "1 from an earlier run" in capsys.readouterr().err
    rows = [{"id": "007", "prompt": "Pick red or blue", "max_tokens": 2}]
    rows.append({"id": "008", "prompt": "Pick up or down", "max_tokens": 3})
    expected, records = by_id(dense.generate_rows(rows, **OPTIONS)), read_rows(tmp_path / "out.csv.jsonl")
    assert [record.items() >= expected[record["id"]].items() for record in records] == [True, True]
    found = pandas.read_csv(table, dtype=str)
    assert list(found.id) == ["007", "008"] and list(found.choices) == ["red or blue", "up or down"]
    with pytest.raises(zoo.JobError, match='prompt template was "Pick'):
        dense.run_job(sheet, table, prompt="Take {choices}", columns={"id": "sku"}, **OPTIONS)


def test_programs_of_the_first_release_get_their_records(dense, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"id": 1}\n')
    with pytest.warns(UserWarning, match='has no "prompt"'):
        assert dense.run_job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", **OPTIONS).failed == 1
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list([{"prompt": "Hi", "photo": {"bytes": encoded(0)}, "blob": b"?"}])
    with pytest.warns(UserWarning, match="not shown the column"):
        (record,) = dense.generate_rows(data.cast_column("photo", datasets.Image()), **OPTIONS)
    assert isinstance(record["photo"], Image.Image) and record["blob"] == b"?"


def test_a_change_in_a_rows_own_tool_calls_is_noticed(dense, tmp_path):
    dense.run_job([{"prompt": "Hi", "tool_calls": "old"}], tmp_path / "out.jsonl", **OPTIONS)
    for calls in ("new", None):
        with pytest.raises(zoo.JobError, match="a field that its record copies differs"):
            dense.run_job([{"prompt": "Hi", "tool_calls": calls}], tmp_path / "out.jsonl", **OPTIONS)


def test_records_under_the_name_of_a_table_stay_records(dense, tmp_path):
    dense.run_job(["Hi"], tmp_path / "out.jsonl", **OPTIONS)
    for end in ("", ".job.json"):
        shutil.move(tmp_path / f"out.jsonl{end}", tmp_path / f"out.csv{end}")
    assert dense.run_job(["Hi"], tmp_path / "out.csv", **OPTIONS).resumed == 1 == len(read_rows(tmp_path / "out.csv"))


def test_an_output_named_as_a_workbook_gets_a_warning(dense, tmp_path):
    with pytest.warns(UserWarning, match="will hold JSON Lines"):
        dense.run_job([], tmp_path / "out.xlsx", **OPTIONS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("batch in.csv out.jsonl", 'has no "prompt"'),
        ("batch in.csv out.jsonl --prompt={piece}", 'has no column "piece", only "id", "part"'),
        ("batch in.csv in.csv --prompt={part}", "in.csv exists, but no in.csv.jsonl"),
        ("batch *.jsonl ./old.jsonl", "cannot be among the input files"),
        ("batch in.csv out.csv --prompt={part} --host-index=0 --host-count=2", "zoo export"),
        ("embed in.csv out", 'has no "text"'),
        ("embed in.csv out --text={piece}", 'has no column "piece"'),
        ("transcribe in.csv out.jsonl", 'has no "audio"'),
        ("transcribe .", "give OUT too"),
        ("transcribe talk.wav --host-count=2", "give OUT too"),
        ("finetune in.csv run --prompt={part}", '"prompt" with "completion"'),
        (
            "finetune in.csv run --prompt={part} --completion={id} --validation=old.jsonl",
            "validation: old.jsonl has no",
        ),
    ],
)
def test_mistakes_are_named_before_the_model_loads(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(zoo, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    files = {"in.csv": "id,part\n1,hinge\n", "old.jsonl": '{"prompt": "Hi"}\n'}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    command, *rest = arguments.split()
    assert main([command, "model", *rest]) == 1 and message in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files
