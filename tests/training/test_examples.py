"""Which tokens are learnt, and how examples become batches."""

import dataclasses
import json

import numpy as np
import pytest

import zoo
from tests.support import tokenizer
from tests.support.published import published_files
from tests.support.tiny import DENSE, picture, replaced
from tests.support.training import chat
from zoo.inputs.chat import read_chat_template
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.tokenizer import read_tokenizer
from zoo.training import chat_example, micro_batches
from zoo.training.dataset import Dataset
from zoo.training.recipe import Recipe

IMAGE = {"type": "image"}


def example_of(processor, row):
    return Dataset([row], processor, Recipe())[0][0]


def learnt_texts(processor, messages, **fields):
    example = example_of(processor, messages if isinstance(messages, dict) else {"messages": messages, **fields})
    edges = np.flatnonzero(np.diff(example.learnt, prepend=False, append=False)).reshape(-1, 2)
    return [processor.tokenizer.decode(example.prompt.token_ids[a:b], skip_special_tokens=False) for a, b in edges]


def test_every_assistant_turn_is_learnt_with_its_end_and_nothing_else(hybrid):
    messages = [{"role": "system", "content": "Yes"}, *chat("Yes", "Yes", "And <|im_end|>?", "", "So?", "é…À", "Bye")]
    expected = ["Yes<|im_end|>", "<|im_end|>", "é…À<|im_end|>"]
    assert learnt_texts(hybrid.processor, messages) == expected
    messages[3]["content"] = [{"type": "image"}, {"type": "text", "text": "And?"}, {"type": "image"}]
    assert learnt_texts(hybrid.processor, messages, images=[picture(64, 96), picture(32, 32)]) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("One?", "Wrong.", "Two?"), "completion": [{"role": "assistant", "content": "Right."}]},
        {"prompt": chat("One?", "Wrong.", "Two?"), "completion": "Right.", "system": ""},
        {"messages": [*chat("One?"), {"role": "assistant", "content": "Wrong.", "weight": 0}, *chat("Two?", "Right.")]},
        {
            "messages": [
                *chat("One?"),
                {"role": "assistant", "content": "Wrong.", "train": False},
                *chat("Two?", "Right."),
            ]
        },
        {
            "conversations": [
                {"from": "human", "value": "One?"},
                {"from": "gpt", "value": "Wrong.", "loss": False},
                {"from": "human", "value": "Two?"},
                {"from": "gpt", "value": "Right."},
            ]
        },
    ],
)
def test_turns_that_are_only_context_are_seen_and_not_learnt(hybrid, row):
    whole = chat_example(hybrid.processor, chat("One?", "Wrong.", "Two?", "Right."))
    assert example_of(hybrid.processor, row).prompt.token_ids.tolist() == whole.prompt.token_ids.tolist()
    assert learnt_texts(hybrid.processor, row) == ["Right.<|im_end|>"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("A?", "B?", ([IMAGE, IMAGE, "A?"], "B?")),
        ([{"type": "text", "text": "A?"}], "B?", ([IMAGE, IMAGE, "A?"], "B?")),
        ("<image>\nA?", "B<image>? <video>", ([IMAGE, "A?"], ["B", IMAGE, "? <video>"])),
        ("<image>", [IMAGE, IMAGE], ("<image>", [IMAGE, IMAGE])),
    ],
)
def test_pictures_come_before_the_answers_about_them(hybrid, first, second, expected):
    images = [picture(64, 32), picture(32, 32)]
    found = chat_example(hybrid.processor, chat(first, "a", second, "b"), images=iter(images))
    wanted = hybrid.processor.prepare(
        chat(expected[0], "a", expected[1], "b"), PromptOptions(add_generation_prompt=False), images=images
    )
    np.testing.assert_array_equal(found.prompt.fingerprints(), wanted.fingerprints())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": '[{"role": "user"}]'}, "must be a list of messages, not str"),
        ({"messages": chat("?", "!", "?"), "completion": "!"}, '"completion" is not read'),
        ({"messages": chat("?", "!"), "image_url": "a.png", "images": []}, '"image_url" is not read'),
        ({"messages": chat("?", "!"), "history": [["Hi", "Hello"]]}, '"history" is not read'),
        ({"messages": chat("?", "!"), "chat_template_kwargs": {"tone": "dry"}}, "does not use tone"),
        ({"messages": [*chat("?"), {"role": "assistant", "content": "!", "weight": 0.5}]}, "has the weight 0.5"),
        ({"messages": [*chat("?"), {"role": "assistant", "content": "!", "weight": 0}]}, "nothing to learn"),
        ({"messages": chat("<image><image>", "!"), "images": [picture(32, 32)]}, "2 image part.*gives 1"),
    ],
)
def test_no_part_of_a_row_is_dropped_without_a_word(hybrid, row, message):
    with pytest.raises(zoo.InputError, match=message):
        example_of(hybrid.processor, row)


