"""Every kind of source, and the templates and names that make fields of its columns."""

import datetime
import io
import os
import subprocess
import sys
import uuid

import fsspec
import pandas
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import zoo
from tests.support.jobs import write_rows
from tests.support.rows import values
from zoo.data.columns import TO_ANSWER, TO_TRANSCRIBE, Columns
from zoo.data.reader import open_rows

ROWS = [{"id": f"{number:03}", "part": f"part {number}"} for number in range(150)]
ASKED = [row | {"prompt": f"Is {row['part']} whole?"} for row in ROWS]
ASK = "Is {Part} whole?"


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=40)
    return file.getvalue()


@pytest.fixture(params=["disk", "bucket"])
def folder_with(request, tmp_path):
    root = f"{tmp_path}/files [2]" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/files [2]"

    def write(files):
        for name, content in files.items():
            with fsspec.open_files([f"{root}/{name}"], "wb", expand=False)[0] as file:
                file.write(content)
        return root

    return write


@pytest.mark.filterwarnings("error")
def test_parquet_from_a_file_a_pattern_or_a_folder(folder_with):
    shards = {"set/b.parquet": as_parquet(ROWS[100:]), "set/a.parquet": as_parquet(ROWS[:100]), "set/_SUCCESS": b""}
    root = folder_with(shards | {"all[1].parquet": as_parquet(ROWS), "set/.c.parquet": b"hidden"})
    for location in ("all[1].parquet", "set", "set/*.parquet", "**/?.parquet"):
        assert values(f"{root}/{location}", prompt=ASK) == ASKED
    source = open_rows(f"{root}/set", Columns(TO_ANSWER, prompt=ASK))
    assert source.count() == (None if "://" in root else 150) and list(source.rows)[-1].place == "row 49 of b.parquet"
    with pytest.raises(zoo.InputError, match="no file is there"):
        values(f"{root}/*.csv")


def test_files_are_read_only_as_their_rows_are_due(folder_with):
    files = {"site=a%2Fb/0.parquet": as_parquet(ROWS[:1]), "site=c/0.parquet": b"PAR1 cut off"}
    rows = open_rows(folder_with(files), Columns(TO_ANSWER, prompt="{site}")).rows
    assert next(rows).value == ROWS[0] | {"site": "a/b", "prompt": "a/b"}
    with pytest.raises(zoo.JobError, match=r"cannot read .*site=c/0\.parquet"):
        next(rows)


@pytest.mark.filterwarnings("ignore:.*is empty in")
def test_a_folder_of_media(folder_with):
    root = folder_with(dict.fromkeys(("b.JPG", "cats/_a.png", "c.mp4", "d.wav", "e.txt", "._b.JPG", ".x/f.png"), b"?"))
    with pytest.warns(UserWarning, match=r"reading 4 files .* passed over 1 of other kinds \(1 \.txt\)"):
        rows = values(root, prompt="{name} in {folder}")
    assert rows[2] == {
        "id": "cats/_a.png",
        "image": "cats/_a.png",
        "folder": "cats",
        "name": "_a",
        "prompt": "_a in cats",
    }
    assert (rows[0]["image"], rows[1]["video"], rows[3]["audio"]) == ("b.JPG", "c.mp4", "d.wav")
    with pytest.warns(UserWarning, match="passed over 3"):
        assert [row["audio"] for row in values(root, TO_TRANSCRIBE)] == ["c.mp4", "d.wav"]
    for location in ("cats", "cats/*.png", "cats/_a.png"):
        source = open_rows(f"{root}/{location}", Columns(TO_ANSWER, prompt="?"))
        assert [f"{source.root}/{row.value['image']}" for row in source.rows] == [f"{root}/cats/_a.png"]
    with pytest.raises(zoo.InputError, match="give a prompt"):
        values(f"{root}/cats")


def test_tables_in_memory_and_data_sets():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(ROWS)
    for table in (pandas.DataFrame(ROWS), pa.Table.from_pylist(ROWS), data, data.to_iterable_dataset(), iter(ROWS)):
        assert values(table, prompt=ASK) == ASKED
    assert values(data.select([9, 2]), prompt=ASK) == [ASKED[9], ASKED[2]]
    with pytest.raises(zoo.InputError, match="splits train, test"):
        values(datasets.DatasetDict(train=data, test=data))

    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "PNG")
    files = [{"bytes": b"broken", "path": "a.png"}, {"bytes": file.getvalue(), "path": None}]
    media = datasets.Dataset.from_dict({"photo": files}).cast_column("photo", datasets.Image())
    for given in (media, media.to_iterable_dataset()):
        rows = values(given, prompt="?", columns={"image": "photo"})
        assert [(row["images"], row["photo"]) for row in rows] == [(files[0], "a.png"), (files[1], None)]
    features = datasets.Features(images=[datasets.Image()])
    broken, whole = values(datasets.Dataset.from_dict({"images": [[one] for one in files]}, features), prompt="?")
    assert "row 0 of the data set cannot be read" in broken and whole["images"][0].size == (2, 2)


