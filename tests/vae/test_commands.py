"""`zoo vae decode` and `zoo vae encode`."""

import dataclasses
import re

import jax
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import zoo
import zoo.cli
from tests.support.compare import relative_error as error
from tests.vae.support import LATENTS, PHOTO, PIXELS, SMALL, from_torch, to_torch, with_one
from zoo.vae.latent_files import read_record


def run_decode(folder, source, target, *options):
    return zoo.cli.main(["vae", "decode", str(folder), str(source), str(target), "--dtype", "float32", *options])


def assert_shows(file, reference, raw_latents):
    expected = (from_torch(reference.decode(to_torch(raw_latents)).sample)[0].clip(-1, 1) + 1) * 127.5
    with Image.open(file) as picture:
        np.testing.assert_allclose(np.asarray(picture), expected, atol=0.51, rtol=0)


def test_the_command_writes_a_png_and_overwrites_only_when_asked(folder, tmp_path, reference, capsys):
    source, target = tmp_path / "in.npy", tmp_path / "out.png"
    np.save(source, LATENTS[0])
    target.write_bytes(b"mine")
    assert run_decode(folder, source, target) != 0
    assert "--overwrite" in capsys.readouterr().err and target.read_bytes() == b"mine"
    assert run_decode(folder, source, target, "--overwrite") == 0
    assert_shows(target, reference, LATENTS / 0.18215)
    assert set(tmp_path.iterdir()) == {source, target}


def test_the_command_numbers_a_batch(folder, tmp_path, reference):
    batch = to_torch(np.concatenate([LATENTS, -LATENTS])).bfloat16().contiguous()
    save_file({"latents": batch, "seeds": torch.arange(2)}, tmp_path / "in.safetensors")
    assert run_decode(folder, tmp_path / "in.safetensors", tmp_path / "new" / "a.png", "--channels-first", "--raw") == 0
    for index in range(2):
        assert_shows(tmp_path / "new" / f"a-{index}.png", reference, from_torch(batch[index, None].float()))


@pytest.mark.parametrize(
    ("name", "content", "target", "message"),
    [
        ("in.npy", LATENTS.transpose(0, 3, 1, 2), "out.png", "add --channels-first"),
        ("in.npy", LATENTS[..., :3], "out.png", "width, 5]"),
        ("in.npy", LATENTS[0, 0], "out.png", "shape [9, 5]"),
        ("in.npy", np.concatenate([LATENTS, with_one(LATENTS, np.nan)]), "out.png", "in.npy contains NaN"),
        ("in.npy", LATENTS.astype(np.int32), "out.png", "int32"),
        ("in.npy", np.array([{}]), "out.png", "pickled"),
        ("in.npy", b"\x93NUMPY", "out.png", "damaged"),
        ("in.npy", None, "out.png", "cannot read"),
        ("in.pt", b"", "out.png", "neither .npy nor .safetensors"),
        ("in.safetensors", {"a": torch.zeros(1), "b": torch.zeros(1)}, "out.png", "one named 'latents'"),
        ("in.npy", LATENTS, "out.jpg", ".png"),
        ("in.npy", LATENTS, "in.npy/out.png", "cannot write"),
    ],
)
def test_the_command_names_bad_files_and_writes_nothing(folder, tmp_path, capsys, name, content, target, message):
    source = tmp_path / name
    if isinstance(content, bytes):
        source.write_bytes(content)
    elif isinstance(content, dict):
        save_file(content, source)
    elif content is not None:
        np.save(source, content)
    assert run_decode(folder, source, tmp_path / target) != 0
    assert message in capsys.readouterr().err
    assert set(tmp_path.iterdir()) <= {source}


def run_encode(folder, source, target, *options):
    return zoo.cli.main(["vae", "encode", str(folder), str(source), str(target), "--dtype", "float32", *options])


