"""The VAE against diffusers, on random weights and a real photograph."""

import dataclasses
import shutil

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from safetensors.torch import load_file
from skimage import data

import zoo
import zoo.cli
from tests.support.compare import relative_error as error
from tests.vae.support import (
    HALF_WEIGHTS,
    LATENTS,
    MEAN,
    PIXELS,
    SMALL,
    STD,
    VARIANTS,
    WEIGHTS,
    assert_same_tensors,
    build_reference,
    edited,
    from_torch,
    to_torch,
    with_one,
)
from zoo.checkpoint.source import Source
from zoo.configs.fields import Fields
from zoo.configs.vae import VAE_PRESETS, VaeConfig
from zoo.errors import CheckpointError, InputError, NumericsError
from zoo.layers.conv import upsample_by_phases, upsample_plainly
from zoo.layers.norms import GroupNorm
from zoo.layers.weights import bind
from zoo.vae import checkpoint


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_photograph_encodes_and_decodes_as_in_diffusers(tmp_path, variant):
    options, offset, scale = VARIANTS[variant]
    reference = build_reference(tmp_path, options)
    vae = zoo.load(tmp_path, dtype="float32")
    raw = reference.encode(to_torch(PIXELS)).latent_dist.mode()
    latents = (from_torch(raw) - offset) * scale
    assert error(vae.encode(PIXELS), latents) < 1e-4
    assert error(vae.decode(latents), from_torch(reference.decode(raw).sample)) < 1e-4
    assert checkpoint.read_config(Fields(checkpoint.write_config(vae.config))) == vae.config


def test_raw_latents_are_those_of_the_bare_model(vae, reference):
    assert error(vae.decode(LATENTS, raw=True), from_torch(reference.decode(to_torch(LATENTS)).sample)) < 1e-4


def test_flux2_latents_are_packed_and_whitened_as_its_pipeline_does(flux2, tmp_path):
    reference, folder = flux2
    vae = zoo.load(folder, dtype="float32")
    posterior = reference.encode(to_torch(PIXELS)).latent_dist
    # Channel by channel, then by row and column within a patch.
    mean, deviation = (from_torch(torch.pixel_unshuffle(part, 2)) for part in (posterior.mean, posterior.std))
    scale = (reference.bn.running_var.numpy() + 1e-4) ** -0.5
    latents = (mean - reference.bn.running_mean.numpy()) * scale
    assert error(vae.encode(PIXELS), latents) < 1e-4
    assert error(np.exp(vae.posterior(PIXELS).log_variance / 2), deviation * scale) < 1e-4
    assert error(vae.decode(latents), from_torch(reference.decode(posterior.mean).sample)) < 1e-4
    with pytest.raises(InputError, match="raw=True for its raw latents of 5 channels"):
        vae.decode(from_torch(posterior.mean))
    with pytest.raises(InputError, match="multiple of 4"):
        vae.encode(SMALL)
    assert checkpoint.read_config(Fields(checkpoint.write_config(vae.config))) == vae.config
    vae.save(tmp_path)
    assert_same_tensors(load_file(tmp_path / WEIGHTS), load_file(folder / WEIGHTS))


def test_a_key_samples_the_posterior(vae, reference):
    posterior = reference.encode(to_torch(PIXELS)).latent_dist
    mean, deviation, key = from_torch(posterior.mean), from_torch(posterior.std), jax.random.key(3)
    expected = mean + deviation * np.asarray(jax.random.normal(key, mean.shape))
    assert error(vae.encode(PIXELS, key=key), expected * 0.18215) < 1e-4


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
        return params, dataclasses.replace(vae, params=params).decode(latents, tile=3)

    with pytest.warns(UserWarning, match="under jit, scan"):
        pixels = jax.lax.scan(step, vae.params, np.stack([LATENTS, -LATENTS]))[1]
    assert error(pixels[1], vae.decode(-LATENTS)) < 1e-4


