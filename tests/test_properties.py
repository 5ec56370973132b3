"""What must hold for any size, layout or choice. The examples are seeded, so every run draws the same ones."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import zoo
from tests.support.compare import relative_error
from tests.support.tiny import HYBRID, MEDIA_TOKENS, picture, token_ids
from tests.support.tokenizer import tokenizer_files
from zoo.configs import media
from zoo.configs.decoder import GroupedRouting, MoeConfig
from zoo.encoders.patches import GridPreprocessor, cut_patches
from zoo.families.common.vision import timestamped_rule
from zoo.families.ling3 import centered_rule
from zoo.families.qwen2_5_vl import paced_rule
from zoo.inputs.buckets import capacity_bucket, length_bucket, patch_bucket
from zoo.inputs.chat import read_chat_template
from zoo.inputs.preprocessor import Clip
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.resampling import resize_frame
from zoo.inputs.sampling import Timeline, sample_frames
from zoo.inputs.sizing import MAX_ASPECT_RATIO, frame_size, image_size
from zoo.inputs.tokenizer import read_tokenizer
from zoo.layers.experts import NO_EXPERT, apply_experts
from zoo.layers.router import Router, Routing
from zoo.layers.weights import bind

IMAGES = st.sampled_from([media.QWEN3_VL_IMAGES, media.QWEN2_5_VL_IMAGES, media.LING3_VL_IMAGES])
VIDEOS = st.sampled_from([media.QWEN3_VL_VIDEOS, media.QWEN2_5_VL_VIDEOS, media.LING3_VL_VIDEOS])
SIZES = st.tuples(st.integers(1, 12_000), st.integers(1, 12_000)).filter(lambda s: max(s) <= MAX_ASPECT_RATIO * min(s))


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def assert_keeps_its_shape(size, fitted, factor):
    """One scale takes both sides to within a token of where they ended."""
    assert all(side >= factor and side % factor == 0 for side in fitted)
    lowest = max((new - factor) / old for old, new in zip(size, fitted, strict=True))
    assert lowest <= min((new + factor) / old for old, new in zip(size, fitted, strict=True))


@seeded(300)
@given(SIZES, IMAGES, st.integers(1, 20_000))
def test_an_image_is_resized_into_its_budget(size, defaults, tokens):
    budget = defaults.with_options(max_pixels=tokens * defaults.factor**2)
    fitted = width, height = image_size(size, budget, "it")
    assert_keeps_its_shape(size, fitted, budget.factor)
    assert image_size(size[::-1], budget, "it") == (height, width)
    # Sides are rounded up to reach the minimum, and none is ever less than a token.
    spare = (width - budget.factor) * (height - budget.factor)
    assert width * height <= budget.max_pixels or spare <= budget.min_pixels
    assert (width + budget.factor) * (height + budget.factor) >= budget.min_pixels
    if budget.min_pixels <= width * height <= budget.max_pixels and max(fitted) <= MAX_ASPECT_RATIO * min(fitted):
        assert image_size(fitted, budget, "it") == fitted


@seeded(300)
@given(SIZES, VIDEOS, st.integers(1, 128))
def test_frames_share_the_clips_budget(size, budget, pairs):
    fitted = width, height = frame_size(size, 2 * pairs, budget, "it")
    assert_keeps_its_shape(size, fitted, budget.factor)
    spare = (width - budget.factor) * (height - budget.factor)
    assert pairs * width * height <= budget.total_pixels or spare <= 1.05 * budget.min_pixels


@seeded(60)
@given(*[st.integers(1, 70)] * 4, st.booleans())
def test_resampling_keeps_a_flat_colour_and_favours_no_side(width, height, new_width, new_height, antialias):
    resize = functools.partial(resize_frame, size=(new_width, new_height), antialias=antialias)
    flat = resize(np.full((height, width, 3), (0, 131, 255), np.uint8))
    assert flat.shape == (new_height, new_width, 3) and (flat == (0, 131, 255)).all()
    frame = picture(width, height)
    assert np.abs(resize(frame[::-1, ::-1])[::-1, ::-1].astype(int) - resize(frame)).max() <= 1


@seeded(200)
@given(VIDEOS, st.integers(1, 5000), st.sampled_from([None, 0.5, 24, 29.97]), st.floats(0.05, 60), st.integers(1, 99))
def test_sampled_frames_run_forward_from_the_first(defaults, count, rate, fps, max_frames):
    gaps = np.full(count, 1 / rate) if rate else np.random.default_rng(count).uniform(0.01, 2, count)
    timeline = Timeline(np.cumsum(gaps) - gaps[0], float(gaps.sum()) + 1e-3, rate)
    sample = sample_frames(timeline, defaults.with_options(fps=fps, max_frames=max_frames), "it")
    assert 1 <= len(sample.indices) == len(sample.timestamps) <= max_frames
    assert sample.indices[0] == 0 and sample.indices[-1] < count and sample.timestamps[-1] < timeline.end
    may_repeat = rate is None and defaults.rule == "qwen2_5_vl"
    assert (np.diff(sample.indices) >= (0 if may_repeat else 1)).all() and (np.diff(sample.timestamps) >= 0).all()


@seeded(60)
@given(st.integers(1, 14), st.integers(1, 14), st.sampled_from([None, 2, 4, 8]))
def test_patches_hold_every_pixel_once(rows, columns, window):
    config = dataclasses.replace(HYBRID.vision, patch_size=3, window=window)
    frames = np.stack([picture(6 * columns, 6 * rows, seed) for seed in (0, 1)])
    (patches,) = cut_patches(Clip(frames, None, None, "it", 2), config, media.QWEN3_VL_IMAGES)
    places = patches.coordinates[patches.valid]
    assert sorted(map(tuple, places)) == list(np.ndindex(2 * rows, 2 * columns))
    assert (np.ptp(places.reshape(-1, 4, 2) // 2, axis=1) == 0).all(), "a token's patches are adjacent"
    cut = [frames[:, 3 * row : 3 * row + 3, 3 * column : 3 * column + 3].ravel() for row, column in places]
    assert np.array_equal(patches.pixels[patches.valid], cut) and not patches.pixels[~patches.valid].any()


GRID = st.integers(1, 5), st.integers(1, 5)
PARTS = st.text("ab 1\né", min_size=1, max_size=5) | st.tuples(*GRID) | st.tuples(st.integers(1, 7), *GRID)


@functools.cache
def processor_for(rule):
    """It sees small pictures at their own size."""
    config = dataclasses.replace(HYBRID, vision=dataclasses.replace(HYBRID.vision, positions_per_second=2.0))
    images = media.QWEN3_VL_IMAGES.with_options(min_pixels=1)
    sight = GridPreprocessor(images, dataclasses.replace(media.QWEN3_VL_VIDEOS, min_total_pixels=0), rule)
    return Processor(config, read_tokenizer(files := tokenizer_files()), read_chat_template(files), sight)


@pytest.mark.parametrize("rule", [timestamped_rule, paced_rule, centered_rule])
@seeded(40)
@given(st.lists(PARTS, min_size=1, max_size=5), st.data())
def test_positions_of_any_mix_of_text_and_media(rule, parts, data):
    content, grids = [], []
    for part in parts:
        if isinstance(part, str):
            content.append(part)
            continue
        *frames, rows, columns = part
        content.append({"video" if frames else "image": np.zeros((*frames, 32 * rows, 32 * columns, 3), np.uint8)})
        grids += [(rows, columns)] * math.ceil(sum(frames) / 2 or 1)
    prompt = processor_for(rule).prepare([{"role": "user", "content": content}], PromptOptions())

    is_text, reached = np.ones(len(prompt), bool), 0
    for (_, start, tokens), (rows, columns) in zip(prompt.pictures, grids, strict=True):
        is_text[start : start + tokens] = False
        time, *plane = prompt.positions[:, start : start + tokens]
        assert np.ptp(time) == 0
        assert np.array_equal(plane - np.min(plane, axis=1, keepdims=True), np.indices((rows, columns)).reshape(2, -1))
        if rule is centered_rule:
            assert [axis.min() + (size - 1) // 2 for axis, size in zip(plane, (rows, columns), strict=True)] == [
                time[0]
            ] * 2
    assert np.array_equal(~is_text, np.isin(prompt.token_ids, (MEDIA_TOKENS.image, MEDIA_TOKENS.video)))
    # Text goes on from the furthest position so far. In Ling only time counts towards that.
    for index, position in enumerate(prompt.positions.T):
        assert not is_text[index] or position.tolist() == [reached] * 3
        reached = max(reached, 1 + (position[0] if rule is centered_rule else position.max()))
    assert prompt.advance == reached

    cut = data.draw(st.sampled_from(np.flatnonzero(is_text).tolist()))
    head, tail = prompt.part(0, cut), prompt.part(cut, len(prompt))
    assert np.array_equal(np.hstack([head.positions, head.advance + tail.positions]), prompt.positions)
    assert head.advance + tail.advance == reached and len(head.pictures) + len(tail.pictures) == len(grids)


@seeded(300)
@given(st.integers(1, 2**20), st.integers(0, 2**12), st.sampled_from([4, 9, 64]))
def test_buckets_hold_their_input_and_waste_a_bounded_share(count, more, multiple):
    for bucket, smallest in ((length_bucket, 16), (capacity_bucket, 256)):
        assert count <= bucket(count) == bucket(bucket(count)) <= min(bucket(count + more), max(2 * count, smallest))
    patches = patch_bucket(count, multiple)
    assert count <= patches < max(3 * count, 512) + multiple and patches % multiple == 0


@pytest.mark.parametrize("name", ["hybrid", "dense"])
def test_padding_anywhere_changes_no_result(request, name):
    model, text = request.getfixturevalue(name), token_ids(2, 16)
    expected = np.asarray(model.logits(text))

    @seeded(25)
    @given(arrays(bool, (2, 16), fill=st.nothing()), st.integers(1, 15), st.integers(0, 2**32))
    def check(valid, cut, seed):
        padded = token_ids(2, 16, seed=seed)
        padded[valid] = text[real := np.arange(16) < valid.sum(axis=1, keepdims=True)]
        if valid.any():
            logits = np.asarray(model.logits(zoo.Inputs.from_token_ids(padded, valid)))
            assert relative_error(logits[valid], expected[real]) < 1e-4
        cache = model.init_cache(2, 16)
        for columns in (slice(cut), slice(cut, None)):
            inputs = zoo.Inputs.from_token_ids(padded[:, columns], valid[:, columns])
            last, cache = model.prefill(model.params, cache, inputs)
        assert cache.lengths.tolist() == cache.next_positions.tolist() == valid.sum(axis=1).tolist()
        for row in np.flatnonzero(valid[:, cut:].any(axis=1)):
            assert relative_error(np.asarray(last)[row], expected[row, valid[row].sum() - 1]) < 1e-4

    check()


def scores(*shape):
    """Coarse, so that many are tied."""
    return arrays(np.float32, shape, elements=st.integers(-12, 12).map(lambda n: n / 2), fill=st.nothing())


@functools.partial(jax.jit, static_argnums=0)
def choose(config, logits, bias):
    params = {"weight": np.zeros((config.experts, 1))} | ({"choice_bias": bias} if config.grouped else {})
    return bind(Router, config, 1, params=params).choose(logits)


@seeded(80)
@given(scores(3, 12), scores(12), st.booleans(), st.sampled_from([None, GroupedRouting(4, 2, scale=2.5)]))
def test_a_router_takes_the_best_experts_that_it_may(logits, bias, normalize, grouped):
    routing = jax.device_get(choose(MoeConfig(12, 3, 1, normalize, grouped=grouped), logits, bias / 8))
    for row, ids, weights in zip(logits.astype(float), *routing, strict=True):
        shares = 1 / (1 + np.exp(-row)) if grouped else np.exp(row) / np.exp(row).sum()
        assert len(set(ids)) == 3
        assert np.allclose(weights, shares[ids] / shares[ids].sum() ** normalize * (2.5 if grouped else 1), rtol=1e-4)
        merit, allowed = shares + bias / 8 if grouped else row, np.arange(12)
        if grouped:
            used, worth = np.unique(ids // 3), np.sort(merit.reshape(4, 3))[:, 1:].sum(axis=1)
            assert len(used) <= 2 and worth[used].min() >= np.sort(worth)[-2] - 1e-6
            allowed = np.flatnonzero(np.isin(allowed // 3, used) | (worth > np.sort(worth)[-3] + 1e-6).repeat(3))
        assert merit[ids].min() >= merit[np.setdiff1d(allowed, ids)].max(initial=-np.inf) - 1e-6


CHOICES = st.lists(st.sampled_from([*range(6), NO_EXPERT]), min_size=2, max_size=2, unique=True)
run_experts = jax.jit(apply_experts)


@seeded(60)
@given(st.sampled_from([1, 5, 40]).flatmap(lambda tokens: st.lists(CHOICES, min_size=tokens, max_size=tokens)))
def test_every_choice_reaches_its_expert(choices):
    rng, ids = np.random.default_rng(0), np.array(choices, np.int32)
    shapes = (len(ids), 7), ids.shape, (6, 10, 7), (6, 7, 5)
    x, weights, gate_up, down = (rng.standard_normal(shape, np.float32) for shape in shapes)
    expected = np.zeros_like(x)
    for token, slot in np.argwhere(ids != NO_EXPERT):
        gate, up = np.split(gate_up[ids[token, slot]] @ x[token], 2)
        expected[token] += weights[token, slot] * down[ids[token, slot]] @ (gate / (1 + np.exp(-gate)) * up)
    assert relative_error(run_experts(x, Routing(ids, weights), gate_up, down), expected) < 1e-4
