"""Ling-3.0 against transformers' text model, and against a seeing model put together from transformers' parts."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import zoo
from tests.support.compare import assert_close, relative_error
from tests.support.engine import assert_drafts_change_nothing
from tests.support.tiny import picture, token_ids, widened
from tests.support.tokenizer import IMAGE_PAD, VIDEO_PAD, VISION_END, VISION_START
from zoo.configs.presets import PRESETS
from zoo.errors import CheckpointError, ConfigError, InputError
from zoo.families import ling3, registry
from zoo.inputs.batch import Inputs
from zoo.inputs.preprocessor import Clip
from zoo.inputs.prompt import build_prompt

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
reference = pytest.importorskip("tests.support.reference")
ling = pytest.importorskip("tests.support.ling")

pytestmark = pytest.mark.filterwarnings("error:config.json has keys")

IDS = token_ids(1, 150)
TEXT = ling.TEXT | ling.PUBLISHED_TEXT
GREEDY = {"max_new_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def text_only(tmp_path_factory):
    @functools.cache
    def build(query_rank):
        peer, values = ling.text_peer(q_lora_rank=query_rank), TEXT | {"q_lora_rank": query_rank}
        folder = ling.write_published(tmp_path_factory.mktemp("ling"), peer, values)
        return reference.Saved(peer, folder, zoo.load(folder, dtype="float32"))

    return build


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    peer = ling.SeeingPeer()
    folder = peer.write(tmp_path_factory.mktemp("ling_vl"))
    return reference.Saved(peer, folder, zoo.load(folder, dtype="float32"))


def two_layers(folder, dtype="float32", **options):
    """One layer of each kind, which halves the compiling for every new shape."""
    return zoo.load(folder, dtype=dtype, overrides={"num_hidden_layers": 2}, **options)


def peer_logits(peer):
    return peer(input_ids=torch.tensor(IDS).long(), use_cache=False).logits.detach().numpy()


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def image(source):
    return {"type": "image", "image": source}


def blank_clip(rows, columns, timestamps=None):
    count = 1 if timestamps is None else len(timestamps)
    frames = np.zeros((count, 32 * rows, 32 * columns, 3), np.uint8)
    return Clip(frames, timestamps and np.array(timestamps), timestamps and 2.0, "blank", count)


@pytest.mark.parametrize("query_rank", [None, 13])
def test_text_logits_and_greedy_tokens(text_only, query_rank):
    peer, _, model = text_only(query_rank)
    assert_close(model.logits(IDS), peer_logits(peer))
    expected = reference.greedy(peer, 8, input_ids=torch.tensor(IDS).long(), attention_mask=torch.ones(IDS.shape))
    assert model.generate(IDS[0], **GREEDY).token_ids == expected


@pytest.mark.parametrize("key", ["expert_swiglu_limit_list", "share_expert_swiglu_limit_list"])
def test_the_fixture_has_limits_that_bite(text_only, key):
    assert relative_error(peer_logits(ling.text_peer(**{key: None})), peer_logits(text_only(None).peer)) > 0.01


@pytest.mark.parametrize("more", [{}, {"mscale": 1.0, "mscale_all_dim": 0.7}])
def test_yarn_override_and_transformers_opens_what_we_save(text_only, more, tmp_path):
    _, folder, plain = text_only(None)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, **more}
    expected = peer_logits(ling.text_peer(rope_parameters=yarn | {"rope_theta": 300.0}))
    model = zoo.load(folder, dtype="float32", overrides={"rope_scaling": yarn})
    assert_close(model.logits(IDS), expected)
    assert relative_error(plain.logits(IDS), expected) > 1e-3

    dataclasses.replace(model, origin=None).save(tmp_path)
    opened, report = transformers.BailingHybridForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True, experts_implementation="eager", pad_token_id=None
    )
    assert not any(report.values())
    assert_close(peer_logits(opened), expected)


def test_the_spelling_that_transformers_saves(text_only):
    _, folder, model = text_only(13)
    resaved = zoo.load(folder / "resaved", dtype="float32")
    assert resaved.config == model.config
    assert jax.tree.all(jax.tree.map(np.array_equal, resaved.params, model.params))


def test_prefill_whole_in_chunks_and_token_by_token(text_only):
    model = two_layers(text_only(None).folder)
    empty, expected = model.init_cache(1, 256), model.logits(IDS)
    logits, whole = model.prefill(model.params, empty, IDS)
    assert_close(logits, expected[:, -1])
    assert [leaf.shape for leaf in whole.layers[1]] == [(1, 256, 22 + 16)]
    # Latent attention expands its keys for the longer chunks, and not for the shorter.
    for chunk_size in (75, 50):
        assert_close(model.prefill(model.params, empty, IDS, chunk_size=chunk_size)[1].layers, whole.layers)
    cache, steps = empty, []
    for token in IDS.T:
        logits, cache = model.decode_step(model.params, cache, token)
        steps.append(logits)
    assert_close(np.stack(steps, axis=1), expected)
    assert_close(cache.layers, whole.layers)


def test_left_padding_touches_no_state(text_only):
    model = two_layers(text_only(None).folder)
    alone_logits, alone = model.prefill(model.params, model.init_cache(1, 256), IDS[:, 5:])
    valid = np.arange(150) >= np.array([[5], [0], [150]])
    padded = Inputs.from_token_ids(np.repeat(IDS, 3, axis=0), valid)
    logits, cache = model.prefill(model.params, model.init_cache(3, 256), padded)
    assert_close(logits[:1], alone_logits)
    assert_close(cache.take_rows([0]).layers, alone.layers)
    assert not any(np.asarray(leaf)[2].any() for leaf in jax.tree.leaves(cache.layers))


def test_pixels_and_features(seeing):
    peer, model, photo = seeing.peer, zoo.load(seeing.folder, dtype="float32", only="vision"), picture(205, 110)
    pixels, grid = ling.IMAGE_PROCESSOR(images=[photo], return_tensors="np").values()
    patches = model.prepare_image(photo)
    assert patches.grid.tolist() == grid[0, 1:].tolist()
    # Theirs are ordered (channel, frame, y, x).
    expected = pixels.reshape(len(pixels), 3, -1).swapaxes(1, 2).reshape(pixels.shape)
    assert_close(patches.normalized()[patches.valid], expected, 1e-6)
    assert_close(model.encode_image(photo), peer.image_features(photo)[0].numpy())


def assert_same_run(seeing, messages, text, media):
    """Tokens, positions, logits and the greedy continuation. `media` holds the peer's features and grids."""
    peer, _, model = seeing
    features, grids = torch.cat([part for part, _ in media]), [grid for _, grids in media for grid in grids]
    ids = model.tokenizer.encode(f"{text}<|im_start|>assistant\n<think>\n\n</think>\n\n", control_tokens=True)
    ours = model.prepare(messages)
    assert ours.token_ids[0].tolist() == ids
    assert ours.positions[:, 0].tolist() == ling.centered_positions(ids, grids).tolist()
    generated = model.generate(messages, **GREEDY).token_ids
    expected = peer.logits(ids, features, grids, generated)
    assert_close(model.logits(ours)[0], expected[: len(ids)])
    assert generated == expected[len(ids) - 1 : -1].argmax(axis=-1).tolist()
    return ours


