"""Packing, validation, the spellings of a row, streaming, and the log-probabilities under it all."""

import dataclasses
import functools
import tracemalloc

import jax
import numpy as np
import pytest
from flax import nnx

import zoo
from tests.research.support import LING_LIKE, drawn_on_host
from tests.support.compare import assert_close, compilations
from tests.support.tiny import DENSE, picture, token_ids
from tests.support.tokenizer import IM_END
from tests.support.training import chat, logged
from zoo.configs.decoder import BlockConfig, GatedConvConfig, MlpConfig
from zoo.inputs.prompt import build_prompt
from zoo.training import Batch, Example, chat_example, gradients, losses, micro_batches, partition
from zoo.training.dataset import Dataset
from zoo.training.lessons import Lessons, few_lengths
from zoo.training.recipe import Recipe

ROWS = [{"messages": chat("ab " * size, "X" * (1 + size % 5))} for size in (1, 30, 4, 9, 2, 17, 3)]


def assert_packing_changes_nothing(model, examples):
    at = functools.partial(jax.jit(functools.partial(gradients, model.config)), *partition(model.params))
    (packed,) = micro_batches(model.config, examples, 2, 1, together=3)
    (apart, expected), (found, metrics) = at(Batch.from_examples(model.config, examples)), at(packed)
    assert metrics.tokens == expected.tokens
    assert_close((found, metrics.loss, metrics.balance), (apart, expected.loss, expected.balance))


@pytest.mark.slow
def test_packed_examples_share_nothing_in_a_hybrid_with_pictures(hybrid):
    talks = [(chat("?", "one"), None), (chat("Look", "two"), picture(64, 64)), (chat("long " * 9, "3"), None)]
    examples = [chat_example(hybrid.processor, talk, images=image) for talk, image in [*talks, talks[1]]]
    assert_packing_changes_nothing(hybrid, examples)


def test_packed_examples_share_nothing_in_the_other_mixers():
    windowed = DENSE.decoder.blocks[1]
    windowed = dataclasses.replace(windowed, mixer=dataclasses.replace(windowed.mixer, head_dim=16))
    blocks = *LING_LIKE.decoder.blocks, windowed, BlockConfig(GatedConvConfig(12, 3), MlpConfig(8))
    model = drawn_on_host(dataclasses.replace(LING_LIKE, decoder=dataclasses.replace(LING_LIKE.decoder, blocks=blocks)))
    prompts = [build_prompt(token_ids(size, seed=size).tolist(), None) for size in (2, 70, 13, 1, 5)]
    assert_packing_changes_nothing(model, [Example(prompt, np.ones(len(prompt), bool)) for prompt in prompts])


def test_a_module_of_ones_own_is_not_trusted_to_pack(small, tmp_path):
    class Nothing(nnx.Module):
        def __call__(self, x, span, state, tap):
            return x, state

    module = small.module()
    module.decoder.blocks[0].mixer = Nothing()
    with pytest.raises(zoo.InputError, match=r"layer 0's mixer .* without pack"):
        zoo.finetune(small.with_module(module).with_lora(2), ROWS, tmp_path, pack=True)


def test_a_packed_run_has_the_losses_of_a_plain_one_and_reports_them(small, tmp_path):
    recipe, records = {"steps": 5, "batch_size": 4, "learning_rate": 0.01}, []
    zoo.finetune(small, ROWS[2::2], tmp_path / "plain", **recipe)
    options = {"validation": ROWS[3:], "validate_every": 2, "callback": records.append, "pack": True}
    trained = zoo.finetune(small, iter(ROWS[2::2]), tmp_path / "packed", **recipe, **options)
    assert_close(np.array(logged(tmp_path / "packed")), np.array(logged(tmp_path / "plain")))
    assert [record["loss"] for record in records] == logged(tmp_path / "packed")
    assert [record["step"] for record in records if "validation_loss" in record] == [2, 4, 5]
    held_out = Batch.from_examples(small.config, [chat_example(small.processor, row["messages"]) for row in ROWS[3:]])
    expected = jax.jit(functools.partial(losses, small.config))(trained.params, held_out).cross_entropy
    assert_close(logged(tmp_path / "packed", "validation_loss")[-1], expected)


