"""An old answer never passes for a new one."""

import io
import json
import os
import shutil
import uuid

import fsspec
import jax
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image

import zoo
from tests.support.jobs import OPTIONS, by_id, questions, read_rows
from tests.support.tiny import picture, replaced
from tests.support.training import stirred
from zoo.inputs.chat import ChatTemplate
from zoo.inputs.tokenizer import read_tokenizer
from zoo.jobs import media

SEEING = {"slots": 4, "max_new_tokens": 6, "logprobs": True}
QUESTION = "What is in this picture? " * 2
ANOTHER_ROW = "is not the row that the output has an answer to"


def bitmap(seed):
    """Every one has the same length."""
    file = io.BytesIO()
    Image.fromarray(picture(64, 64, seed)).save(file, "BMP")
    return file.getvalue()


def in_a_part(source):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": source}}, QUESTION]}]}


@pytest.mark.parametrize(
    "source",
    [
        lambda seed: {"images": [Image.fromarray(picture(64, 64, seed))]},
        lambda seed: {"image": Image.open(io.BytesIO(bitmap(seed)))},
        lambda seed: {"images": [io.BytesIO(bitmap(seed))]},
        lambda seed: {"images": iter([picture(64, 64, seed)])},
        lambda seed: {"images": [jax.numpy.asarray(picture(64, 64, seed))]},
        lambda seed: {"image": {"bytes": bitmap(seed), "path": "same.bmp"}},
        lambda seed: {"videos": [zoo.Video([picture(64, 64), picture(64, 64, seed)])]},
    ],
    ids=["PIL", "lazy PIL", "open file", "iterator", "JAX array", "data set", "Video"],
)
def test_media_in_memory_count_by_their_content(hybrid, tmp_path, source):
    def run(seed):
        return hybrid.run_job([{"prompt": QUESTION, **source(seed)}], tmp_path / "out.jsonl", **SEEING)

    assert run(0).answered == run(0).resumed == 1
    with pytest.raises(zoo.JobError, match=ANOTHER_ROW):
        run(1)


@pytest.mark.parametrize("row", [{"prompt": QUESTION, "images": ["a.bmp"]}, in_a_part("a.bmp")], ids=["field", "part"])
def test_files_count_by_their_content_which_is_read_only_if_they_were_touched(hybrid, tmp_path, monkeypatch, row):
    def run(root):
        return hybrid.run_job([row], tmp_path / "out.jsonl", media_root=root, **SEEING)

    (first := tmp_path / "first").mkdir()
    assert run(first).failed == run(first).resumed == 1
    (file := first / "a.bmp").write_bytes(bitmap(0))
    assert run(first).answered == 1
    with monkeypatch.context() as patch:
        patch.setattr(media, "_sha256", None)
        assert run(first).resumed == 1
    second = shutil.copytree(first, tmp_path / "second")
    assert run(second).resumed == 1

    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    for root in (first, second):
        (root / "a.bmp").write_bytes(bitmap(1))
        os.utime(root / "a.bmp", ns=times)
        with pytest.raises(zoo.JobError, match=f"{ANOTHER_ROW}: what its media"):
            run(root)
    file.unlink()
    with pytest.warns(UserWarning, match="1 earlier answers are kept unchecked.*a.bmp"):
        assert run(first).resumed == 1


def test_objects_in_a_bucket_count_by_their_content_and_are_fetched_once(hybrid, tmp_path, monkeypatch):
    bucket, store, fetched = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory"), []
    fetch = MemoryFileSystem.cat_file
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda self, path: fetched.append(path) or fetch(self, path))

    def run():
        rows = [{"prompt": QUESTION, "images": [f"{name}.bmp"]} for name in "ab"]
        return hybrid.run_job(rows, tmp_path / "out.jsonl", media_root=bucket, **SEEING)

    store.pipe({f"{bucket}/{name}.bmp": bitmap(0) for name in "ab"})
    assert run().answered == run().resumed == len(fetched) == 2
    store.pipe_file(f"{bucket}/b.bmp", bitmap(1))
    with pytest.raises(zoo.JobError, match="row 1"):
        run()


@pytest.mark.parametrize(("first", "second"), [("A", "Z"), ("AB", "ACB"), ("ABC", "AC")])
def test_rows_that_differ_only_in_a_carried_field_are_other_rows(dense, tmp_path, first, second):
    def run(labels):
        dense.run_job([questions(1)[0] | {"id": None, "label": label} for label in labels], output, **OPTIONS)

    output = tmp_path / "out.jsonl"
    run(first)
    with pytest.raises(zoo.JobError, match=f"{ANOTHER_ROW}: a field that its record copies"):
        run(second)
    assert "".join(record["label"] for record in read_rows(output)) == first