def block(kind, count):
    return f"<|vision_start|>{f'<|{kind}_pad|>' * count}<|vision_end|>"


def test_images_of_different_sizes_and_one_in_a_later_turn(seeing):
    thin, tall, small = picture(600, 30), picture(90, 170, seed=1), picture(20, 20, seed=2)
    messages = [
        user(image(thin), "Who?", image(tall), "And?"),
        {"role": "assistant", "content": "A pilot, next to a rocket."},
        user("Now: ", image(small)),
    ]
    text = (
        f"<|im_start|>user\n{block('image', 19)}\nWho?{block('image', 15)}\nAnd?<|im_end|>\n"
        "<|im_start|>assistant\nA pilot, next to a rocket.<|im_end|>\n"
        f"<|im_start|>user\nNow: {block('image', 4)}\n<|im_end|>\n"
    )
    ours = assert_same_run(seeing, messages, text, [seeing.peer.image_features(p) for p in (thin, tall, small)])
    assert ours.positions.min() < 0


def test_a_video_and_an_image(seeing):
    frames, photo = [picture(288, 160, seed) for seed in range(3)], picture(70, 100)
    messages = [user("Look: ", {"type": "video", "video": frames, "fps": 1}, "What?", image(photo))]
    video = f"<|video_start|><0.5 seconds>{block('video', 45)}<2.0 seconds>{block('video', 45)}<|video_end|>"
    text = f"<|im_start|>user\nLook: {video}What?{block('image', 6)}\n<|im_end|>\n"
    media = [seeing.peer.video_features([*frames, frames[-1]]), seeing.peer.image_features(photo)]
    assert_same_run(seeing, messages, text, media)
    assert_close(seeing.model.encode_video(frames, fps=1), media[0][0].reshape(2, 45, -1).numpy())


