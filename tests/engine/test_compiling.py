import dataclasses
import io
import json
import os
import subprocess
import sys

import jax
import pytest

import zoo
from tests.support.compare import compilations
from tests.support.tiny import HYBRID, picture, replaced, token_ids
from tests.support.tokenizer import IMAGE_PAD
from zoo.engine import room

SCRIPT = """
import json, jax, zoo
from tests.support.tiny import DENSE
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
zoo.random(DENSE).generate([1, 2], max_new_tokens=2)
print(json.dumps([jax.config.jax_compilation_cache_dir, events.count("cache_hits"), events.count("cache_misses")]))
"""


def in_a_new_process(home):
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment |= {"XDG_CACHE_HOME": str(home), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_a_second_process_compiles_nothing(tmp_path):
    (folder, _, misses), second = (in_a_new_process(tmp_path) for _ in range(2))
    assert folder == str(tmp_path / "zoo/compiled") and misses > 5
    assert second[1] >= misses and second[2] == 0


def test_the_users_word_on_the_cache_wins_and_no_folder_is_no_error(tmp_path, monkeypatch):
    def folder_after_loading(**settings):
        changes = {}
        with monkeypatch.context() as patch:
            patch.setattr(type(jax.config), "values", jax.config.values | settings)
            patch.setattr(jax.config, "update", changes.__setitem__)
            zoo.random(HYBRID)
        return changes.get("jax_compilation_cache_dir", changes or None)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    on = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": None}
    assert os.environ["ZOO_COMPILATION_CACHE"] == "0" and folder_after_loading(**on) is None
    monkeypatch.delenv("ZOO_COMPILATION_CACHE")
    assert folder_after_loading(**on) == str(tmp_path / "zoo/compiled")
    assert folder_after_loading(**on | {"jax_compilation_cache_dir": "theirs"}) is None
    assert folder_after_loading(**on | {"jax_enable_compilation_cache": False}) is None
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert folder_after_loading(**on) is None


def fresh(hybrid, context):
    """With a config of its own, and so with no program yet but those of its layers."""
    return dataclasses.replace(hybrid, config=replaced(hybrid.config, "decoder.context_length", context))


def test_warm_up_leaves_nothing_to_compile(hybrid, monkeypatch):
    monkeypatch.setattr(room, "_LONE_CAPACITY", 1)
    monkeypatch.setattr("zoo.engine.request.RESERVED_TOKENS", 8)
    model = fresh(hybrid, 8001)
    with compilations() as warming:
        model.warm_up(512, images=[picture(64, 64)])
    assert warming.count("jit(burst)") == 2
    with compilations() as later:
        engine, chat = model.engine(), model.chat(max_new_tokens=5)
        for length, budget in [(1, 3), (33, 1), (100, 20), (240, 40), (390, 9), (500, 12)]:
            reply = model.generate(token_ids(length), max_new_tokens=budget, ignore_eos=True, temperature=length / 99)
            assert reply.new_tokens == budget and reply.compile_seconds < 0.05
            engine.generate(token_ids(500)[:length], max_new_tokens=budget, top_k=length)
        model.generate([*token_ids(200), IMAGE_PAD], images=[picture(96, 32)], max_new_tokens=2)
        list(model.stream("Hi", max_new_tokens=4, stop="x"))
        assert [chat.send("Go on. " * 12).cached_tokens > 0 for _ in range(3)] == [False, True, True]
    assert later == []


def test_prompts_and_budgets_of_many_sizes_share_a_few_programs_and_the_wait_is_shown(hybrid, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    model = fresh(hybrid, 8002)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with compilations() as names:
        sizes = [(5, 2), (20, 64), (50, 128), (120, 256), (300, 3), (700, 5)]
        replies = [model.generate(token_ids(length), max_new_tokens=budget) for length, budget in sizes]
    assert names.count("jit(burst)") == 1 and names.count("jit(_begin)") == 3
    first = replies[0]
    assert (
        "Compiling" in screen.getvalue() and 0 < first.compile_seconds <= first.prefill_seconds + first.decode_seconds
    )
    shown = screen.getvalue()
    assert model.generate(token_ids(9), max_new_tokens=9).compile_seconds == 0 and screen.getvalue() == shown


def test_warm_up_refuses_what_it_cannot_prepare(hybrid):
    with pytest.raises(zoo.InputError, match="record and edit"):
        hybrid.warm_up(record="hidden")
    with pytest.raises(zoo.InputError, match="max_tokens"):
        hybrid.warm_up(0)
