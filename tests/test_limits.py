"""Input past a limit of docs/limits.md is refused by name, before it takes the memory that it asks for."""

import contextlib
import copy
import gzip
import io
import json
import shutil
import struct
import sys
import zlib

import numpy as np
import psutil
import pytest
from PIL import Image

import zoo
from tests.support.jobs import OPTIONS, folder_of, questions
from tests.support.tiny import edit_json
from zoo.checkpoint.source import open_source
from zoo.cli import main
from zoo.configs.fields import MAX_NESTING, load_json
from zoo.configs.media import QWEN2_5_VL_VIDEOS
from zoo.data.jsonl import read_lines
from zoo.inputs.sampling import Timeline, sample_frames

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")


@contextlib.contextmanager
def memory_cap(megabytes=400):
    """Beyond what the process has now, an allocation fails."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + megabytes * 2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def nested(levels):
    return "[" * levels + "]" * levels


def copy_of(name, tmp_path):
    return shutil.copytree(open_source(name).folder, tmp_path / name)


def test_the_cap_holds():
    with memory_cap(), pytest.raises(MemoryError):
        bytearray(2**29)


def png_that_claims(width, height):
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "PNG")
    content = file.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


SMALL = np.zeros((32, 32, 3), np.uint8)
MEDIA = {
    "a header": ({"images": png_that_claims(60_000, 60_000)}, "150,000,000 pixels"),
    "a budget": ({"images": SMALL, "image_options": {"min_pixels": 10**12}}, "150,000,000 pixels"),
    "a strip": ({"images": np.zeros((1, 201, 3), np.uint8)}, "200 times"),
    "many images": ({"images": [SMALL] * 1000, "image_options": {"min_pixels": 2**20}}, "context of 8192"),
    "loose frames": ({"videos": [[SMALL] * 10**5]}, "max_frames"),
    "kept frames": ({"videos": [[SMALL] * 700], "video_options": {"min_pixels": 10**7}}, "2,147,483,648 pixels"),
}


@pytest.mark.parametrize(("arguments", "message"), MEDIA.values(), ids=MEDIA)
def test_media(hybrid, arguments, message):
    for call in (hybrid.generate, hybrid.chat().send):
        with memory_cap(), pytest.raises(zoo.InputError, match=message):
            call("What is it?", **arguments)


def test_frames_repeated_from_a_short_file():
    settings = QWEN2_5_VL_VIDEOS.with_options(min_frames=10**10)
    with memory_cap(), pytest.raises(zoo.InputError, match=r"of clip\.gif are more than the limit of 100,000"):
        sample_frames(Timeline(np.array([0, 0.1, 1]), 2, None), settings, "clip.gif")


@pytest.mark.parametrize("raw", [False, True])
def test_a_prompt_far_beyond_the_context(dense, raw):
    with memory_cap(), pytest.raises(zoo.CapacityError, match="context of 8192"):
        dense.generate("All work and no play. " * 10**6, raw=raw)


def test_a_long_text_that_just_fits_is_not_refused(dense):
    # Pieces end inside the control tokens, which then count as many.
    text = "ab<|im_end|>" * 20_000
    assert len(dense.tokenizer.encode(text, control_tokens=True, context=60_000)) == 60_000


def test_endless_standard_input(monkeypatch, capsys):
    with open("/dev/zero") as zeros, memory_cap():
        monkeypatch.setattr(sys, "stdin", zeros)
        assert main(["generate", "demo", "-"]) == 1
    assert "standard input has more than the limit" in capsys.readouterr().err


def test_a_line_too_long_fails_alone(tmp_path):
    # Members of a gzip file are read as one stream: half a gigabyte here.
    members = b'{"a": 1}\n{"a": "', *[b"x" * 2**24] * 32, b'"}\n{"a": 3}\n'
    packed = {member: gzip.compress(member, 1) for member in set(members)}
    (tmp_path / "rows.gz").write_bytes(b"".join(map(packed.get, members)))
    with memory_cap():
        first, second, third = read_lines(str(tmp_path / "rows.gz"))
    assert (first, third) == (("line 1", {"a": 1}, None), ("line 3", {"a": 3}, None))
    assert second.error.startswith("line 2 of") and "longer than the limit of 67,108,864" in second.error


@pytest.mark.parametrize("levels", [MAX_NESTING + 1, 900, 10**6])
def test_nesting_in_files(dense, tmp_path, levels, capsys):
    row = json.dumps(questions(1)[0])
    (tmp_path / "rows.jsonl").write_text(f'{{"prompt": "a", "note": {nested(levels)}}}\n{row}')
    plain, deep = sorted(dense.generate_rows(tmp_path / "rows.jsonl", **OPTIONS), key=lambda record: record["id"])
    assert "limit of 100 levels" in deep["error"] and "text" in plain

    folder, text = shutil.copytree(folder_of(dense), tmp_path / "model"), f'{{"a": {nested(levels)}}}'
    (folder / "generation_config.json").write_text(text)
    with pytest.raises(zoo.ConfigError, match=r"generation_config\.json .* limit of 100 levels"):
        zoo.load(folder)
    with pytest.raises(zoo.InputError, match="limit of 100 levels"):
        dense.generate("Hi", json_schema=text)
    with pytest.raises(SystemExit):
        main(["inspect", "demo", "--overrides", text])
    assert "limit of 100 levels" in capsys.readouterr().err


def test_nesting_in_python_objects(dense):
    assert json.dumps(load_json(nested(MAX_NESTING))) == nested(MAX_NESTING)
    endless = {"role": "user", "content": "Hi"}
    endless |= {"left": endless, "right": endless}
    for prompt, options in (([endless], {}), ("Hi", {"tools": [endless]}), ("Hi", {"json_schema": endless})):
        with pytest.raises(zoo.InputError, match="limit of 100 levels"):
            dense.generate(prompt, **options)


def test_nesting_in_a_template(tmp_path):
    folder = copy_of("demo", tmp_path)
    for source in ("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "{% for a in b %}" * 30 + "{% endfor %}" * 30):
        (folder / "chat_template.jinja").write_text(source)
        with pytest.raises(zoo.CheckpointError, match=r"chat_template\.jinja is nested too deeply"):
            zoo.load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors.index.json"])
def test_a_huge_small_file(tmp_path, name):
    with open(copy_of("demo", tmp_path) / name, "ab") as file:
        file.truncate(2**30)
    with memory_cap(), pytest.raises(zoo.CheckpointError, match=f"{name} has 1,073,741,824 bytes"):
        zoo.load(tmp_path / "demo")


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("demo", {"num_hidden_layers": 10**7}, "num_hidden_layers is 10000000, above the limit of 1,024"),
        ("demo", {"num_experts": 10**7}, "20,000,000 experts .* above the limit of 65,536"),
        ("demo", {"vision_config": {"depth": 10**7}}, "above the limit of 1,024"),
        ("demo", {"vocab_size": 10**12}, "vocab_size is 1000000000000, above the limit of 16,777,216"),
        ("demo", {"rope_scaling": {"rope_type": "yarn", "factor": 1e20}}, "tokens of context, above the limit"),
        ("demo-vae", {"layers_per_block": 10**7}, "above the limit of 12 levels of 32"),
    ],
)
def test_config_sizes(model, overrides, message):
    with memory_cap(), pytest.raises(zoo.ConfigError, match=message):
        zoo.load(model, overrides=overrides)


def numbers_in(values, path=()):
    for key, value in values.items():
        if isinstance(value, dict):
            yield from numbers_in(value, (*path, key))
        elif type(value) in (int, float):
            yield (*path, key)


@pytest.mark.filterwarnings("ignore:config.json has keys")
@pytest.mark.parametrize("name", ["demo", "demo-vae"])
def test_no_number_in_a_config_can_overflow_or_exhaust(tmp_path, name):
    folder = copy_of(name, tmp_path)
    values, refused = json.loads((folder / "config.json").read_text()), []
    for (*sections, key), number in ((path, number) for path in numbers_in(values) for number in (2**24, 10**400)):
        changed = section = copy.deepcopy(values)
        for step in sections:
            section = section[step]
        section[key] = number
        edit_json(folder / "config.json", **changed)
        try:
            with memory_cap():
                str(zoo.inspect(folder))
        except zoo.ConfigError as error:
            refused += [(key, str(error))] if number > 2**24 else []
    assert len(refused) >= 6 and all(key in message and "limit" in message for key, message in refused)
