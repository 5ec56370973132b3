import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close, compilations
from tests.support.script import saying
from tests.support.tiny import DENSE, HYBRID, VOCAB, edit_json, picture, token_ids, write_checkpoint
from tests.support.tokenizer import END_OF_TEXT, END_THINK, IM_END, IMAGE_PAD, THINK
from zoo.engine import room
from zoo.engine.settings import read_defaults
from zoo.inputs.chat import read_chat_template

DRAWN = {"temperature": 1.0, "max_new_tokens": 12, "ignore_eos": True}
SPEECH = saying("好🙂 ď. End", IM_END, "more", END_OF_TEXT, "!")


def test_greedy_tokens_and_logprobs_follow_the_logits(hybrid):
    ids = token_ids(20).tolist()
    reply = hybrid.generate(ids, max_new_tokens=80, ignore_eos=True, logprobs=3)
    logprobs = np.asarray(jax.nn.log_softmax(hybrid.logits(ids + reply.token_ids)[0, 19:-1]))
    assert reply.token_ids == logprobs.argmax(-1).tolist()
    assert_close(np.array(reply.logprobs), logprobs.max(-1))
    assert [list(top) for top in reply.top_logprobs] == np.argsort(-logprobs)[:, :3].tolist()
    assert (reply.prompt_tokens, reply.new_tokens, reply.finish_reason) == (20, 80, "length")
    assert reply.tokens_per_second == 79 / reply.decode_seconds and reply.prefill_tokens_per_second > 0


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 5, "top_k": 30, "repetition_penalty": 1.3}])
def test_a_row_does_not_depend_on_its_batch(hybrid, options):
    prompts, images = ["Hi", "A longer question " * 3, "What is this?"], [None, None, [picture(100, 70)]]
    options = DRAWN | options
    alone = [hybrid.generate(p, images=i, **options).token_ids for p, i in zip(prompts, images, strict=True)]
    assert [reply.token_ids for reply in hybrid.generate_batch(prompts, images=images, **options)] == alone
    reverse = hybrid.generate_batch(prompts[::-1], images=images[::-1], batch_size=1, **options)
    assert [reply.token_ids for reply in reverse] == alone[::-1]


def test_pictures_of_one_size_are_different_prompts(hybrid):
    images = [picture(64, 64, seed) for seed in range(3)]
    there, back = (hybrid.generate_batch(["Hi"] * 3, images=order, **DRAWN, seed=0) for order in (images, images[::-1]))
    assert [reply.token_ids for reply in there] == [reply.token_ids for reply in back[::-1]]


def test_a_processor_is_never_stale_and_compiles_once(dense):
    @dataclasses.dataclass
    class Prefer:
        bias: np.ndarray
        scale: float = 1.0

        def __call__(self, logits, history):
            return self.scale * (logits + self.bias)

    def reply(processor):
        return dense.generate("Hi", logits_processor=processor, max_new_tokens=3).token_ids

    prefer = Prefer(100 * np.eye(VOCAB, dtype=np.float32)[65])
    assert reply(prefer) == [65] * 3
    with compilations() as names:
        prefer.bias = np.roll(prefer.bias, 1)
        assert reply(prefer) == reply(dataclasses.replace(prefer)) == [66] * 3
    assert names == []
    prefer.scale = -1.0
    assert 66 not in reply(prefer)
    for token in (67, 68):
        assert reply(jax.jit(lambda logits, _, t=token: logits + 100 * np.eye(VOCAB)[t])) == [token] * 3


@pytest.mark.parametrize(("opening", "always"), [("<think>\n", True), ("", False)])
def test_a_template_without_a_thinking_switch(dense, opening, always):
    template = read_chat_template({"chat_template.jinja": f"{{{{ messages[0].content }}}}{opening}".encode()})
    model = dataclasses.replace(dense, processor=dataclasses.replace(dense.processor, template=template))
    assert (THINK in model.prepare("Hi", enable_thinking=always).token_ids) == always
    with pytest.raises(zoo.InputError, match="no enable_thinking switch"):
        model.prepare("Hi", enable_thinking=not always)


def test_a_placeholder_without_its_picture(hybrid):
    with pytest.raises(zoo.InputError, match=r"1 image placeholders .* for 0 images"):
        hybrid.generate([1, IMAGE_PAD, 2])


def test_rows_of_a_batch_end_separately(dense):
    prompts = ["a", "bb", "ccc"]
    free = [reply.token_ids for reply in dense.generate_batch(prompts, **DRAWN, seed=0)]
    stop = free[0][3]
    replies = dense.generate_batch(prompts, **DRAWN, seed=0, stop_token_ids=[stop])
    assert [r.token_ids for r in replies] == [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in free]
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}
    assert dense.generate_batch([]) == []