def test_a_conversation_equals_a_fresh_run(seeing):
    model = two_layers(seeing.folder)
    chat = model.chat(**GREEDY)
    chat.send("What is this?", images=[picture(170, 100)])
    second = chat.send("And this?", images=[picture(64, 96, seed=1)])
    assert second.cached_tokens > 15
    assert second.token_ids == model.generate(chat.messages[:-1], **GREEDY).token_ids


def numbers(text):
    return [int(word) for word in text.replace("|", "").split()]


def test_worked_example_of_an_image(seeing):
    inputs = seeing.model.prepare([1, 2, IMAGE_PAD], images=[picture(128, 96)])
    assert inputs.token_ids[0].tolist() == [1, 2, VISION_START, *[IMAGE_PAD] * 12, VISION_END, ord("\n")]
    assert inputs.positions[:, 0].tolist() == [
        numbers("0 1 2 | 3 3 3 3  3 3 3 3  3 3 3 3 | 4 5"),
        numbers("0 1 2 | 2 2 2 2  3 3 3 3  4 4 4 4 | 4 5"),
        numbers("0 1 2 | 2 3 4 5  2 3 4 5  2 3 4 5 | 4 5"),
    ]
    assert (inputs.advance.item(), inputs.advance.item() - inputs.token_ids.size) == (6, -11)
    strip = seeing.model.prepare([IMAGE_PAD], images=[picture(192, 32)])
    assert strip.positions[2, 0, 1:7].tolist() == [-1, 0, 1, 2, 3, 4]


def test_worked_example_of_a_video(seeing):
    clip = blank_clip(2, 3, [0, 0.4, 1, 1.4])
    items = ling3.centered_rule(seeing.model.config, clip, seeing.model.processor.sight.cut(seeing.model.config, clip))
    assert [item for item in items if isinstance(item, str)] == ["<0.2 seconds>", "<1.2 seconds>"]
    two_token_times = [part for item in items for part in ([1, 2] if isinstance(item, str) else [item])]
    prompt = build_prompt([ling.VIDEO_START, *two_token_times, ling.VIDEO_END], None)
    assert prompt.positions.tolist() == [
        numbers("0 1 2 3 | 4 4 4  4 4 4 | 5 6 7 8 | 9 9  9  9  9  9 | 10 11"),
        numbers("0 1 2 3 | 4 4 4  5 5 5 | 5 6 7 8 | 9 9  9 10 10 10 | 10 11"),
        numbers("0 1 2 3 | 3 4 5  3 4 5 | 5 6 7 8 | 8 9 10  8  9 10 | 10 11"),
    ]
    assert (prompt.advance, prompt.advance - len(prompt)) == (12, -10)


