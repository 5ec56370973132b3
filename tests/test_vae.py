"""The VAE against diffusers, on random weights and a real photograph."""

import dataclasses
import json
import shutil

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage import data

import zoo
import zoo.cli
from tests.support.published import published_folder
from zoo.checkpoint.source import Source
from zoo.configs.fields import Fields
from zoo.configs.vae import VAE_PRESETS, VaeConfig
from zoo.errors import CheckpointError, ConfigError, InputError, NumericsError
from zoo.families import autoencoder_kl
from zoo.layers.group_norm import GroupNorm
from zoo.layers.weights import bind

WEIGHTS = "diffusion_pytorch_model.safetensors"
HALF_WEIGHTS = "diffusion_pytorch_model.fp16.safetensors"
MEAN, STD = [0.3, -1.2, 0.8, 0.1, -0.4], [0.5, 2.0, 1.3, 0.9, 3.1]

# diffusers' options, and the offset and scale that its pipelines apply to raw latents.
VARIANTS = {
    "plain": ({"block_out_channels": (6, 12), "shift_factor": None}, 0.0, 0.18215),
    "shifted": (
        {
            "block_out_channels": (6, 9, 15, 15),
            "use_quant_conv": False,
            "use_post_quant_conv": False,
            "scaling_factor": 2.0,
            "shift_factor": 0.25,
        },
        0.25,
        2.0,
    ),
    "per-channel": (
        {
            "block_out_channels": (9, 6),
            "layers_per_block": 2,
            "mid_block_add_attention": False,
            "use_quant_conv": False,
            "scaling_factor": 0.5,
            "latents_mean": MEAN,
            "latents_std": STD,
        },
        np.float32(MEAN),
        0.5 / np.float32(STD),
    ),
}
PHOTO = data.chelsea()[::4, ::5][:72, :88].astype(np.float32) / 127.5 - 1
PIXELS = np.stack([PHOTO, PHOTO[::-1, :, ::-1]])
LATENTS = np.random.default_rng(0).normal(size=(1, 7, 9, 5)).astype(np.float32)


def build_reference(folder, options):
    levels = len(options["block_out_channels"])
    reference = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        latent_channels=5,
        norm_num_groups=3,
        **options,
    )
    generator = torch.Generator().manual_seed(0)
    for name, tensor in reference.requires_grad_(False).named_parameters():
        tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.3, generator=generator)
        tensor += "norm" in name and name.endswith("weight")
    reference.save_pretrained(folder)
    return reference.eval()


def to_torch(array):
    return torch.tensor(np.asarray(array)).permute(0, 3, 1, 2)


def from_torch(tensor):
    return tensor.detach().permute(0, 2, 3, 1).numpy()


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(np.asarray(ours, np.float64) - theirs) / np.linalg.norm(theirs)


def edited(folder, target, *, tensors=None, file=WEIGHTS, **config):
    target.mkdir()
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    save_file(tensors or load_file(folder / WEIGHTS), target / file)
    return target


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vae")


@pytest.fixture(scope="module", autouse=True)
def reference(folder):
    return build_reference(folder, VARIANTS["plain"][0])


@pytest.fixture(scope="module")
def vae(folder):
    return zoo.load(folder, dtype="float32")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_photograph_encodes_and_decodes_as_in_diffusers(tmp_path, variant):
    options, offset, scale = VARIANTS[variant]
    reference = build_reference(tmp_path, options)
    vae = zoo.load(tmp_path, dtype="float32")
    raw = reference.encode(to_torch(PIXELS)).latent_dist.mode()
    latents = (from_torch(raw) - offset) * scale
    assert error(vae.encode(PIXELS), latents) < 1e-4
    assert error(vae.decode(latents), from_torch(reference.decode(raw).sample)) < 1e-4
    assert autoencoder_kl.read_config(Fields(autoencoder_kl.write_config(vae.config))) == vae.config


def test_raw_latents_are_those_of_the_bare_model(vae, reference):
    assert error(vae.decode(LATENTS, raw=True), from_torch(reference.decode(to_torch(LATENTS)).sample)) < 1e-4