@pytest.mark.parametrize("pack", [False, True])
def test_a_run_has_at_most_three_shapes(small, pack):
    rows = [{"text": "x" * size} for size in (3, 9, 20, 40, 70, 130, 300, 500, 900, 1500)]
    recipe = Recipe(epochs=8, batch_size=2, pack=pack)
    lessons = Lessons(small.config, None, Dataset(rows, small.processor, recipe), recipe)
    batches = [lessons.ahead(position)[0] for position in range(0, 80, 2)]
    assert len({batch.valid.shape for batch in batches}) == 3
    assert sum(batch.valid.sum() for batch in batches) == 8 * sum(len(row["text"]) + 1 for row in rows)
    assert few_lengths([10] * 50 + [20, 100, 500] + [200] * 20) == (16, 256, 512)


def test_alpaca_rows_and_plain_text(small):
    def example(row):
        return Dataset([row], small.processor, Recipe())[0][0]

    for row, asked in (({"input": "2 + 2"}, "Add.\n\n2 + 2"), ({"input": "", "text": "rendered"}, "Add.")):
        found, expected = (
            example({"instruction": "Add.", "output": "4", **row}),
            example({"messages": chat(asked, "4")}),
        )
        assert found.prompt.token_ids.tolist() == expected.prompt.token_ids.tolist()
        assert found.learnt.tolist() == expected.learnt.tolist()
    with pytest.warns(UserWarning, match='"input" is not read'):
        example({"prompt": "a", "input": "b", "completion": "c", "conversations": "a note"})
    with pytest.raises(zoo.InputError, match="has prompt, text"):
        example({"prompt": "a", "completion": None, "text": "b"})
    with pytest.warns(UserWarning, match="control token"):
        text = example({"text": "a <|im_end|> b"})
    assert text.prompt.token_ids.tolist() == [*small.tokenizer.encode("a <|im_end|> b"), IM_END] and text.learnt.all()
    for row, cause in (({"text": " "}, "something in it"), ({"text": "a", "system": "b"}, 'no place for "system"')):
        with pytest.raises(zoo.InputError, match=cause):
            example(row)


def test_rows_are_not_held_in_memory(small):
    rows = ({"text": f"row {index}", "note": "x" * 100_000 + str(index)} for index in range(300))
    tracemalloc.start()
    dataset = Dataset(rows, small.processor, Recipe())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6 and small.tokenizer.decode(dataset[217][0].prompt.token_ids) == "row 217"


def test_token_logprobs_with_a_picture_and_with_padding_anywhere(hybrid):
    def from_logits(inputs, ids):
        return np.take_along_axis(jax.nn.log_softmax(hybrid.logits(inputs))[:, :-1], ids[:, 1:, None], 2)[..., 0]

    inputs = hybrid.prepare("Look", images=[picture(64, 64)])
    assert_close(hybrid.token_logprobs_fn(hybrid.params, inputs), from_logits(inputs, inputs.token_ids))
    ids, valid = token_ids(1, 12), ~np.isin(np.arange(12), [0, 1, 5, 11])[None]
    found = np.asarray(hybrid.token_logprobs_fn(hybrid.params, zoo.Inputs.from_token_ids(ids, valid)))
    predicted = valid[:, 1:] & (np.arange(1, 12) > 2)
    assert_close(found[predicted], from_logits(ids[valid][None], ids[valid][None])[0])
    assert not found[~predicted].any()


def test_token_logprobs_have_a_gradient_and_compile_once(small):
    ids = token_ids(2, 9)

    def plain(params):
        return jax.numpy.take_along_axis(jax.nn.log_softmax(small.logits_fn(params, ids))[:, :-1], ids[:, 1:, None], 2)

    ours = jax.jit(jax.grad(lambda params, ids: small.token_logprobs_fn(params, ids).sum()))
    assert_close(ours(small.params, ids), jax.jit(jax.grad(lambda params: plain(params).sum()))(small.params))
    with compilations() as names:
        ours(small.params, ids[::-1])
    assert not names