@pytest.mark.parametrize(
    "written",
    [
        [VIDEO_PAD],
        [VISION_START, VIDEO_PAD, VISION_END],
        [ling.VIDEO_START, VIDEO_PAD, ling.VIDEO_END],
        [ling.VIDEO_START, VISION_START, VIDEO_PAD, VISION_END, ling.VIDEO_END],
        [VISION_START, ling.VIDEO_START, VIDEO_PAD, ling.VIDEO_END, VISION_END],
    ],
)
def test_wrappers_that_a_template_writes_are_not_doubled(seeing, written):
    inputs = seeing.model.prepare([1, *written, *written, 2], videos=[blank_clip(1, 2, [1, 2])] * 2)
    video = [ling.VIDEO_START, *b"<1.5 seconds>", VISION_START, VIDEO_PAD, VIDEO_PAD, VISION_END, ling.VIDEO_END]
    assert inputs.token_ids[0].tolist() == [1, *video, *video, 2]


def test_without_a_tokenizer_images_work_and_videos_say_why_not(seeing):
    model = dataclasses.replace(seeing.model, processor=dataclasses.replace(seeing.model.processor, tokenizer=None))
    with pytest.warns(UserWarning, match="no tokenizer"):
        inputs = model.prepare([IMAGE_PAD, ord("\n")], images=[blank_clip(1, 2)])
    assert inputs.token_ids[0].tolist() == [VISION_START, IMAGE_PAD, IMAGE_PAD, VISION_END, ord("\n")]
    with pytest.raises(InputError, match=r"tokenizer that has <\|video_start\|>"):
        model.prepare([VIDEO_PAD], videos=[blank_clip(1, 2, [1, 2])])


def test_saving_gives_every_tensor_back(seeing, tmp_path):
    _, folder, model = seeing
    model.save(tmp_path / "same")
    original, saved = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "same"))
    assert {n: (t.shape, t.tobytes()) for n, t in saved.items()} == {
        n: (t.shape, t.tobytes()) for n, t in original.items()
    }
    dataclasses.replace(model, origin=None).save(tmp_path / "fresh")
    assert set(original) ^ set(load_file(tmp_path / "fresh" / "model.safetensors")) == {"model.layers.4.eh_proj.weight"}
    fresh = zoo.load(tmp_path / "fresh", dtype="float32")
    assert (fresh.config, fresh.processor.sight) == (model.config, model.processor.sight)


def test_only_layers_past_the_last_are_skipped(text_only):
    with pytest.raises(CheckpointError, match=r"unexpected tensors.*layers\.1\.attention\.q_a_"):
        zoo.load(text_only(13).folder, overrides={"q_lora_rank": None})


def test_gradients_equal_the_reference(text_only):
    model, peer = two_layers(text_only(13).folder), ling.text_peer(q_lora_rank=13)
    del peer.model.layers[2:]
    cotangent = np.random.default_rng(0).normal(size=(1, 150, 277))
    ours = jax.jit(jax.grad(lambda params: (model.logits_fn(params, IDS) * cotangent).sum()))(model.params)
    logits = peer.requires_grad_()(input_ids=torch.tensor(IDS).long(), use_cache=False).logits
    (logits * torch.tensor(cotangent)).sum().backward()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(ours))
    blocks, layers = ours["decoder"]["blocks"], peer.model.layers
    assert_close(ours["decoder"]["embedding"]["weight"], peer.model.embed_tokens.weight.grad.numpy())
    assert_close(blocks[0]["mixer"]["step_bias"], layers[0].self_attn.forget_gate.dt_bias.grad.numpy())
    assert_close(blocks[1]["feed_forward"]["router"]["weight"], layers[1].mlp.gate.weight.grad.numpy())


