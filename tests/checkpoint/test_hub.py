"""The hub client against a stand-in on loopback. It reads its address at import, so each case is a new process."""

import contextlib
import hashlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import zoo
from zoo.checkpoint.write import write_checkpoint

COMMIT = "c0ffee" + "0" * 34
UNLISTED = "decaf" + "0" * 35
REFUSALS = {"gated": (401, "GatedRepo"), "absent": (404, "RepoNotFound"), "v9": (404, "RevisionNotFound")}
EVALUATE = """
import sys, time, zoo
# The client waits 23 s in all between its tries of a hub that is down.
time.sleep = lambda _: None
for call in sys.argv[1:]:
    try:
        print(repr(eval(call)))
    except zoo.ZooError as error:
        print(repr(error))
"""


@contextlib.contextmanager
def hub(folder, send=lambda stream, content: stream.write(content)):
    """Serves `folder` as every repository but those in REFUSALS. Yields its address and the files downloaded whole."""
    files, downloaded = {path.name: path.read_bytes() for path in folder.iterdir()}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            steps = self.path.partition("?")[0].split("/")
            if refusal := next((REFUSALS[step] for step in steps if step in REFUSALS), None):
                return self.reply(refusal[0], b"{}", {"X-Error-Code": refusal[1]})
            if "tree" in steps and UNLISTED in steps:
                return self.reply(404, b"{}")
            if "tree" in steps:
                entries = [{"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in files.items()]
                return self.reply(200, json.dumps(entries).encode())
            if steps[1] == "api":
                commit = UNLISTED if "mirrored" in steps and COMMIT not in steps else COMMIT
                model = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                return self.reply(200, json.dumps(model).encode())
            if (content := files.get(steps[-1])) is None:
                return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            if wanted := self.headers.get("Range"):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                return self.reply(206, content[first : last + 1])
            if self.command == "GET":
                downloaded.append(steps[-1])
            return self.reply(200, content, {"ETag": f'"{digest(content)}"', "X-Repo-Commit": COMMIT})

        do_HEAD = do_GET

        def reply(self, status, content, headers=None):
            self.send_response(status)
            for key, value in {"Content-Length": len(content), **(headers or {})}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                send(self.wfile, content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloaded
        server.shutdown()


def digest(content):
    return hashlib.sha1(content).hexdigest()


def outcomes(address, cache, *calls, script=EVALUATE):
    """What each expression gives, or the ZooError that it raises."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": address, "HF_HOME": str(cache), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", script, *calls]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def closed_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


INTERRUPTED_DOWNLOAD = """
import pathlib, signal, sys, threading, time
from zoo.checkpoint.hub import download

def press():
    while not any(pathlib.Path(sys.argv[1]).rglob("*.incomplete")):
        time.sleep(0.01)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=press, daemon=True).start()
try:
    download("a/b", None, "", ["large"])
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_an_interrupted_download_is_given_up(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/large").write_bytes(bytes(2**26))

    def slowly(stream, content):
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(content), 2**20):
                stream.write(content[start : start + 2**20])
                time.sleep(0.03)

    with hub(tmp_path / "repo", slowly) as (address, downloaded):
        assert outcomes(address, tmp_path, str(tmp_path), script=INTERRUPTED_DOWNLOAD) == ["interrupted"]
    assert downloaded == ["large"] and not list(tmp_path.glob("hub/*/snapshots/*/large"))


@pytest.mark.parametrize("shard_bytes", [100_000, 10**9], ids=["sharded", "one file"])
def test_inspect_fetches_no_weights(hybrid_folder, tmp_path, shard_bytes):
    model = zoo.load(hybrid_folder)
    write_checkpoint(tmp_path / "repo", model.origin, model.params, shard_bytes=shard_bytes)
    with hub(tmp_path / "repo") as (address, downloaded):
        assert outcomes(address, tmp_path / "cache", "zoo.inspect('a/b').problems") == ["()"]
    assert set(downloaded) - {"model.safetensors.index.json"} == {"config.json"}


def test_loading_refusals_and_the_cache_when_the_hub_is_down(hybrid_folder, tmp_path):
    calls = ["zoo.load('a/b')", "zoo.load('a/gated')", "zoo.load('a/absent')", "zoo.load('a/b', revision='v9')"]
    with hub(hybrid_folder) as (address, _):
        loaded, gated, absent, revision = outcomes(address, tmp_path, *calls)
    assert loaded == repr(zoo.load(hybrid_folder))
    assert "a/gated is gated" in gated and "hf auth login" in gated
    assert "a/absent is neither a folder nor a hub repository" in absent
    assert "a/b has no revision 'v9'" in revision
    cached, unreachable = outcomes(closed_address(), tmp_path, calls[0], "zoo.load('a/other')")
    assert cached == loaded and "cannot fetch a/other from the hub" in unreachable


def test_a_mirror_whose_index_is_ahead_of_its_files(hybrid_folder, tmp_path):
    with hub(hybrid_folder) as (address, _):
        online = outcomes(address, tmp_path, "zoo.load('a/mirrored')")
    assert online == outcomes(closed_address(), tmp_path, "zoo.load('a/mirrored')") == [repr(zoo.load(hybrid_folder))]


def test_choose_passes_over_a_download_that_the_disk_cannot_hold(hybrid_folder, tmp_path):
    model = zoo.load(hybrid_folder)
    write_checkpoint(tmp_path / "repo", model.origin, model.params, shard_bytes=100_000)
    path = tmp_path / "repo/model.safetensors.index.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"metadata": {"total_size": 1e18}}))
    choice, size = "zoo.choose(['a/b', 'demo'])['model']", "zoo.inspect('a/b').download.size"
    with hub(tmp_path / "repo") as (address, _):
        results = outcomes(address, tmp_path / "cache", choice, size, "zoo.choose(['a/b'])", "zoo.load('a/b')", choice)
    before, size, refusal, _, after = results
    assert (before, size, after) == ("'demo'", str(10**18), "'a/b'")
    assert "a/b needs a download of" in refusal


def test_offline_only_the_files_that_are_read_need_to_be_in_the_cache(hybrid_folder, tmp_path):
    repository = shutil.copytree(hybrid_folder, tmp_path / "repo")
    for name in ("vocab.json", "merges.txt", "tokenizer.model"):
        (repository / name).write_text(name)
    calls = "zoo.load('a/b')", "zoo.load('a/b', only='text')"
    with hub(repository) as (address, _):
        expected = outcomes(address, tmp_path, *calls)

    def without(*names):
        for name in names:
            (file,) = tmp_path.glob(f"hub/*/snapshots/*/{name}")
            file.resolve().unlink()
            file.unlink()
        return outcomes(closed_address(), tmp_path, *calls)

    assert without("vocab.json", "merges.txt", "tokenizer.model") == expected
    whole, text = without("preprocessor_config.json")
    assert "cannot fetch a/b" in whole and text == expected[1]
