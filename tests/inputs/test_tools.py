"""Tools, tool calls and messages, as API clients and tables spell them."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import zoo
from tests.support.published import published_files
from tests.support.tiny import picture
from zoo.inputs.chat import ChatTemplate, read_chat_template
from zoo.inputs.processor import PromptOptions

TEMPLATES = ["tiny", "qwen3-0.6b", "qwen3.5-9b", "../published-next/ling-3.0-flash"]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {key: schema}}}}
    for name, key, schema in (("clock", "zone", {"type": "string"}), ("add", "terms", {"type": "array"}))
]
ARGUMENTS = [{"zone": "Zürich"}, {"terms": [1, 2]}]


def conversation(spell=lambda arguments: arguments):
    names = (tool["function"]["name"] for tool in TOOLS)
    calls = [
        {"type": "function", "function": {"name": n, "arguments": spell(a)}}
        for n, a in zip(names, ARGUMENTS, strict=True)
    ]
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    return [{"role": "user", "content": "Go."}, answer, {"role": "tool", "content": "Done."}]


def with_template(model, name):
    if name == "tiny":
        return model.processor
    return dataclasses.replace(model.processor, template=read_chat_template(published_files(name)))


def text_of(processor, messages, **options):
    return processor.tokenizer.decode(processor.prepare(messages, PromptOptions(**options)).token_ids)


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_as_json_text_give_the_tokens_of_the_dict(dense, name):
    processor = with_template(dense, name)
    expected = text_of(processor, conversation(), tools=TOOLS)
    assert "Zürich" in expected and text_of(processor, conversation(json.dumps), tools=TOOLS) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_nulls_of_an_arrow_table_do_not_reach_the_prompt(dense, name):
    table = pytest.importorskip("pyarrow").Table.from_pylist([{"messages": conversation(), "tools": TOOLS}])
    processor = with_template(dense, name)
    assert table.to_pylist()[0]["tools"] != TOOLS
    for row in (table.to_pylist()[0], table.to_pandas().iloc[0]):
        assert text_of(processor, row["messages"], tools=row["tools"]) == text_of(
            processor, conversation(), tools=TOOLS
        )


def test_a_null_that_is_meant_stays(dense):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    tools = [{"name": "clock", "parameters": {"properties": {"zone": optional}}}]
    messages = conversation(lambda _: {"zone": None})
    text = text_of(dense.processor, messages, tools=tools)
    assert '"default": null' in text and '{"zone": null}' in text


def test_openais_older_and_newer_spellings(dense):
    user, answer, result = conversation()
    answer = answer | {"tool_calls": answer["tool_calls"][:1]}
    older = {"role": "assistant", "content": None, "function_call": answer["tool_calls"][0]["function"]}
    newer = {"role": "user", "content": [{"type": "input_text", "text": "Go."}]}
    expected = text_of(dense.processor, [user, answer, result])
    assert text_of(dense.processor, [newer, older, result | {"role": "function"}]) == expected
    assert "No." in text_of(dense.processor, [user, {"role": "assistant", "content": None, "refusal": "No."}])


def test_what_a_template_has_no_place_for_is_an_error(dense):
    with pytest.raises(zoo.InputError, match=r"messages\[1\]: it has no place for its tool_calls"):
        text_of(with_template(dense, "qwen2.5-vl-3b-instruct"), conversation())


def test_a_turn_that_a_template_passes_over_is_an_error(dense):
    template = ChatTemplate("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    processor, user = dataclasses.replace(dense.processor, template=template), {"role": "user", "content": "Go."}
    with pytest.raises(zoo.InputError, match=r"would drop messages\[0\]"):
        text_of(processor, [{"role": "system", "content": "Be brief."}, user])
    with pytest.warns(UserWarning, match="does not read a message's name"):
        assert text_of(processor, [user | {"name": "Ada"}]) == "Go."


@pytest.mark.parametrize("key", ["image", "audio", "tools"])
def test_a_key_that_other_tools_read_beside_the_content_is_refused(hybrid, key):
    with pytest.raises(zoo.InputError, match=f"has the key '{key}'"):
        hybrid.prepare([{"role": "user", "content": "Go.", key: ["a"]}])


def test_a_column_of_paths_is_a_list_of_images(hybrid, tmp_path):
    paths = [str(tmp_path / f"{seed}.png") for seed in range(2)]
    for seed, path in enumerate(paths):
        Image.fromarray(picture(32, 32, seed)).save(path)
    columns = [np.array(paths, object), np.array(paths), pytest.importorskip("pandas").Series(paths)]
    expected = hybrid.processor.prepare("?", PromptOptions(), images=paths).fingerprints()
    for column in (*columns, [{"bytes": None, "path": path} for path in paths]):
        np.testing.assert_array_equal(
            hybrid.processor.prepare("?", PromptOptions(), images=column).fingerprints(), expected
        )


def test_a_template_that_reads_only_parts_gets_text_as_one(dense):
    template = ChatTemplate("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}")
    assert text_of(dataclasses.replace(dense.processor, template=template), "Go.") == "Go."
