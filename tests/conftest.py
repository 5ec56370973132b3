import functools
import gc
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

import pytest

import zoo

# Nearly all the time goes to compiling tiny programs that run once, and these settings cut it to a third.
# They are in the environment so that subprocesses get them too. ZOO_TEST_OPTIMIZED=1 compiles as users do.
QUICK = os.environ.get("ZOO_TEST_OPTIMIZED") != "1"
if QUICK:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    # An XLA that does not know a flag aborts.
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}".strip()
# Programs from an earlier run would hide a fault in compiling, and would fill the developer's own cache.
os.environ["ZOO_COMPILATION_CACHE"] = "0"
# Tracing makes many small objects. At Python's own thresholds, a tenth of the time goes to walking them.
gc.set_threshold(50_000, 20)


# The tests that import each of these packages at their top. Everything else runs, or skips itself, without them.
_NEEDED_BY = {
    "torch": [
        "vae",
        *(f"inputs/test_{name}.py" for name in ("chat", "images", "media_settings", "tokenizer", "video")),
    ],
    "pyarrow": ["data/test_reader.py", "jobs/test_export.py", "jobs/test_tables.py", "parity/test_retrieval.py"],
    "pandas": ["data/test_reader.py", "jobs/test_tables.py"],
    "gguf": ["checkpoint/test_llama_cpp.py"],
    "openai": ["serving/test_server.py"],
}
collect_ignore = [path for name, paths in _NEEDED_BY.items() if not importlib.util.find_spec(name) for path in paths]


@pytest.fixture(autouse=True)
def optimized_where_it_matters(request):
    """Trained weights and GPUs get the compiler's optimisations."""
    import jax

    real = any(request.node.get_closest_marker(name) for name in ("hub", "large", "gpu", "optimized"))
    jax.config.update("jax_disable_most_optimizations", QUICK and not real)


@pytest.fixture
def quick_collections():
    """For a test that collects garbage often. Each time would walk all that earlier tests have left, for a second."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each compiled kernel takes memory mappings. Linux allows a process 65,530, and past them XLA crashes."""
    import jax

    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Name in `tests.support.reference.MODELS` -> (transformers' model, the folder it saved, our model from it)."""
    reference = pytest.importorskip("tests.support.reference")

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        peer = reference.save_model(name, folder)
        return reference.Saved(peer, folder, zoo.load(folder, dtype="float32"))

    return build


@pytest.fixture(scope="session")
def hybrid_folder(tmp_path_factory):
    """A tiny Qwen3.5-MoE with a tower and a tokenizer, made without torch."""
    from tests.support.tiny import HYBRID, write_checkpoint

    return write_checkpoint(HYBRID, tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="session")
def hybrid(hybrid_folder):
    return zoo.load(hybrid_folder, dtype="float32")


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """A tiny Qwen3 with one windowed layer and a tokenizer, made without torch."""
    from tests.support.tiny import DENSE, write_checkpoint

    return zoo.load(write_checkpoint(DENSE, tmp_path_factory.mktemp("dense")), dtype="float32")


@pytest.fixture
def bursts(monkeypatch):
    """(slots, capacity, active rows) of each burst of the decode loop."""
    from zoo.engine.runner import Runner

    seen, burst = [], Runner.burst

    def watched(self, variant, cache, controls, history, active, *rest):
        seen.append((cache.batch, cache.capacity, int(active.sum())))
        return burst(self, variant, cache, controls, history, active, *rest)

    monkeypatch.setattr(Runner, "burst", watched)
    return seen


@pytest.fixture
def passes(monkeypatch):
    """(rows, columns, real tokens) of each chunk of prefill."""
    from zoo.inputs.batch import Inputs

    seen, columns = [], Inputs.columns

    def watched(self, start, size):
        token_ids, valid, positions = columns(self, start, size)
        seen.append((*valid.shape, int(valid.sum())))
        return token_ids, valid, positions

    monkeypatch.setattr(Inputs, "columns", watched)
    return seen