def test_a_pipe_loses_no_row_to_the_check():
    read, write = os.pipe()
    os.write(write, b'{"part": "a"}\n{"part": "b"}\n')
    os.close(write)
    source = open_rows(f"/dev/fd/{read}", Columns(TO_ANSWER, prompt="{part}"))
    os.close(read)
    assert source.count() is None and [row.value["prompt"] for row in source.rows] == ["a", "b"]


def test_values_stay_text():
    row = {"a": "{b} {{", "b": 3.0, "c.d": [1.5, "é"], "day: e": datetime.date(2024, 2, 1), "f": float("nan")}
    with pytest.warns(UserWarning, match='"f" is empty in row 0'):
        (made,) = values([row], prompt="{a}|{b}|{c.d}|{day: e}|{f}|{{a}}")
    assert made["prompt"] == '{b} {{|3|[1.5, "é"]|2024-02-01||{a}'


@pytest.mark.filterwarnings("ignore:.*is empty in row")
def test_a_row_that_cannot_fill_the_template_fails_alone():
    rows = [{"part": "a"}, {"piece": "b"}, {"part": None}, {"part": b"?"}, "bare", {"part": None, "image": "a.png"}]
    first, *errors, last = values(rows, prompt="See {part}")
    assert (first["prompt"], last["prompt"]) == ("See a", "See ")
    for error, cause in zip(errors, ('no "part", only piece', "is empty", "holds no text", "not str"), strict=True):
        assert cause in error


def test_named_columns_take_the_place_of_fields():
    row = {"id": 1, "sku": "007", "prompt": "own", "image": b"own", "before": "a.png", "after": [b"1", b"2"]}
    with pytest.warns(UserWarning, match='own "image" is not read'):
        (made,) = values([row], prompt="Say {prompt}", columns={"id": "sku", "image": ["before", "after"]})
    fields = {"id": "007", "prompt": "Say own", "images": ["a.png", b"1", b"2"]}
    kept = {"input_id": 1, "sku": "007", "input_prompt": "own", "input_image": None, "before": "a.png"}
    assert made == fields | kept | {"after": [None, None]}


@pytest.mark.parametrize("photo", ["a.JPG", b"?", {"bytes": b"?", "path": "a.jpg"}])
def test_media_that_would_go_unseen_get_a_warning(photo):
    table = pa.Table.from_pylist([{"prompt": "?", "photo": photo}])
    with pytest.warns(UserWarning, match="not shown the column .* --column image=photo"):
        (row,) = values(table)
    assert row["photo"] == (photo["path"] if isinstance(photo, dict) else photo if isinstance(photo, str) else None)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"prompt": "{piece}"}, 'no column "piece", only "id", "part"'),
        ({"prompt": 'Answer as {"a": 1}'}, "to write a brace itself, double it"),
        ({"prompt": "{part"}, "to write a brace itself, double it"),
        ({"prompt": "?", "columns": {"image": "photo"}}, 'no column "photo"'),
        ({"columns": {"part": "prompt"}}, '"part" is no field'),
        ({"columns": {"prompt": ["id", "part"]}}, "takes one column"),
        ({"prompt": "?", "columns": {"prompt": "part"}}, "both a template and a column"),
        ({}, 'has no "prompt"'),
    ],
)
def test_a_missing_column_is_an_error_on_opening(tmp_path, layout, message):
    for data in (write_rows(tmp_path / "in.jsonl", ROWS), pandas.DataFrame(ROWS)):
        with pytest.raises(zoo.InputError, match=message):
            open_rows(data, Columns(TO_ANSWER, **layout))


def test_json_lines_lack_a_column_only_if_every_row_does(tmp_path):
    gaps = [{"id": number} for number in range(300)]
    assert values(write_rows(tmp_path / "in.jsonl", [*gaps, {"prompt": "?"}])) == [*gaps, {"prompt": "?"}]
    with pytest.raises(zoo.InputError, match='has no "prompt"'):
        values(write_rows(tmp_path / "in.jsonl", gaps))


def test_files_at_any_depth_are_shown_or_give_way_to_their_paths():
    file = {"bytes": b"?", "path": "a.png"}
    chat = [{"role": "user", "content": [{"type": "image", "image": file}]}]
    table = pa.Table.from_pylist([{"chat": chat, "notes": {"size": 1, "views": [None, file]}}])
    with pytest.warns(UserWarning, match='"notes" holds bytes'):
        (row,) = values(table, columns={"messages": "chat"})
    assert (row["messages"], row["notes"]) == (chat, {"size": 1, "views": [None, "a.png"]})
    assert row["chat"] == [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]


WITHOUT_PYARROW = """
import sys
sys.modules["pyarrow"] = None
import zoo.jobs.export
from tests.support.rows import values
print([len(values(f"{sys.argv[1]}/{name}", prompt="?")) for name in ("in.jsonl", "in.csv", "photos")])
values(f"{sys.argv[1]}/in.parquet")
"""


def test_only_parquet_needs_pyarrow(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, content in {"in.jsonl": '{"id": 1}', "in.csv": "id\n1", "photos/a.png": "", "in.parquet": ""}.items():
        (tmp_path / name).write_text(content)
    done = subprocess.run([sys.executable, "-c", WITHOUT_PYARROW, tmp_path], capture_output=True, text=True)
    assert done.stdout == "[1, 1, 1]\n" and "install the `tables` extra" in done.stderr