def test_float32_products_ask_for_full_precision(vae):
    program = jax.jit(vae.decode_fn).lower(vae.params, LATENTS).as_text()
    products = [line for line in program.splitlines() if "stablehlo.convolution" in line or "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_upsampling_by_phases_equals_the_plain_form():
    random = np.random.default_rng(0)
    given = [random.standard_normal(shape, np.float32) for shape in ((2, 3, 5, 4), (7, 3, 3, 4), (7,))]
    assert error(jax.jit(upsample_by_phases)(*given), jax.jit(upsample_plainly)(*given)) < 1e-6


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
    assert f"{checkpoint.weights_stem(Source('some/vae', tmp_path, 'some/vae'))}.safetensors" == chosen


def test_a_pipeline_gives_its_vae(folder, tmp_path, vae):
    shutil.copytree(folder, tmp_path / "vae")
    (tmp_path / "model_index.json").write_text("{}")
    assert zoo.load(tmp_path).config == vae.config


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
        ("decode", LATENTS, {"tile": 0}, "tile must be a positive"),
        ("decode", LATENTS, {"tile": 2.5}, "tile must be a positive"),
        ("encode", PIXELS[:, :67, :80], {}, "80 wide and 67 high.*multiple of 2"),
        ("encode", PIXELS[:, :1, :1], {}, "multiple of 2"),
        ("encode", PIXELS.astype(np.int32), {}, "127.5"),
        ("encode", (PIXELS + 1) * 127.5, {}, r"about \[-1, 1\].*127.5"),
        ("posterior", jax.device_put((PIXELS + 1) * 127.5), {}, r"about \[-1, 1\].*127.5"),
        ("encode", PIXELS.transpose(0, 3, 1, 2), {}, "channels first"),
        ("encode", with_one(PIXELS, np.nan), {}, "pixels contain NaN"),
        ("encode", PIXELS, {"key": 0}, "jax.random.key"),
    ],
)
def test_bad_arrays_are_named(vae, method, given, options, message):
    with pytest.raises(InputError, match=message):
        getattr(vae, method)(given, **options)


def test_a_new_scale_is_never_lost(vae, folder, tmp_path):
    rescaled = dataclasses.replace(vae, config=dataclasses.replace(vae.config, scaling_factor=2.0, shift_factor=0.25))
    rescaled.save(tmp_path)
    assert zoo.load(tmp_path).normalization() == {"offset": 0.25, "scale": 2.0, "patch": None}
    for source in (folder, folder / WEIGHTS):
        with pytest.raises(zoo.ConfigError, match=r"override shift is no option.*did you mean shift_factor"):
            zoo.load(source, overrides={"scaling_factor": 2.0, "shift": 0.25})


def test_damaged_weights_and_diverged_latents_never_give_a_picture(vae):
    damaged = dataclasses.replace(vae, params=jax.tree.map(lambda leaf: np.asarray(leaf) * np.nan, vae.params))
    with pytest.raises(NumericsError, match="check its weights"):
        damaged.decode(LATENTS)
    with pytest.raises(NumericsError, match="latents' scale"):
        vae.decode(LATENTS * 1e25)


def test_running_out_of_memory_names_the_remedy(vae, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 GiB")

    monkeypatch.setattr("zoo.vae.model.run", exhausted)
    for method, given in ((vae.decode, LATENTS), (vae.encode, PIXELS)):
        with pytest.raises(zoo.CapacityError, match="tile=64"):
            method(given)


def test_images_become_pixels_and_come_back(vae):
    picture = Image.fromarray(data.chelsea()[:64, :96])
    pixels = vae.to_pixels([picture, picture.convert("RGBA")])
    assert error(pixels[1:], from_torch(VaeImageProcessor().preprocess(picture))) < 1e-6
    np.testing.assert_array_equal(vae.to_images(pixels)[0], picture)
    np.testing.assert_array_equal(vae.to_images(pixels * 1e3)[0], np.where(np.asarray(picture) > 127, 255, 0))
    np.testing.assert_array_equal(vae.to_pixels(picture, crop=(10, 4)), pixels[:1, 30:34, 43:53])
    np.testing.assert_array_equal(vae.to_pixels(np.stack([picture, picture])), pixels)
    halved = picture.resize((48, 32), Image.Resampling.LANCZOS).crop((8, 0, 40, 32))
    np.testing.assert_array_equal(vae.to_pixels(picture, resize=32, crop=32), vae.to_pixels(halved))
    with pytest.raises(InputError, match="NaN"):
        vae.to_images(with_one(pixels, np.nan))


def test_odd_sizes_lose_nothing_silently(vae):
    eightfold = dataclasses.replace(vae, config=VAE_PRESETS["sd-vae"])
    odd, tiny = data.chelsea()[:67, :93], data.chelsea()[:5, :5]
    assert eightfold.to_pixels(odd, crop="multiple").shape == (1, 64, 88, 3)
    for images, options, message in [
        (odd, {}, '93x67, but each side must be a multiple of 8.*crop="multiple"'),
        (tiny, {"crop": "multiple"}, "5x5, but at least 8x8.*resize"),
        (odd, {"crop": 60}, "crop is 60x60.*multiple of 8"),
        (odd, {"crop": "centre"}, "crop must be"),
        (odd, {"crop": np.array([8, 8])}, "crop must be"),
        (odd, {"resize": 0}, "resize is the length"),
        ([odd[:8, :8], odd[:16, :8]], {}, "one size, not 8x8, 8x16"),
        ([], {}, "empty"),
    ]:
        with pytest.raises(InputError, match=message):
            eightfold.to_pixels(images, **options)
    for picture in (odd, tiny):
        with pytest.raises(InputError, match="multiple of 8"):
            eightfold.encode(picture[None] / 127.5 - 1)
