import dataclasses
import datetime
import errno
import json
import random
import uuid

import fsspec
import jax
import pytest

import zoo
from tests.support.jobs import OPTIONS, by_id, questions, read_rows
from zoo.engine.runner import Runner

ROWS = questions(60)


@pytest.fixture(scope="module")
def undisturbed(dense, tmp_path_factory):
    path = tmp_path_factory.mktemp("undisturbed") / "out.jsonl"
    dense.run_job(ROWS, path, **OPTIONS)
    assert [record["id"] for record in read_rows(path)] == [row["id"] for row in ROWS]
    return path


@pytest.fixture(params=["memory", "file"])
def bucket(request, tmp_path):
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else f"file://{tmp_path}/out"


def interrupt(model, output, bursts, **options):
    left, burst = iter(range(bursts)), Runner.burst

    def counted(*args):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return burst(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "burst", counted)
        model.run_job(ROWS, output, **OPTIONS, **options)


def test_twenty_stops_with_torn_lines_end_as_an_undisturbed_job(dense, tmp_path, undisturbed):
    rng, path = random.Random(0), tmp_path / "out.jsonl"
    for _ in range(20):
        interrupt(dense, path, rng.randrange(3))
        content = path.read_bytes()
        path.write_bytes(content[: max(len(content) - rng.randrange(150), 0)])
    # A power cut can leave zeros in the middle.
    content = path.read_bytes()
    path.write_bytes(content[:20] + bytes(50) + content[70:])
    summary = dense.run_job(ROWS, path, **OPTIONS)
    assert 0 < summary.resumed < summary.rows == 60 and path.read_bytes() == undisturbed.read_bytes()
    again = dense.run_job(ROWS, path, **OPTIONS)
    assert (again.resumed, again.new_tokens) == (60, 0) and path.read_bytes() == undisturbed.read_bytes()


def test_a_bucket_resumes_on_any_number_of_hosts(dense, bucket, undisturbed, monkeypatch):
    store, folder = fsspec.url_to_fs(bucket)
    for index in range(3):
        interrupt(dense, bucket, 4, host_index=index, host_count=3, save_every=0)
    earlier = store.cat(store.ls(folder, detail=False))
    summaries = [dense.run_job(ROWS, bucket, **OPTIONS, host_index=0, host_count=2)]
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    summaries.append(dense.run_job(ROWS, bucket, **OPTIONS))
    assert all(0 < summary.resumed < summary.rows for summary in summaries) and sum(s.rows for s in summaries) == 60
    assert store.cat(list(earlier)) == earlier and len(earlier) > 4
    lines = b"".join(store.cat(f"{folder}/part-*.jsonl").values()).splitlines()
    assert sorted(lines) == sorted(undisturbed.read_bytes().splitlines())
    assert by_id(zoo.read_results(bucket)) == by_id(zoo.read_results(undisturbed))
    with pytest.raises(zoo.JobError, match="seed was 0 and is now 1"):
        dense.run_job(ROWS, bucket, **OPTIONS, seed=1)
    store.pipe_file(f"{folder}/part-1-other-1.jsonl", b"")
    with pytest.raises(zoo.JobError, match=r"part-1-other-1\.jsonl"):
        dense.run_job(ROWS, bucket, **OPTIONS)


def test_a_failed_upload_is_repeated_without_doubling(dense, monkeypatch):
    bucket, store = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    upload, paths = type(store).pipe_file, []

    def flaky(self, path, content):
        upload(self, path, content[:5] if len(paths) == 2 else content)
        paths.append(path)
        if len(paths) == 3:
            raise ConnectionError("the link is down")

    monkeypatch.setattr(type(store), "pipe_file", flaky)
    with pytest.raises(zoo.JobError, match="the link is down"):
        dense.run_job(ROWS, bucket, **OPTIONS, save_every=0)
    assert paths[2] == paths[3]
    dense.run_job(ROWS, bucket, **OPTIONS)
    assert len(by_id(map(json.loads, b"".join(store.cat(f"{bucket}/part-*").values()).splitlines()))) == 60