def test_a_table_of_the_same_rows_resumes_and_the_summary_counts_answers_left_over(dense, tmp_path):
    pandas = pytest.importorskip("pandas")
    rows = [row | ({"score": 3} if index else {}) for index, row in enumerate(questions(3))]
    dense.run_job(rows, tmp_path / "out.jsonl", **OPTIONS)
    summary = dense.run_job(pandas.DataFrame(rows[:2]), tmp_path / "out.jsonl", **OPTIONS)
    assert (summary.resumed, summary.left_over) == (2, 1) and "also keeps 1 answers" in str(summary)


def test_the_order_of_a_tools_keys_counts(dense, tmp_path):
    tool, row = {"name": "f", "description": "d"}, questions(1)[0]
    turned = dict(reversed(tool.items()))
    dense.run_job([row | {"tools": [tool]}], tmp_path / "own.jsonl", **OPTIONS)
    with pytest.raises(zoo.JobError, match=ANOTHER_ROW):
        dense.run_job([row | {"tools": [turned]}], tmp_path / "own.jsonl", **OPTIONS)
    dense.run_job([row], tmp_path / "shared.jsonl", tools=[tool], **OPTIONS)
    with pytest.raises(zoo.JobError, match="other settings: tools"):
        dense.run_job([row], tmp_path / "shared.jsonl", tools=[turned], **OPTIONS)


def test_all_that_makes_the_model_counts(hybrid, tmp_path):
    def scaled(factor):
        return jax.tree.map(lambda weight: weight * factor if weight.ndim == 3 else weight, model.params)

    model, output = stirred(hybrid.with_lora(2, alpha=4)), tmp_path
    model.run_job([], output)
    other_end = {**hybrid.tokenizer.files, "tokenizer_config.json": b'{"eos_token": "<|endoftext|>"}'}
    for other, part in [
        (replaced(model, "params", scaled(-1)), "weights"),
        (replaced(model, "params", scaled(2)), "weights"),
        (stirred(hybrid.with_lora(2, alpha=8)), "weights"),
        (replaced(model, "config.decoder.norm.eps", 0.1), "config"),
        (replaced(model, "processor.template", ChatTemplate("{{ messages[0].content }}")), "chat template"),
        (replaced(model, "processor.tokenizer", read_tokenizer(other_end)), "tokenizer"),
        (replaced(model, "processor.sight.images.max_pixels", 2**12), "media settings"),
    ]:
        with pytest.raises(zoo.JobError, match=f"another model: {part} was [^;]*$"):
            other.run_job([], output)
    stirred(hybrid.with_lora(2, alpha=4)).run_job([], output)


def test_an_answer_of_format_1_that_passed_over_a_field_is_made_again(dense, tmp_path):
    rows, output = questions(2), tmp_path / "out.jsonl"
    rows[1]["system"] = "Be brief."
    dense.run_job(rows, output, carry="system", **OPTIONS)
    blind = [record | {"row_hash": record["row_hash"].partition(":")[0]} for record in read_rows(output)]
    output.write_text("".join(json.dumps(record) + "\n" for record in blind))
    assert dense.run_job(rows, output, carry="system", **OPTIONS).resumed == 2
    assert dense.run_job(rows, output, **OPTIONS).resumed == 1
    kept, again = read_rows(output)
    assert kept == blind[0] and again["prompt_tokens"] > blind[1]["prompt_tokens"]


class KeepsFinalSlash(fsspec.AbstractFileSystem):
    """As gcsfs: names are flat keys, and nothing tidies their slashes."""

    protocol, objects = "flat", {}

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("flat://")

    def ls(self, path, detail=True, **_):
        names = [name for name in self.objects if path.rstrip("/") == name.rpartition("/")[0]]
        return [{"name": name, "type": "file", "size": 0} for name in names] if detail else names

    def info(self, path, **_):
        return {"name": path, "type": "file", "size": len(self.cat_file(path))}

    def cat_file(self, path, **_):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path]

    def pipe_file(self, path, value, **_):
        self.objects[path] = value


def test_a_final_slash_makes_no_difference_on_a_store_that_keeps_it(dense):
    fsspec.register_implementation("flat", KeepsFinalSlash, clobber=True)
    dense.run_job(questions(3), "flat://bucket/out/", **OPTIONS)
    for output in ("flat://bucket/out/", "flat://bucket/out"):
        assert len(by_id(zoo.read_results(output))) == dense.run_job(questions(3), output, **OPTIONS).resumed == 3


def test_token_ids_in_an_array_count(dense, tmp_path):
    dense.run_job([{"prompt": jax.numpy.arange(40)}], tmp_path / "out.jsonl", **OPTIONS)
    with pytest.raises(zoo.JobError, match=ANOTHER_ROW):
        dense.run_job([{"prompt": jax.numpy.asarray(np.arange(40)[::-1])}], tmp_path / "out.jsonl", **OPTIONS)