def save_picture(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(((pixels + 1) * 127.5).round().astype(np.uint8)).save(file)


def test_a_folder_is_cached_resumed_and_decoded(folder, tmp_path, reference, capsys):
    pictures, cache, shown = (tmp_path / name for name in ("pictures", "cache", "shown"))
    names = {"a.png": PIXELS[0], "deep/b.v2.PNG": PIXELS[1]}
    for name, pixels in names.items():
        save_picture(pictures / name, np.pad(pixels, ((3, 3), (1, 1), (0, 0))))
    (pictures / "cut.png").write_bytes((pictures / "a.png").read_bytes()[:200])
    (pictures / "._a.png").write_bytes(b"a resource fork")
    (pictures / "a.txt").write_text("a caption")
    (pictures / "deep" / "loop").symlink_to(pictures)
    options = ("--crop", "88x72", "--moments", "--batch-size", "2")

    assert run_encode(folder, pictures, cache, *options) == 1
    assert re.search(r"cut\.png is damaged(.|\n)*2 written, 0 already done, 1 failed", capsys.readouterr().err)
    files = [cache / "a.safetensors", cache / "deep" / "b.v2.safetensors"]
    assert sorted(file for file in cache.rglob("*") if file.is_file()) == files
    posterior = reference.encode(to_torch(PIXELS)).latent_dist
    stored = {key: np.stack([load_file(file)[key] for file in files]) for key in ("latents", "mean", "log_variance")}
    assert error(stored["latents"], from_torch(posterior.mean) * 0.18215) < 1e-4
    assert error(np.exp(stored["log_variance"] / 2), from_torch(posterior.std) * 0.18215) < 1e-4
    np.testing.assert_array_equal(stored["mean"], stored["latents"])
    assert read_record(files[0])["normalization"] == {"offset": 0, "scale": pytest.approx(0.18215), "patch": None}

    (pictures / "cut.png").unlink()
    before = [file.stat().st_ino for file in files]
    assert run_encode(folder, pictures, cache, *options) == 0
    assert "0 written, 2 already done" in capsys.readouterr().out
    assert run_encode(folder, pictures, cache, *options, "--raw", "--resize", "80") == 1
    assert "differs in its resize and normalization" in capsys.readouterr().err
    assert [file.stat().st_ino for file in files] == before

    assert run_decode(folder, cache, shown) == 0
    assert_shows(shown / "deep" / "b.v2.png", reference, from_torch(posterior.mean)[1:])
    (shown / "a.png").unlink()
    assert run_decode(folder, cache, shown) == 0
    assert "1 written, 1 already done" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", [".safetensors", ".npy"])
def test_a_file_is_decoded_as_its_record_says(folder, tmp_path, reference, capsys, suffix):
    picture, raw, scaled = (tmp_path / name for name in ("in.png", f"raw{suffix}", f"scaled{suffix}"))
    save_picture(picture, SMALL[0])
    expected = from_torch(reference.encode(to_torch(SMALL)).latent_dist.mean)
    assert run_encode(folder, picture, scaled) == 0
    stored = np.load(scaled) if suffix == ".npy" else load_file(scaled)["latents"]
    assert error(stored, expected[0] * 0.18215) < 1e-4
    assert run_encode(folder, picture, raw, "--raw") == run_decode(folder, raw, tmp_path / "raw.png") == 0
    assert_shows(tmp_path / "raw.png", reference, expected)

    later = tmp_path / f"later{suffix}"
    later.write_bytes(re.sub(rb'(version\\?": )2', rb"\g<1>3", scaled.read_bytes()))
    for source, options, message in [
        (scaled, ["--raw"], "drop --raw"),
        (scaled, ["--overrides", '{"scaling_factor": 0.13025}'], "normalised for another VAE"),
        (later, [], "later zoo"),
    ]:
        assert run_decode(folder, source, tmp_path / "out.png", *options) == 1
        assert message in capsys.readouterr().err and not (tmp_path / "out.png").exists()


def test_a_resumed_cache_notices_other_settings_and_edited_pictures(folder, tmp_path, capsys):
    for name in ("edited", "kept", "unrecorded"):
        save_picture(tmp_path / f"{name}.png", SMALL[0])
    (tmp_path / "phone.heic").touch()
    assert run_encode(folder, tmp_path, tmp_path, "--format", "npy") == 0
    np.save(tmp_path / "unrecorded.npy", np.load(tmp_path / "kept.npy"))
    assert run_encode(folder, tmp_path, tmp_path, "--format", "npy", "--raw") == 1
    assert capsys.readouterr().err.count("differs in its normalization") == 2
    save_picture(tmp_path / "edited.png", SMALL[0] * 0)
    assert run_encode(folder, tmp_path, tmp_path, "--format", "npy") == 1
    changed, foreign, summary = capsys.readouterr().err.splitlines()
    assert "edited.png has changed" in changed and "did not make it" in foreign
    assert summary == "zoo: 0 written, 1 already done, 2 failed; passed over 1 of other kinds (1 .heic)"


def test_trimming_as_an_error_advises_keeps_what_is_done(folder, tmp_path, capsys):
    save_picture(tmp_path / "even.png", SMALL[0])
    save_picture(tmp_path / "odd.png", np.pad(SMALL[0], ((0, 1), (0, 0), (0, 0))))
    assert run_encode(folder, tmp_path, tmp_path / "cache") == 1
    assert "--crop multiple" in capsys.readouterr().err
    assert run_encode(folder, tmp_path, tmp_path / "cache", "--crop", "multiple") == 0
    assert capsys.readouterr().out == "1 written, 1 already done, 0 failed\n"


def test_an_old_picture_never_passes_for_a_new_sample(folder, tmp_path, capsys):
    for name in ("kept", "redrawn", "taken"):
        np.save(tmp_path / f"{name}.npy", LATENTS)
    assert run_decode(folder, tmp_path, tmp_path) == 0
    np.save(tmp_path / "redrawn.npy", -LATENTS)
    save_picture(tmp_path / "taken.png", SMALL[0])
    assert run_decode(folder, tmp_path, tmp_path) == 1
    assert re.search(r"redrawn.png was not.*\n.*taken.png was not.*\n.*1 already done", capsys.readouterr().err)
    assert run_decode(folder, tmp_path, tmp_path, "--raw") == 1
    assert "3 failed" in capsys.readouterr().err


def test_a_picture_too_large_or_a_name_too_long_stops_no_other(folder, tmp_path, capsys, monkeypatch):
    for name, pixels in {"a": PIXELS[0], "b" * 250: SMALL[0], "c": SMALL[0]}.items():
        save_picture(tmp_path / f"{name}.png", pixels)
    posterior = zoo.Vae.posterior_fn

    def on_a_small_device(vae, params, pixels, **options):
        if pixels.size > SMALL.size:
            raise ValueError("RESOURCE_EXHAUSTED")
        return posterior(vae, params, pixels, **options)

    monkeypatch.setattr(zoo.Vae, "posterior_fn", on_a_small_device)
    assert run_encode(folder, tmp_path, tmp_path / "cache") == 1
    assert re.search(r"a\.png: .*--tile.*\n.*too long\n.*1 written, 0 already done, 2 failed", capsys.readouterr().err)
    assert [file.name for file in (tmp_path / "cache").iterdir()] == ["c.safetensors"]


def test_two_sources_never_share_a_target(folder, tmp_path, capsys):
    for name in ("a.bmp", "a.png"):
        save_picture(tmp_path / name, SMALL[0])
    assert run_encode(folder, tmp_path, tmp_path, "--format", "npy") == 1
    assert re.search(r"would both become.*a\.npy(.|\n)*1 written", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        ("odd.png", "out.npy", [], "--crop multiple"),
        ("odd.png", "out.npy", ["--crop", "64"], "--resize"),
        (".", "out", ["--crop", "7"], "crop is 7x7"),
        ("odd.png", "out.npy", ["--moments"], "--moments needs .safetensors"),
        ("odd.png", "out.pt", [], "ends in .safetensors or .npy"),
        ("absent.png", "out.npy", [], "no such file"),
        (".", "odd.png", [], "OUT must be one too"),
        ("empty", "out", [], "has no file that ends in .png"),
    ],
)
def test_encoding_names_bad_input_and_writes_nothing(folder, tmp_path, capsys, source, target, options, message):
    save_picture(tmp_path / "odd.png", PHOTO[:15, :18])
    (tmp_path / "empty").mkdir()
    assert run_encode(folder, tmp_path / source, tmp_path / target, *options) == 1
    assert message in capsys.readouterr().err
    assert {file.name for file in tmp_path.iterdir()} == {"odd.png", "empty"}