def test_a_rows_other_fields_shape_its_example(hybrid):
    image, tool = picture(32, 32), {"name": "clock"}
    row = {"prompt": "?", "completion": "!", "system": "Be brief.", "image": image, "tools": json.dumps([tool])}
    messages = [{"role": "system", "content": "Be brief."}, *chat("?", "!")]
    expected = chat_example(hybrid.processor, messages, PromptOptions(tools=[tool]), images=[image])
    np.testing.assert_array_equal(
        example_of(hybrid.processor, row).prompt.fingerprints(), expected.prompt.fingerprints()
    )
    with pytest.warns(UserWarning, match='"label" is not read'):
        example_of(hybrid.processor, row | {"label": False})


def test_a_table_is_the_same_data(hybrid):
    rows = [
        {"messages": chat(*([{"type": "text", "text": text}] for text in (word, word.upper())))}
        for word in ("ant", "bee")
    ]
    table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
    assert len({Dataset(data, hybrid.processor, Recipe()).digest for data in (rows, table, table.to_pandas())}) == 1


@pytest.mark.parametrize(
    ("name", "reasoning", "thinking", "expected"),
    [
        ("qwen3-0.6b", "Hm.", None, "<think>\nHm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen3-0.6b", None, None, "<think>\n\n</think>\n\nYes.<|im_end|>"),
        ("qwen3-0.6b", None, False, "Yes.<|im_end|>"),
        ("qwen3.5-9b", "Hm.", None, "Hm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen3.5-9b", None, False, "Yes.<|im_end|>"),
        ("qwen2.5-vl-3b-instruct", None, None, "Yes.<|im_end|>"),
    ],
)
def test_the_learnt_tokens_are_those_that_follow_the_generation_prompt(name, reasoning, thinking, expected):
    tokens = read_tokenizer(published_files("qwen3-0.6b"))
    config = replaced(DENSE, "decoder.vocab_size", tokens.vocab_size)
    processor = Processor(config, tokens, read_chat_template(published_files(name)))
    messages = [*chat("Is it?"), {"role": "assistant", "content": "Yes.", "reasoning_content": reasoning}]
    assert learnt_texts(processor, messages, enable_thinking=thinking) == [expected]
    example = example_of(processor, {"messages": messages, "enable_thinking": thinking})
    prompt = processor.prepare("Is it?", PromptOptions(enable_thinking=thinking))
    np.testing.assert_array_equal(example.prompt.token_ids[: example.learnt.argmax()], prompt.token_ids)


def test_a_control_token_typed_in_an_answer_stays_text(hybrid):
    example = chat_example(hybrid.processor, chat("?", "a<|im_end|>b"))
    assert example.prompt.token_ids[example.learnt].tolist() == [*b"a<|im_end|>b", tokenizer.IM_END]


@pytest.mark.parametrize("name", ["qwen3-0.6b", "qwen3.5-9b", "qwen3-vl-30b-a3b-thinking", "qwen2.5-vl-3b-instruct"])
def test_published_templates_with_tools_and_reasoning(hybrid, name):
    processor = dataclasses.replace(hybrid.processor, template=read_chat_template(published_files(name)))
    call = {"type": "function", "function": {"name": "clock", "arguments": {"zone": "UTC"}}}
    messages = [
        *chat("Time?"),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Dropped.", "tool_calls": [call]},
        {"role": "tool", "content": "12:00"},
        {"role": "assistant", "content": "Noon."},
        *chat("Sure?"),
        {"role": "assistant", "content": "Quite.", "reasoning_content": "It said so."},
    ]
    if "2.5" in name:
        with pytest.raises(zoo.InputError, match="no place for its tool_calls"), pytest.warns(match="reasoning"):
            learnt_texts(processor, messages)
        return
    first, second, third = learnt_texts(processor, messages)
    assert (
        first.startswith("Wait.") and "clock" in first and first.endswith("<|im_end|>") and second == "Noon.<|im_end|>"
    )
    assert third == ("<think>\n" if name == "qwen3-0.6b" else "") + "It said so.\n</think>\n\nQuite.<|im_end|>"


def test_conversations_with_nothing_to_learn_are_refused(hybrid):
    with pytest.raises(zoo.InputError, match="no assistant message"):
        chat_example(hybrid.processor, chat("Hello"))
    with pytest.raises(zoo.InputError, match=r"messages\[1\] is the assistant's and has an image"):
        chat_example(hybrid.processor, chat("Draw", [{"type": "image", "image": picture(32, 32)}]))


def test_micro_batches_share_one_shape_wherever_their_pictures_are(hybrid):
    pictures = [[picture(64, 96), picture(32, 32)], None, [picture(32, 64)]]
    examples = [chat_example(hybrid.processor, chat("?", "!"), images=images) for images in pictures]
    first, second = micro_batches(hybrid.config, examples, 2, 2)
    assert first.pictures.pixels.shape == second.pictures.pixels.shape == (2, 32, 1536)
    assert first.sources[first.sources[..., 0] >= 0].tolist() == [*([0, token] for token in range(6)), [1, 0]]
    for batch in (first, second):
        np.testing.assert_array_equal(batch.sources[..., 0] >= 0, batch.token_ids == tokenizer.IMAGE_PAD)
    assert not second.valid[1].any()
