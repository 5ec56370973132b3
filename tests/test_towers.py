"""Buckets and memory of the vision towers."""

import dataclasses

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close, compilations
from tests.support.tiny import HYBRID, picture
from zoo.configs.presets import QWEN2_5_VL_TOWER
from zoo.encoders import patches as cutting
from zoo.encoders.encoder import encode

SMALL = {"depth": 2, "width": 24, "heads": 2, "mlp_width": 36, "out_width": 40}
WINDOWED = dataclasses.replace(
    HYBRID, family="qwen2_5_vl", vision=dataclasses.replace(QWEN2_5_VL_TOWER, **SMALL, full_attention_blocks=(1,))
)


@pytest.fixture(scope="module", params=[HYBRID, WINDOWED], ids=["full", "windowed"])
def model(request):
    return zoo.random(request.param, dtype="float32")


def test_fifty_sizes_need_at_most_eight_programs(model):
    rng = np.random.default_rng(0)
    widths = np.geomspace(30, 6000, 50).astype(int)
    sizes = [(width, int(width * rng.uniform(0.5, 0.8))) for width in widths]
    prepared = [model.prepare_image(np.zeros((height, width, 3), np.uint8)) for width, height in sizes]
    assert len({tuple((np.shape(leaf), leaf.dtype) for leaf in patches) for patches in prepared}) <= 8
    # Equal shapes do share a program. The large pictures would take minutes to run here.
    small = [size for size, patches in zip(sizes, prepared, strict=True) if len(patches.valid) <= 1280]
    with compilations() as names:
        for size in small:
            model.encode_image(picture(*size))
    assert len(small) > 25 and names.count("jit(encode)") <= 2


def test_padding_changes_nothing(model, monkeypatch):
    image = picture(300, 270)
    padded = model.encode_image(image)
    patches = model.prepare_image(image)
    noisy = patches._replace(pixels=np.where(patches.valid[:, None], patches.pixels, 255).astype(np.uint8))
    assert np.array_equal(model.encode_image_fn(model.params, noisy)[: len(padded)], padded)
    monkeypatch.setattr(cutting, "patch_bucket", lambda count, multiple: count + 3 * multiple)
    monkeypatch.setattr(cutting, "_patch_order", cutting._patch_order.__wrapped__)
    assert len(model.prepare_image(image).valid) != len(patches.valid)
    assert_close(model.encode_image(image), padded, 1e-5)


def test_twelve_megapixels_need_no_matrix_of_all_patches(model):
    def scratch_per_patch(width, height):
        patches = model.prepare_image(np.zeros((height, width, 3), np.uint8))
        compiled = encode.lower(model.config.vision, model.params["tower"], patches).compile()
        return compiled.memory_analysis().temp_size_in_bytes / len(patches.valid), patches.valid.sum()

    (large, count), (small, _) = scratch_per_patch(4000, 3000), scratch_per_patch(1000, 750)
    assert count > 45_000 and large <= 1.1 * small and large < count / 4


@pytest.mark.parametrize(("size", "options"), [((1, 1), {}), ((22, 3), {}), ((31, 639), {"max_pixels": 15_680})])
def test_tiny_and_thin_pictures_have_as_many_placeholders_as_features(model, size, options):
    image, placeholder = picture(*size), model.config.media_tokens.image
    features = model.encode_image(image, **options)
    inputs = model.prepare([placeholder], images=[image], image_options=options)
    assert len(features) == np.sum(inputs.token_ids == placeholder) > 0
    assert np.abs(features).sum(axis=-1).min() > 0


def test_an_extreme_ratio_is_refused(model):
    with pytest.raises(zoo.InputError, match=r"499\D+1\b"):
        model.encode_image(picture(499, 1))


@pytest.mark.parametrize(("frames", "groups"), [(1, 1), (3, 2), (5, 3)])
def test_odd_frame_counts(hybrid, frames, groups):
    video = zoo.Video(np.stack([picture(64, 64, seed) for seed in range(frames)]), fps=2)
    assert len(hybrid.encode_video(video)) == groups
    assert hybrid.tokenizer.decode(hybrid.prepare("Hi", videos=[video]).token_ids[0]).count("seconds>") == groups


@pytest.mark.parametrize(("fps", "times"), [(4, [0, 1, 2, 3]), (6, [0, 0, 1, 2]), (1, [0, 4, 8, 12])])
def test_paced_time_is_rounded_last(fps, times):
    model, placeholder = zoo.random(WINDOWED), WINDOWED.media_tokens.video
    inputs = model.prepare([placeholder], videos=[zoo.Video(np.zeros((8, 56, 56, 3), np.uint8), fps=fps)])
    assert (inputs.positions[0][inputs.token_ids == placeholder].reshape(4, -1)[:, 0] - 1).tolist() == times


def test_paced_time_follows_uneven_timestamps():
    model, placeholder = zoo.random(WINDOWED), WINDOWED.media_tokens.video
    video = zoo.Video(np.zeros((8, 56, 56, 3), np.uint8), timestamps=[0, 0.1, 0.2, 0.3, 0.6, 0.7, 60, 61])
    inputs = model.prepare([placeholder], videos=[video])
    assert np.unique(inputs.positions[0][inputs.token_ids == placeholder] - 1).tolist() == [0, 1, 120]


def test_budgets_for_a_call_and_for_a_part(hybrid):
    parts = [{"type": "image", "image": picture(640, 320), **own} for own in ({}, {"max_pixels": 64 * 32})]
    options = {"image_options": {"max_pixels": 128 * 64}, "max_new_tokens": 1}
    reply = hybrid.generate([{"role": "user", "content": parts}], **options)
    assert [(m.width, m.height, m.tokens, m.fps) for m in reply.media] == [(128, 64, 8, None), (64, 32, 2, None)]


def test_the_pure_form_under_jit(model):
    image = picture(100, 70)
    expected = model.encode_image(image)
    padded = jax.jit(model.encode_image_fn)(model.params, model.prepare_image(image))
    assert_close(padded[: len(expected)], expected)
    assert not padded[len(expected) :].any()