def test_a_folder_is_done_only_for_the_same_pictures_and_the_same_vae(folder, tmp_path, capsys):
    def run(action, vae, source, target, *options):
        zoo.cli.main(["vae", action, str(vae), str(tmp_path / source), str(tmp_path / target), *options])
        return "".join(capsys.readouterr())

    (tmp_path / "in").mkdir()
    picture = Image.fromarray((127 + 127 * PHOTO[:16, :16]).astype(np.uint8))
    picture.save(tmp_path / "in/a.bmp")
    assert "1 written" in run("encode", folder, "in", "latents") and "1 written" in run(
        "decode", folder, "latents", "out"
    )
    picture.save(tmp_path / "in/a.bmp")
    assert "1 already done" in run("encode", folder, "in", "latents", "--dtype=bfloat16")

    vae = zoo.load(folder, dtype="float32")
    negated = jax.tree.map(lambda weight: -weight if weight.ndim == 4 else weight, vae.params)
    dataclasses.replace(vae, params=negated).save(tmp_path / "other")
    assert "differs in its encoder" in run("encode", tmp_path / "other", "in", "latents")
    assert "was not made from these latents by this VAE" in run("decode", tmp_path / "other", "latents", "out")
    picture.rotate(180).save(tmp_path / "in/a.bmp")
    assert "a.bmp has changed" in run("encode", folder, "in", "latents")