def test_a_key_samples_the_posterior(vae, reference):
    posterior = reference.encode(to_torch(PIXELS)).latent_dist
    mean, deviation, key = from_torch(posterior.mean), from_torch(posterior.std), jax.random.key(3)
    expected = mean + deviation * np.asarray(jax.random.normal(key, mean.shape))
    assert error(vae.encode(PIXELS, key=key, raw=True), expected) < 1e-4


def test_gradients_through_both_halves_equal_torch(vae, reference):
    pixels = PIXELS[:1, :10, :14]

    def loss(params, pixels):
        return jnp.square(vae.decode_fn(params, vae.encode_fn(params, pixels)) - pixels).sum()

    by_params, by_pixels = jax.jit(jax.grad(loss, argnums=(0, 1)))(vae.params, pixels)
    given, kernel = to_torch(pixels).requires_grad_(), reference.encoder.conv_in.weight.clone().requires_grad_()
    rebuilt = torch.func.functional_call(reference, {"encoder.conv_in.weight": kernel}, given).sample
    (rebuilt - given).square().sum().backward()
    assert error(by_pixels, from_torch(given.grad)) < 1e-4
    assert error(by_params["encoder"]["stem"]["weight"], from_torch(kernel.grad)) < 1e-4
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in jax.tree.leaves(by_params))


def test_decoding_works_inside_a_scan(vae):
    def step(params, latents):
        return params, (vae.decode_fn(params, latents), vae.decode(latents))

    for pixels in jax.lax.scan(step, vae.params, np.stack([LATENTS, -LATENTS]))[1]:
        assert error(pixels[1], vae.decode(-LATENTS)) < 1e-4


def test_float32_products_ask_for_full_precision(vae):
    program = jax.jit(vae.decode_fn).lower(vae.params, LATENTS).as_text()
    products = [line for line in program.splitlines() if "stablehlo.convolution" in line or "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_group_norm_survives_a_large_offset():
    x = np.random.default_rng(0).normal(1000, 1, size=(2, 61, 67, 6)).astype(np.float32)
    norm = bind(GroupNorm, 6, 2, params={"weight": jnp.ones(6), "bias": jnp.zeros(6)})
    expected = from_torch(torch.nn.functional.group_norm(to_torch(x).double(), 2, eps=1e-6))
    # float32 holds a mean of 1000 to 6e-5; a variance taken from raw squares would be off by about 0.1.
    assert error(jax.jit(norm.__call__)(x), expected) < 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-2), ("float16", 5e-3)])
def test_narrow_types_stay_close(folder, tmp_path, vae, dtype, tolerance):
    narrow = zoo.load(edited(folder, tmp_path / "vae", force_upcast=False), dtype=dtype)
    pixels = narrow.decode(LATENTS)
    assert (narrow.dtype, pixels.dtype) == (dtype, np.float32)
    assert 0 < error(pixels, vae.decode(LATENTS)) < tolerance


def test_float16_overflow_is_avoided_or_reported(folder, tmp_path):
    tensors = load_file(folder / WEIGHTS)
    for half in ("encoder", "decoder"):
        tensors[f"{half}.conv_in.weight"] *= 6e4 / tensors[f"{half}.conv_in.weight"].abs().max()
    flagged = edited(folder, tmp_path / "flagged", tensors=tensors, force_upcast=True)
    assert (
        error(zoo.load(flagged, dtype="float16").decode(LATENTS), zoo.load(flagged, dtype="float32").decode(LATENTS))
        < 1e-4
    )
    unflagged = zoo.load(edited(folder, tmp_path / "unflagged", tensors=tensors, force_upcast=False), dtype="float16")
    with pytest.raises(NumericsError, match=r"float16.*bfloat16"):
        unflagged.decode(LATENTS)
    with pytest.raises(NumericsError, match=r"float16.*bfloat16"):
        unflagged.encode(PIXELS)


