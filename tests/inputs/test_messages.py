import copy
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from zoo.errors import InputError
from zoo.inputs.messages import MediaPart, read_messages

IMAGE, VIDEO = {"type": "image"}, {"type": "video"}


def text(value):
    return {"type": "text", "text": value}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def test_text_becomes_string_content():
    expected = ([{"role": "user", "content": "ab"}], [])
    assert read_messages("ab") == expected
    assert read_messages([user(text("a"), text("b"))], images=[]) == expected


def test_media_arguments_go_before_the_last_user_text():
    history = [
        {"role": "user", "content": "a"},
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": "c"},
    ]
    messages, media = read_messages(history, images=iter(["1", "2"]), videos="3")
    assert messages == [history[0], user(IMAGE, IMAGE, VIDEO, text("b")), history[2]]
    assert media == [MediaPart("image", "1"), MediaPart("image", "2"), MediaPart("video", "3")]


@pytest.mark.parametrize(
    "source", ["a.png", Path("a.png"), b"png", io.BytesIO(b"a\nb"), Image.new("RGB", (2, 2)), np.zeros((4, 4, 3))]
)
def test_a_lone_source_counts_as_one(source):
    _, [part] = read_messages("a", images=source)
    assert part.source is source


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "image", "image": "a", "max_pixels": 9}, MediaPart("image", "a", {"max_pixels": 9})),
        ({"type": "image", "url": "a", "text": None}, MediaPart("image", "a")),
        ({"type": "image", "path": "a"}, MediaPart("image", "a")),
        ({"type": "image", "base64": "YQ=="}, MediaPart("image", "data:;base64,YQ==")),
        ({"type": "image_url", "image_url": {"url": "a", "detail": "low"}}, MediaPart("image", "a")),
        ({"type": "image_url", "image_url": "a"}, MediaPart("image", "a")),
        ({"image": "a"}, MediaPart("image", "a")),
        ({"type": "video", "video": ["a", "b"], "fps": 2}, MediaPart("video", ["a", "b"], {"fps": 2})),
        ({"type": "video", "path": "a"}, MediaPart("video", "a")),
    ],
)
def test_spellings_of_a_media_part(part, expected):
    assert read_messages([user(part)]) == ([user({"type": expected.kind})], [expected])


def test_placeholders_fill_in_order_and_the_input_is_untouched():
    prompt = [user(VIDEO | {"fps": 1}, IMAGE, text("a")), user(IMAGE | {"url": "inline"}, IMAGE)]
    before = copy.deepcopy(prompt)
    _, media = read_messages(prompt, images=["first", "second"], videos=["clip"])
    assert [part.source for part in media] == ["clip", "first", "inline", "second"]
    assert media[0].options == {"fps": 1}
    assert prompt == before


def test_tool_turns_pass_through():
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"name": "f", "arguments": {}}],
        "reasoning_content": "why",
    }
    result = {"role": "tool", "content": "3", "tool_call_id": "1"}
    messages, _ = read_messages([{"role": "developer", "content": "a"}, call, result])
    assert messages == [{"role": "system", "content": "a"}, call | {"content": ""}, result]


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        (None, {}, "not NoneType"),
        (user(), {}, "not dict"),
        ([], {}, "empty"),
        (["hello"], {}, r"messages\[0\] must be a dict"),
        ([{"role": "usr", "content": "a"}], {}, "role 'usr'"),
        ([{"role": "user", "contents": "a"}], {}, "no content"),
        ([{"role": "user", "content": 3}], {}, "content must be"),
        ([{"role": "user", "content": "a", "images": ["b"]}], {}, "pass images="),
        ([user(text("a"), {"type": "file"})], {}, r"content\[1\] has the type 'file'"),
        ([user(text(3))], {}, "text must be a string"),
        ([user(IMAGE | {"url": "a", "path": "b"})], {}, "url and path"),
        ([user({"type": "image_url", "image_url": {}})], {}, "has no url"),
        ([user(IMAGE)], {}, "1 image part.* gives 0"),
        ([user(VIDEO)], {"videos": ["a", "b"]}, "1 video part.* gives 2"),
        ("a", {"images": [None]}, r"images\[0\] is None"),
        ([{"role": "system", "content": "a"}], {"images": "a"}, "no user message"),
    ],
)
def test_bad_prompts_are_explained(prompt, arguments, message):
    with pytest.raises(InputError, match=message):
        read_messages(prompt, **arguments)