def test_int8_in_latent_attention_and_kda(seeing):
    model = two_layers(seeing.folder, quantize="int8")
    assert_close(model.logits(IDS[:, :9]), widened(model).logits(IDS[:, :9]))


def test_wrong_drafts_are_taken_back(seeing):
    assert_drafts_change_nothing(seeing.model)


def test_bfloat16(seeing):
    exact, model = two_layers(seeing.folder), two_layers(seeing.folder, "bfloat16")
    inputs = model.prepare("Describe it at some length, please. " * 3, images=[picture(205, 110)])
    logits, cache = model.prefill(model.params, model.init_cache(1, 256), inputs)
    assert (cache.layers[0].memory.dtype, cache.layers[1].entries.dtype) == (np.float32, jax.numpy.bfloat16)
    assert np.isfinite(logits).all()
    assert np.isfinite(model.decode_step(model.params, cache, IDS[:, 0])[0]).all()
    # Only the first layer: after it, rounding can flip a choice of experts.
    assert_close(cache.layers[0], exact.prefill(exact.params, exact.init_cache(1, 256), inputs)[1].layers[0], 0.03)


@pytest.mark.parametrize(
    ("name", "tensors", "parameters"),
    [("ling-3.0-tiny", 9283, 7_893_392_800), ("ling-3.0-flash-vl", 62_230 + 333, 124_848_460_496)],
)
def test_presets_have_the_published_totals(name, tensors, parameters):
    config = PRESETS[name]
    table = ling3.name_table(config, {})
    shapes = {name: entry.shape for name, entry in table.by_name().items()}
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (tensors, parameters)
    assert not table.problems(shapes)
    assert registry.read_config(registry.write_config(config)) == config


def test_the_flash_preset_has_the_published_limits():
    text = registry.write_config(PRESETS["ling-3.0-flash-vl"])["text_config"]
    assert text["expert_swiglu_limit_list"] == [0] * 35 + [4] * 7
    assert text["share_expert_swiglu_limit_list"] == [0] * 34 + [5] * 6 + [7] * 2


@pytest.mark.parametrize(
    "inner",
    [{"mrope_section": [2, 3, 3]}, {"rope_parameters": {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}}],
)
def test_sections_may_lie_in_the_text_config(seeing, inner):
    values = ling.PUBLISHED_SEEING | {"mrope_section": None, "text_config": TEXT | inner}
    assert registry.read_config(values) == seeing.model.config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kda_safe_gate": False}, "kda_safe_gate"),
        ({"no_kda_lora": False}, "no_kda_lora"),
        ({"kda_lower_bound": None}, "kda_lower_bound"),
        ({"kda_lower_bound": 5}, "below 0"),
        ({"num_kv_heads_for_linear_attn": 1}, "num_kv_heads_for_linear_attn"),
        ({"gated_attention_proj_granularity_type": "element_wise"}, "granularity"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"num_key_value_heads": 1}, "num_key_value_heads"),
        ({"score_function": "softmax"}, "score_function"),
        ({"num_shared_experts": 2}, "num_shared_experts"),
        ({"n_group": 4}, "4 equal groups"),
        ({"topk_group": 1}, "1 of 5 groups"),
        ({"layer_group_size": 3}, "layer_group_size"),
        ({"expert_swiglu_limit_list": [1, 2]}, "expert_swiglu_limit_list"),
        ({"norm_query_embeds": True}, "norm_query_embeds"),
        ({"use_interleaved_frame_timestamp": False}, "use_interleaved_frame_timestamp"),
        ({"mrope_section": [3, 3, 2]}, "mrope_section"),
        ({"vision_config": {"disable_merger_proj": False}}, "disable_merger_proj"),
    ],
)
def test_variants_that_are_not_implemented_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        registry.read_config(registry.apply_overrides(ling.PUBLISHED_SEEING, overrides))