def test_seeds(dense):
    first, again, other, fresh, afresh = (dense.generate("a", **DRAWN, seed=s).token_ids for s in (1, 1, 2, None, None))
    assert first == again != other and fresh != afresh
    repeats = [tuple(reply.token_ids) for reply in dense.generate_batch(["a"] * 3, **DRAWN, seed=1)]
    assert len(set(repeats)) == 3 and list(repeats[0]) == first


def test_presence_penalty_counts_the_reply_only(dense):
    every_token = list(range(VOCAB))
    reply = dense.generate(every_token, max_new_tokens=60, ignore_eos=True, presence_penalty=100)
    assert len(set(reply.token_ids)) == 60
    assert reply.token_ids[0] == dense.logits(every_token, positions=-1).argmax()


def test_threads_share_a_model(dense):
    def ask(number):
        return dense.generate(str(number), **DRAWN, seed=number).token_ids

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, range(6))) == [ask(number) for number in range(6)]


@pytest.mark.parametrize("generation_config", [True, False])
def test_either_end_token_stops_a_reply(tmp_path, generation_config):
    folder = write_checkpoint(DENSE, tmp_path / "model")
    edit_json(folder / "config.json", eos_token_id=END_OF_TEXT)
    if generation_config:
        edit_json(folder / "generation_config.json", eos_token_id=END_OF_TEXT)
    model = zoo.load(folder)
    assert set(model.stop_token_ids) == {END_OF_TEXT, IM_END}
    for end in (END_OF_TEXT, IM_END):
        reply = model.generate("Hi", logits_processor=saying("ok", end, "more"), max_new_tokens=3)
        assert (reply.text, reply.token_ids, reply.finish_reason) == ("ok", [*b"ok", end], "stop")
    assert model.generate("Hi", logits_processor=saying("ok", end, "more"), max_new_tokens=2).finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "好🙂 ď. End", "stop"),
        ({"max_new_tokens": 5}, "好\ufffd", "length"),
        ({"stop": ". E"}, "好🙂 ď", "stop"),
        ({"stop": ["Ends", "x"]}, "好🙂 ď. End", "stop"),
        ({"stop_token_ids": [ord(".")]}, "好🙂 ď", "stop"),
        ({"ignore_eos": True, "max_new_tokens": 23}, "好🙂 ď. Endmore!!", "length"),
    ],
)
def test_stops_and_streams(dense, options, text, reason):
    options = {"logits_processor": SPEECH, "max_new_tokens": 30} | options
    reply, stream = dense.generate("Hi", **options), dense.stream("Hi", **options)
    pieces = list(stream)
    assert (reply.text, reply.finish_reason) == ("".join(pieces), stream.reply.finish_reason) == (text, reason)
    assert pieces[0] == "好" and stream.reply.token_ids == reply.token_ids


def test_reasoning_is_kept_apart(dense):
    options = {"logits_processor": saying("Hmm.\n", END_THINK, "\n\nYes.", IM_END), "enable_thinking": True}
    reply = dense.generate("Is it?", **options, max_new_tokens=30)
    assert (reply.reasoning, reply.text) == ("Hmm.", "Yes.")
    pieces = dense.stream("Is it?", **options, max_new_tokens=30).pieces()
    assert "".join(piece.text for piece in pieces if piece.reasoning) == "Hmm."
    assert THINK in dense.prepare("Is it?", enable_thinking=True).token_ids[0, -2:]


def test_tools_raw_prompts_and_continuation(dense):
    def rendered(*args, **options):
        return dense.tokenizer.decode(dense.prepare(*args, **options).token_ids[0], skip_special_tokens=False)

    assert '"name": "clock"' in rendered("Time?", tools=[{"type": "function", "function": {"name": "clock"}}])
    assert rendered("Once upon", raw=True) == "Once upon"
    turns = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "1, 2,"}]
    assert rendered(turns, continue_final_message=True).endswith("1, 2,")


def test_control_tokens_in_a_question_stay_text(hybrid):
    question, images = "What do <|image_pad|> and <|im_end|> mean?", [picture(64, 64)]
    ids = hybrid.prepare(question, images=images).token_ids[0].tolist()
    assert (ids.count(IMAGE_PAD), ids.count(IM_END)) == (4, 1)
    assert question in hybrid.tokenizer.decode(ids)
    assert hybrid.prepare("<|im_end|>", control_tokens=True).token_ids[0].tolist().count(IM_END) == 2
    with pytest.raises(zoo.InputError, match=r"2 image placeholders .* for 1 images"):
        hybrid.prepare(question, images=images, control_tokens=True)