def test_another_jobs_output_is_refused(dense, undisturbed, tmp_path):
    before = undisturbed.read_bytes()
    for options, message in [
        ({"temperature": 0.5}, "temperature was 1.0 and is now 0.5"),
        ({"system": "Be brief."}, "system"),
        ({"json_schema": {"type": "null"}}, "json_schema"),
        ({"logits_processor": lambda logits, _: -logits}, "logits_processor"),
    ]:
        with pytest.raises(zoo.JobError, match=f"other settings: {message}"):
            dense.run_job(ROWS, undisturbed, **OPTIONS | options)
    decoder = dense.params["decoder"]
    tuned = {"decoder": decoder | {"head": {"weight": decoder["head"]["weight"].at[5, 7].add(1e-3)}}}
    with pytest.raises(zoo.JobError, match="another model: weights"):
        dataclasses.replace(dense, params=tuned).run_job(ROWS, undisturbed, **OPTIONS)
    with pytest.raises(zoo.JobError, match=r'row 1 \(id "q1"\) is not the row'):
        dense.run_job([ROWS[0], ROWS[1] | {"prompt": "Other"}], undisturbed, **OPTIONS)
    assert dense.run_job(ROWS, undisturbed, **OPTIONS | {"slots": 2, "temperature": 1}).resumed == 60
    assert undisturbed.read_bytes() == before

    (tmp_path / "mine.jsonl").write_text("precious")
    with pytest.raises(zoo.JobError, match="exists, but no"):
        dense.run_job(ROWS, tmp_path / "mine.jsonl", **OPTIONS)
    (tmp_path / "mine.jsonl.job.json").write_text(json.dumps({"zoo_job_format": 3}))
    with pytest.raises(zoo.JobError, match="format version 3"):
        dense.run_job(ROWS, tmp_path / "mine.jsonl", **OPTIONS)
    assert (tmp_path / "mine.jsonl").read_text() == "precious"


def test_two_jobs_cannot_write_one_file(dense, tmp_path):
    def rows():
        dense.run_job(ROWS, tmp_path / "out.jsonl", **OPTIONS)
        yield ROWS[0]

    with pytest.raises(zoo.JobError, match="another job is writing"):
        dense.run_job(rows(), tmp_path / "out.jsonl", **OPTIONS)


def test_a_duplicate_id_stops_the_job_after_the_rows_before_it(dense, tmp_path, undisturbed):
    path = tmp_path / "out.jsonl"
    with pytest.raises(zoo.InputError, match='row 3 and row 50 both have the id "q3"'):
        dense.run_job([*ROWS[:50], ROWS[3], *ROWS[50:]], path, **OPTIONS)
    assert dense.run_job(ROWS, path, **OPTIONS).resumed == 50 and path.read_bytes() == undisturbed.read_bytes()


def test_a_full_disk_loses_nothing(dense, tmp_path, undisturbed, monkeypatch):
    resource, path = pytest.importorskip("resource"), tmp_path / "out.jsonl"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def rows():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        yield from ROWS

    try:
        with pytest.raises(zoo.JobError, match=r"cannot write .*out\.jsonl: File too large"):
            dense.run_job(rows(), path, **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 10 < len(read_rows(path)) < 60

    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(zoo.JobError, match=r"cannot sort .*No space left"):
        patch.setattr("os.replace", no_room)
        dense.run_job(ROWS, path, **OPTIONS)
    assert dense.run_job(ROWS, path, **OPTIONS).resumed == 60 and path.read_bytes() == undisturbed.read_bytes()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.jsonl", "out.jsonl.job.json"]


def test_mended_rows_are_done_again_and_no_answer_is_dropped(dense, tmp_path, undisturbed):
    path = tmp_path / "out.jsonl"
    assert dense.run_job([ROWS[0] | {"prompt": 5}, None, *ROWS[2:10]], path, **OPTIONS).failed == 2
    summary = dense.run_job(ROWS[:6], path, **OPTIONS)
    assert (summary.answered, summary.resumed) == (6, 4)
    assert by_id(read_rows(path)) == by_id(read_rows(undisturbed)[:10])


def test_errors_that_the_request_is_not_to_blame_for_are_retried(dense, tmp_path, monkeypatch):
    def run(note):
        rows = [{"prompt": "One", "note": note, "gap": float("nan")}, {"prompt": "Two " * 70}]
        dense.run_job(rows, tmp_path / "out.jsonl", max_new_tokens=2)
        return list(zoo.read_results(tmp_path / "out.jsonl"))

    small = dense.plan(context=256, pixels=1)
    with monkeypatch.context() as patch:
        patch.setattr("zoo.memory.plan.free_device_bytes", lambda: 0)
        with pytest.raises(zoo.MemoryPlanError, match="not even one short row fits"):
            run(object())
        patch.setattr("zoo.memory.plan.free_device_bytes", lambda: small.total - small.weights + 2 * small.cache)
        unwritable, large = run(object())
    assert "cannot be stored" in unwritable["error"] and "do not fit" in large["error"]
    dated, answered = run(datetime.date(2001, 2, 3))
    assert (dated["note"], dated["gap"]) == ("2001-02-03", None) and "text" in dated and "text" in answered