def test_old_attention_names_load_and_are_saved_back(folder, tmp_path, vae):
    tensors = load_file(folder / WEIGHTS)
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    loaded = zoo.load(edited(folder, tmp_path / "old", tensors=tensors), dtype="float32")
    np.testing.assert_array_equal(loaded.decode(LATENTS), vae.decode(LATENTS))
    loaded.save(tmp_path / "saved")
    assert_same_tensors(load_file(tmp_path / "saved" / WEIGHTS), tensors)


def test_the_fp16_variant_is_read_only_when_alone(folder, tmp_path, vae):
    tensors = {name: tensor.half() for name, tensor in load_file(folder / WEIGHTS).items()}
    half = edited(folder, tmp_path / "vae", tensors=tensors, file=HALF_WEIGHTS)
    zoo.load(tmp_path, subfolder="vae", dtype="float32").save(tmp_path / "saved")
    assert_same_tensors(load_file(tmp_path / "saved" / WEIGHTS), tensors)
    shutil.copy(folder / WEIGHTS, half)
    np.testing.assert_array_equal(zoo.load(half, dtype="float32").decode(LATENTS), vae.decode(LATENTS))


@pytest.mark.parametrize(
    ("on_hub", "cached", "chosen"),
    [
        ({WEIGHTS, HALF_WEIGHTS}, HALF_WEIGHTS, WEIGHTS),
        ({HALF_WEIGHTS}, "config.json", HALF_WEIGHTS),
        (None, HALF_WEIGHTS, HALF_WEIGHTS),
        (None, "config.json", WEIGHTS),
    ],
)
def test_the_hub_decides_the_variant_unless_it_is_unreachable(tmp_path, monkeypatch, on_hub, cached, chosen):
    def remote_shapes(self, file):
        if on_hub is None:
            raise CheckpointError("offline")
        return {} if file in on_hub else None

    monkeypatch.setattr(Source, "remote_shapes", remote_shapes)
    (tmp_path / cached).touch()
    assert f"{autoencoder_kl.weights_stem(Source('some/vae', tmp_path, 'some/vae'))}.safetensors" == chosen


def test_diffusers_opens_a_saved_vae(tmp_path, vae, reference):
    vae.save(tmp_path)
    assert_same_tensors(diffusers.AutoencoderKL.from_pretrained(tmp_path).state_dict(), reference.state_dict())
    with pytest.raises(CheckpointError, match="overwrite=True"):
        vae.save(tmp_path)
    vae.save(tmp_path, overwrite=True)
    assert zoo.load(tmp_path).config == vae.config


def test_diffusers_opens_a_random_vae(tmp_path):
    vae = zoo.random(VaeConfig(widths=(6,), blocks_per_level=1, latent_channels=5, norm_groups=3), dtype="float32")
    vae.save(tmp_path)
    reference = diffusers.AutoencoderKL.from_pretrained(tmp_path)
    assert error(vae.decode(LATENTS, raw=True), from_torch(reference.decode(to_torch(LATENTS)).sample)) < 1e-4
    assert repr(vae) == f"Vae(5 latent channels at 1/1 size, {reference.num_parameters():,} parameters, float32)"


def published_config(name):
    return json.loads((published_folder(name) / "vae" / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("stable-diffusion-v1-5", "sd-vae"),
        ("stable-diffusion-2-1", "sd-vae"),
        ("stable-diffusion-xl-base-1.0", "sdxl-vae"),
        ("stable-diffusion-3-medium", "sd3-vae"),
        ("stable-diffusion-3.5-large", "sd3-vae"),
        ("flux.1-dev", "flux1-vae"),
    ],
)
def test_published_configs_equal_the_presets(name, preset):
    fields = Fields(published_config(name))
    config = autoencoder_kl.read_config(fields)
    assert config == VAE_PRESETS[preset]
    assert fields.consulted >= fields.values.keys()
    with torch.device("meta"):
        tensors = diffusers.AutoencoderKL.from_config(fields.values).state_dict()
    listing = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    assert autoencoder_kl.name_table(config, listing).problems(listing) == []