def test_the_cache_grows_during_a_long_reply(hybrid, monkeypatch):
    ids = token_ids(250)
    expected = hybrid.generate(ids, **DRAWN, seed=0).token_ids
    monkeypatch.setattr("zoo.engine.request.RESERVED_TOKENS", 1)
    monkeypatch.setattr(room, "_LONE_CAPACITY", 1)
    assert hybrid.generate(ids, **DRAWN, seed=0).token_ids == expected


def test_a_reply_ends_with_the_context():
    model = zoo.random(dataclasses.replace(DENSE, decoder=dataclasses.replace(DENSE.decoder, context_length=20)))
    reply = model.generate(token_ids(15), max_new_tokens=100)
    assert (reply.new_tokens, reply.finish_reason, reply.text) == (5, "length", "")
    for length in (20, 21):
        with pytest.raises(zoo.CapacityError, match=f"{length} tokens"):
            model.generate(token_ids(length))
    with pytest.raises(zoo.InputError, match="no tokenizer"):
        model.generate("Hi")


@pytest.mark.slow
def test_compilations_are_bounded_by_buckets(hybrid):
    rng = np.random.default_rng(0)
    rows = [
        ("x" * rng.integers(1, 90), [picture(*rng.integers(32, 200, 2)) for _ in range(rng.integers(3))])
        for _ in range(50)
    ]

    def job(seed):
        with compilations() as names:
            for index, (text, images) in enumerate(rows):
                settings = {
                    "temperature": (index + seed) / 50,
                    "top_k": index,
                    "max_new_tokens": 2 + (index + seed) % 9,
                }
                hybrid.generate(text, images=images, seed=seed, **settings)
        return names

    jax.clear_caches()
    first = job(seed=0)
    assert first.count("jit(burst)") == first.count("jit(encode)") == 1
    # Four lengths at most, each with a program for both kinds of layer and a few small ones.
    assert first.count("jit(_apply_block)") <= 8 and len(first) <= 45
    assert job(seed=1) == []


@pytest.mark.parametrize("weight", [("decoder", "blocks", 1, "feed_forward", "shared"), ("tower", "blocks", 1, "mlp")])
def test_float16_overflow_is_an_error_that_names_the_remedy(weight):
    def scaled(dtype):
        model = zoo.random(HYBRID, dtype=dtype)
        params = jax.tree_util.tree_map_with_path(
            lambda path, w: w * 1000 if tuple(step.key for step in path[: len(weight)]) == weight else w, model.params
        )
        return dataclasses.replace(model, params=params)

    prompt = {"prompt": [1, IMAGE_PAD, 2], "images": [picture(64, 64)]}
    model = scaled("float16")
    for call in (lambda: model.generate(**prompt, max_new_tokens=1), lambda: model.logits(model.prepare(**prompt))):
        with pytest.raises(zoo.NumericsError, match=r'float16.*"bfloat16"'):
            call()
    assert scaled("float32").generate(**prompt, max_new_tokens=1).new_tokens == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"do_sample": True}, "temperature"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"stop": [""]}, "not empty"),
        ({"stop_token_ids": [VOCAB]}, f"token id {VOCAB}"),
        ({"template_options": {"enable_thinkng": True}}, "did you mean enable_thinking"),
        ({"images": ["cat.png"]}, "cat.png was given to a qwen3 model that has no vision tower"),
        ({"logits_processor": lambda logits, history: logits[0]}, "must return an array of shape"),
        ({"logits_processor": lambda logits, history: logits - jnp.inf}, "ruled out every token"),
        ({"logits_processor": lambda logits, history: np.asarray(logits)}, "must be jittable"),
    ],
)
def test_bad_options(dense, options, message):
    with pytest.raises(zoo.InputError, match=message):
        dense.generate("Hi", **{"max_new_tokens": 1} | options)


def test_a_bad_row_is_named(dense):
    with pytest.raises(zoo.InputError, match="prompt 1: token id 9999"):
        dense.generate_batch(["Hi", [9999]])


def test_generation_defaults():
    def defaults(**values):
        return read_defaults({"generation_config.json": json.dumps(values).encode()}, None)

    drawn = defaults(do_sample=True, temperature=0.6, top_p=0.9, eos_token_id=[3, 4], max_new_tokens=7)
    assert (drawn.temperature, drawn.top_k, drawn.top_p, drawn.max_new_tokens) == (0.6, 50, 0.9, 7)
    assert drawn.eos_token_ids == (3, 4)
    assert defaults(temperature=0.6).temperature == 0
    with pytest.warns(UserWarning, match="num_beams"):
        defaults(num_beams=4)
    assert defaults(max_new_tokens=16.0, top_k=3.0, eos_token_id=4.0) == defaults(
        max_new_tokens=16, top_k=3, eos_token_id=4
    )
    with pytest.raises(zoo.ConfigError, match=r"generation_config\.json: top_p"):
        defaults(top_p=7)
