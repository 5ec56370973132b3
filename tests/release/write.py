"""Wrote `files/`, `results.json` and `interface.json`. They are the release's, so only its code may write them:

git worktree add ../release 5896f11 && PYTHONPATH=../release python tests/release/write.py
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import interface
import jax
import numpy as np
import programs
from PIL import Image

import zoo
import zoo.training
from tests.support import tiny, tokenizer, training
from zoo.configs import decoder
from zoo.configs.model import ModelConfig
from zoo.configs.presets import PRESETS
from zoo.configs.rope import Llama3Scaling, RopeConfig
from zoo.configs.vae import VAE_PRESETS, VaeConfig
from zoo.configs.vision import VisionConfig
from zoo.jobs.outputs import GrowingFile, Parts
from zoo.training.run_folder import RunFolder

HERE, RELEASE = Path(__file__).resolve().parent, Path(zoo.__file__).resolve().parents[1]
MODELS = "model", "llama", "pruned", "hybrid", "int8", "int4"
ERRORS = [name for name in zoo.__all__ if name.endswith("Error")]
# The manual names these in its sentences, and imports them in no example.
IN_PROSE = [
    "zoo.configs.decoder:DecoderConfig",
    "zoo.configs.decoder:LatentAttentionConfig",
    "zoo.configs.presets:PRESETS",
    "zoo.demo.train:train_model",
    "zoo.layers.quantized:Quantized",
    "zoo.layers.quantized:dense",
    "zoo.training.checkpoints:restore_state",
    "zoo.training.checkpoints:save_state",
]
BUILT_BY_USERS = "Config", ":Edit", ":Family", ":MixtureOfExperts", ":Record", ":Video"
# Their members are pinned on the objects that programs get.
BY_INSTANCE = [f"zoo:{name}" for name in ["Model", "Vae", "Cache", "Conversation", "DecodeSession", "Reply", "Stream"]]
TEMPLATE = """\
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- else %}
        {%- for part in message.content %}
            {{- part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"""
ROWS = [
    {"id": "a", "prompt": "What is it?", "images": ["pictures/a.png"], "site": "north", "max_new_tokens": 3},
    {"id": "lost", "prompt": "And this?", "images": ["pictures/lost.png"], "site": "west"},
    {"prompt": "Qué hay?", "text": "a name that records use", "tags": [1, None], "max_new_tokens": 2},
    {"id": 7, "messages": [{"role": "user", "content": "Go on."}], "max_new_tokens": 4},
    {"id": "b", "prompt": "What is it?", "images": ["pictures/b.png"], "site": "south"},
    {"id": "c", "prompt": "What is it?", "images": ["pictures/more/c.png"], "site": "east"},
    {"prompt": "The last one."},
]


def write_models():
    routed = decoder.MoeConfig(5, 2, 8, shared=decoder.MlpConfig(8))
    linear, full = decoder.DeltaNetConfig(1, 2, 6, 8), decoder.AttentionConfig(2, 1, 12, qk_norm=True, gated=True)
    blocks = decoder.BlockConfig(linear, routed), decoder.BlockConfig(full, routed)
    rope, norm = RopeConfig(6, 1e3, sections=(1, 1, 1)), decoder.NormConfig(1e-6, zero_centered=True)
    tower = VisionConfig(1, 8, 1, 12, 20, patch_size=4, position_table=3)
    text = decoder.DecoderConfig(tokenizer.VOCAB_SIZE, 20, blocks, rope, 512, norm)
    _save(ModelConfig("qwen3_5_moe", text, tower, tiny.MEDIA_TOKENS), "model")
    tiny.edit_json(Path("model/preprocessor_config.json"), size={"shortest_edge": 8**2, "longest_edge": 32**2})
    tokenizer.write_tokenizer("model", template=TEMPLATE)
    model = programs.load("model")
    model.prune_experts({0: [4, 0, 2], 1: [1, 2, 3, 4]}).save("pruned")
    for bits in ("int8", "int4"):
        zoo.load("model", dtype="float32", quantize=bits).save(bits)
    lora = model.with_lora(2, alpha=3, targets=["all-linear", "experts", "visual"])
    training.stirred(lora).save_adapter("adapter", base_model="model")

    block = decoder.BlockConfig(decoder.AttentionConfig(2, 1, 8), decoder.MlpConfig(12))
    rope = RopeConfig(8, 100.0, Llama3Scaling(4.0, 64, 4.0, 1.0))
    text = decoder.DecoderConfig(tokenizer.VOCAB_SIZE, 12, (block,), rope, 512)
    _save(ModelConfig("llama", text), "llama", "bfloat16")
    tokenizer.write_tokenizer("llama", template=TEMPLATE)

    grouped = decoder.MoeConfig(4, 2, 6, shared=decoder.MlpConfig(6), grouped=decoder.GroupedRouting(2, 1, 2.5))
    mixers = [
        decoder.DeltaNetConfig(1, 2, 4, 6),
        decoder.AttentionConfig(2, 1, 6, qkv_bias=True, window=4),
        decoder.KdaConfig(2, 4),
        decoder.LatentAttentionConfig(2, 6, 4, 4, 6, query_rank=5),
    ]
    feeds = [decoder.MlpConfig(8, bias=True, limit=1.0), decoder.MoeConfig(3, 2, 6), grouped, decoder.MlpConfig(8)]
    _save(zoo.hybrid(vocab_size=32, width=12, mixers=mixers, feed_forwards=feeds, tied_head=True), "hybrid")
    _save(VaeConfig((4, 4), blocks_per_level=1, norm_groups=2, scaling_factor=0.7, shift_factor=0.1), "vae")


def _save(config, folder, dtype="float32"):
    model = zoo.random(config, dtype=dtype, seed=int(folder == "hybrid"))  # Its seed 0 magnifies rounding.
    dataclasses.replace(model, params=tiny.shaken(model.params)).save(folder)


def write_inputs():
    Path("pictures/more").mkdir(parents=True)
    for seed, name in enumerate(("a", "b", "more/c")):
        Image.fromarray(tiny.picture(17, 14, seed)).save(f"pictures/{name}.png")
    talking = [{"prompt": f"{n} and {n}?", "completion": f"It is {2 * n}."} for n in range(4)]
    talking.append({"messages": training.chat("Hi.", "Yes?")})
    seeing = [row | {"images": [programs.PICTURES[n % 2]]} for n, row in enumerate(talking)]
    for name, rows in (("rows", ROWS), ("talking", talking), ("seeing", seeing)):
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        Path(f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


def write_half_done_work():
    with _stopped(RunFolder, "append_log", after=5):
        programs.lora_run()
    with _stopped(RunFolder, "append_log", after=4):
        programs.full_run()
    # Orbax writes the folder's path into these, and only ever asks whether they exist.
    for note in Path("runs").rglob("commit_success.txt"):
        note.write_text("")
    with _stopped(Parts, "add", after=4):
        programs.job_in_parts()
    with _stopped(GrowingFile, "add", after=5):
        programs.job_in_a_file()
    # A kill can leave a part of a line.
    results = Path("jobs/results.jsonl")
    results.write_bytes(results.read_bytes()[:-40])

    for folder in programs.ENCODINGS:
        programs.encoded(folder)
    programs.decoded("latents/moments", "decoded")
    for pattern in ("latents/*/b.*", "decoded/more/c.png"):
        for file in list(Path().glob(pattern)):
            file.unlink()
    Path("decoded/more").rmdir()


@contextlib.contextmanager
def _stopped(owner, name, *, after):
    """Ends the block once the method has been called this many times."""

    class Stop(BaseException):
        pass

    method, calls = getattr(owner, name), itertools.count(1)

    def counted(*arguments):
        result = method(*arguments)
        if next(calls) == after:
            raise Stop
        return result

    with mock.patch.object(owner, name, counted), contextlib.suppress(Stop):
        yield
        raise AssertionError("the work ended before it was stopped")


def undisturbed_results():
    """Each from a copy of the current folder."""
    simple = "adapted of_a_new_family replies batch_replies chat_replies job_in_a_file job_in_parts lora_run full_run"
    runs = {name: getattr(programs, name) for name in simple.split()}
    for folder in MODELS:
        runs[folder] = functools.partial(programs.opened, folder)
    runs |= {folder: functools.partial(programs.encoded, folder) for folder in programs.ENCODINGS}

    def pictures(folder):
        programs.encoded(folder)
        return programs.decoded(folder, "decoded")

    runs |= {f"pictures of {folder}": functools.partial(pictures, folder) for folder in programs.ENCODINGS}
    results = {}
    for name, run in runs.items():
        with tempfile.TemporaryDirectory() as copy, contextlib.chdir(shutil.copytree(".", f"{copy}/files")):
            results[name] = programs.plain(run())
    return results


def check_no_near_ties(results):
    """Another CPU rounds otherwise. Weights that are off by many roundings must pass the tests' comparison."""
    load, rng = zoo.load, np.random.default_rng(0)

    def nudge(weight):
        return weight * rng.normal(1, 5e-6, weight.shape).astype("float32") if weight.dtype == "float32" else weight

    def nudged(*arguments, **options):
        model = load(*arguments, **options)
        return dataclasses.replace(model, params=jax.tree.map(nudge, model.params))

    with mock.patch.object(zoo, "load", nudged):
        # Pictures are compared to one level, since some pixel always lies near the edge of one.
        programs.assert_same(undisturbed_results(), {k: v for k, v in results.items() if "pictures" not in k})


def offered_names(objects):
    """The exports, the module paths in the manual and notebooks, and each of their members that is named there."""
    pages = "\n".join(page.read_text() for page in (RELEASE / "README.md", *RELEASE.glob("docs/*.md")))
    code = re.findall(r"```.*?```|`[^`\n]+`", pages, re.DOTALL)
    for notebook in RELEASE.glob("colab/*.ipynb"):
        code += ["".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"]]
    code = "\n".join(code)
    names = {f"{module.__name__}:{name}" for module in (zoo, zoo.training) for name in module.__all__} | set(IN_PROSE)
    for module, imported in re.findall(r"^from (zoo\S*) import (.+)", code, re.MULTILINE):
        names |= {f"{module}:{name}" for name in imported.split(", ")}
    words = set(re.findall(r"\b[a-z]\w*", code))

    def members(owner):
        return words & {*dir(owner), *getattr(owner, "__dataclass_fields__", ())} - {*dir(tuple), *dir(Exception)}

    for name in list(names):
        if inspect.isclass(found := interface.find(name, objects)) and name not in BY_INSTANCE:
            names |= {f"{name}.{member}" for member in members(found)}
        elif inspect.ismodule(found):
            calls = re.findall(rf"\b{name.partition(':')[2]}\.(\w+)\(", code)
            names |= {f"{found.__name__}:{function}" for function in calls}
    return sorted(names | {f"{name}.{member}" for name, owner in objects.items() for member in members(owner)})


def offered_interface():
    objects, entries = interface.objects(), {}
    for name in offered_names(objects):
        found = interface.find(name, objects)
        is_called = inspect.isroutine(found) or isinstance(found, jax.stages.Wrapped) or name.endswith(BUILT_BY_USERS)
        entries[f"name {name}"] = interface.arguments(found) if is_called else None
    entries |= {f"bases {name}": [base.__name__ for base in getattr(zoo, name).__mro__] for name in ERRORS}
    entries |= {f"command {name}": facts for name, facts in interface.commands().items()}
    entries |= {f"params {name}": interface.params_paths(programs.load(name).params) for name in (*MODELS, "vae")}
    entries |= {f"preset {name}": interface.preset_paths(name) for name in (*PRESETS, *VAE_PRESETS)}
    return entries


def _write_json(name, values):
    """One entry on each line."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    (HERE / name).write_text(f"{{\n{lines}\n}}\n")


def main():
    assert subprocess.check_output(["git", "-C", RELEASE, "rev-parse", "HEAD"]).startswith(b"5896f11")
    shutil.rmtree(HERE / "files", ignore_errors=True)
    (HERE / "files").mkdir()
    with contextlib.chdir(HERE / "files"):
        write_models()
        write_inputs()
        _write_json("results.json", results := undisturbed_results())
        check_no_near_ties(results)
        write_half_done_work()
        _write_json("interface.json", offered_interface())


if __name__ == "__main__":
    main()