def test_the_published_tensor_listing_is_accounted_for():
    tensors = json.loads((published_folder("stable-diffusion-v1-5") / "vae-diffusers-tensors.json").read_text())
    listing = {name: tuple(tensor["shape"]) for name, tensor in tensors.items() if "shape" in tensor}
    assert len(listing) == 248
    assert autoencoder_kl.name_table(VAE_PRESETS["sd-vae"], listing).problems(listing) == []


def test_the_published_flux2_class_is_refused_by_name():
    with pytest.raises(ConfigError, match="AutoencoderKLFlux2"):
        autoencoder_kl.read_config(Fields(published_config("flux.2-klein-4b")))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_class_name": "AutoencoderTiny"}, "AutoencoderTiny.*supported: AutoencoderKL"),
        ({"act_fn": "relu"}, "act_fn is 'relu'"),
        ({"up_block_types": ["UpDecoderBlock2D", "AttnUpDecoderBlock2D"]}, "up_block_types.*AttnUp"),
        ({"down_block_types": ["DownEncoderBlock2D"]}, "down_block_types"),
        ({"norm_num_groups": 4}, "4 norm groups"),
        ({"scaling_factor": 0}, "scaling_factor"),
        ({"latents_mean": MEAN}, "both or neither"),
        ({"latents_mean": MEAN[:4], "latents_std": STD}, "latents_mean has 4 values"),
        ({"latents_mean": MEAN, "latents_std": [0] * 5}, "latents_std must be above 0"),
        ({"latents_mean": MEAN, "latents_std": STD, "shift_factor": 1}, "shift_factor and latents_mean"),
        ({"use_quant_conv": False}, "unexpected tensors.*quant_conv"),
        ({"layers_per_block": 2}, "missing tensors"),
        ({"latent_channels": 4}, "misshapen tensors"),
    ],
)
def test_bad_configs_are_named(folder, tmp_path, config, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(edited(folder, tmp_path / "vae", **config))


def with_one(array, value):
    changed = array.copy()
    changed[0, -1, -1, -1] = value
    return changed


@pytest.mark.parametrize(
    ("method", "given", "options", "message"),
    [
        ("decode", LATENTS.transpose(0, 3, 1, 2), {}, r"channels first.*transpose\(0, 2, 3, 1\)"),
        ("decode", LATENTS[..., :4], {}, r"width, 5\], not \[1, 7, 9, 4\]"),
        ("decode", LATENTS[0], {}, "batch axis"),
        ("decode", LATENTS[:0], {}, "empty"),
        ("decode", with_one(LATENTS, np.nan), {}, "latents contain NaN"),
        ("decode", with_one(LATENTS, np.inf), {}, "latents contain NaN or infinity"),
        ("decode", "latents.npy", {}, "floating-point"),
        ("decode", LATENTS, {"tile": 32}, "tiled decoding is not implemented"),
        ("encode", PIXELS[:, :67, :80], {}, "80 wide and 67 high.*multiple of 2"),
        ("encode", PIXELS[:, :1, :1], {}, "multiple of 2"),
        ("encode", PIXELS.astype(np.int32), {}, "127.5"),
        ("encode", PIXELS.transpose(0, 3, 1, 2), {}, "channels first"),
        ("encode", with_one(PIXELS, np.nan), {}, "pixels contain NaN"),
        ("encode", PIXELS, {"key": 0}, "jax.random.key"),
    ],
)
def test_bad_arrays_are_named(vae, method, given, options, message):
    with pytest.raises(InputError, match=message):
        getattr(vae, method)(given, **options)


def test_damaged_weights_and_diverged_latents_never_give_a_picture(vae):
    damaged = dataclasses.replace(vae, params=jax.tree.map(lambda leaf: np.asarray(leaf) * np.nan, vae.params))
    with pytest.raises(NumericsError, match="check its weights"):
        damaged.decode(LATENTS)
    with pytest.raises(NumericsError, match="latents' scale"):
        vae.decode(LATENTS * 1e25)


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
