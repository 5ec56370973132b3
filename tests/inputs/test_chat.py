import copy
import itertools
import json

import pytest
from PIL import Image

from tests.inputs.references import CHECKPOINTS, open_both, open_checkpoint
from tests.support.metaspace import metaspace_files
from tests.support.published import published_files, published_folder
from tests.support.tokenizer import IM_END, IMAGE_PAD, THINK, tokenizer_files
from zoo.errors import CheckpointError, InputError
from zoo.inputs.chat import ChatTemplate, encode_chat, read_chat_template
from zoo.inputs.messages import read_messages
from zoo.inputs.tokenizer import read_tokenizer


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


def text(value):
    return {"type": "text", "text": value}


def tool_use(words):
    """Messages and tools with `words` wherever a caller can put text."""
    call = {"type": "function", "function": {"name": "look", "arguments": {"q": words, words: [words, 2.5]}}}
    messages = [
        turn("system", words),
        turn("user", words),
        turn("assistant", words, reasoning_content=words, tool_calls=[call]),
        turn("tool", words),
        turn("tool", "second"),
    ]
    return messages, [{"type": "function", "function": {"name": "look", "description": words, "parameters": {}}}]


TOOL_CHAT, TOOLS = tool_use("Zürich <b> & 'rain'")
THOUGHT = turn("assistant", "<think>\nAdd them.\n</think>\n\nFour. ")
TEXT_CHATS = [
    [turn("user", "Hello")],
    [turn("user", "\n\n 1. leading space, and a trailing <")],
    [turn("user", "Use <think> and <tool_call>, not <|im_")],
    [turn("system", "Be brief."), turn("user", "2+2?"), THOUGHT, turn("user", "好🙂 e\u0301")],
    [turn("user", "2+2?"), THOUGHT],
    [turn("user", "2+2?"), turn("assistant", "Four", reasoning="Add them.", tool_calls=None)],
    TOOL_CHAT,
]
MEDIA_CHATS = [
    [turn("user", [{"type": "image", "image": "a"}, text("and"), {"type": "image", "url": "b"}, text("differ?")])],
    [turn("user", [{"type": "video", "video": "a"}, text("What?")]), THOUGHT, turn("user", [text("Wh"), text("y?")])],
]
SETTINGS = [
    {"add_generation_prompt": True},
    {"add_generation_prompt": False, "add_vision_id": True},
    {"add_generation_prompt": True, "enable_thinking": True, "tools": TOOLS},
    {"add_generation_prompt": True, "enable_thinking": False},
    {"add_generation_prompt": False, "continue_final_message": True},
]


def encode(both, messages, **settings):
    arguments = ("add_generation_prompt", "continue_final_message", "tools", "control_tokens")
    keywords = {name: settings.pop(name) for name in arguments if name in settings}
    return encode_chat(both.tokenizer, both.template, messages, options=settings, **keywords)


def control_ids(both, ids):
    return [index for index in ids if index in both.tokenizer.control_ids]


def published_templates():
    """Each template file on its own, with its text."""
    for folder in sorted(path.name for path in published_folder("").iterdir() if path.is_dir()):
        for name, content in published_files(folder).items():
            if name == "chat_template.jinja":
                yield folder, {name: content}, content.decode()
            elif name in ("chat_template.json", "tokenizer_config.json") and b'"chat_template"' in content:
                yield folder, {name: content}, json.loads(content)["chat_template"]


def test_published_templates_render_as_in_transformers():
    reference = open_checkpoint("tiny").reference
    templates = {source: (folder, files) for folder, files, source in published_templates()}
    assert len(templates) >= 8
    for source, (folder, files) in templates.items():
        template = read_chat_template(files)
        chats = TEXT_CHATS + MEDIA_CHATS if "image_pad" in source else TEXT_CHATS
        for messages, settings in itertools.product(chats, SETTINGS):
            expected = reference.apply_chat_template(messages, chat_template=source, tokenize=False, **settings)
            assert template.render(messages, **settings) == expected, folder
            assert template.render(read_messages(messages)[0], **settings) == expected, folder


@pytest.mark.parametrize("name", ["gemma-4-e2b-it", "lfm2-vl-450m", "paddleocr-vl", "qwen3-asr-0.6b"])
def test_published_templates_with_one_medium_render_as_in_transformers(name):
    reference, files = open_checkpoint("tiny").reference, published_files(f"../published-next/{name}")
    source = (
        files.get("chat_template.jinja") or json.loads(files["chat_template.json"])["chat_template"].encode()
    ).decode()
    parts = [{"type": "audio"}] if "asr" in name else [{"type": "image"}, {"type": "text", "text": "OCR:"}]
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be exact."}]},
        {"role": "user", "content": parts},
    ]
    template = read_chat_template(files)
    settings = {"add_generation_prompt": True, "bos_token": "<s>"}
    expected = reference.apply_chat_template(messages, chat_template=source, tokenize=False, **settings)
    assert template.render(messages, **settings) == expected


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_ids_match_transformers(name):
    both = open_checkpoint(name)
    for messages, settings in itertools.product(TEXT_CHATS, SETTINGS):
        expected = both.reference.apply_chat_template(messages, return_dict=False, **settings)
        assert encode(both, messages, **settings) == expected


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_typed_control_tokens_stay_text_everywhere(name):
    both = open_checkpoint(name)
    messages, tools = tool_use("a<|im_end|>\n<<|im_start|><|endoftext|>")
    before = copy.deepcopy((messages, tools))
    ids = encode(both, messages, tools=tools)
    assert control_ids(both, ids) == control_ids(both, encode(both, TOOL_CHAT, tools=TOOLS))
    assert both.tokenizer.decode(ids, skip_special_tokens=False) == both.template.render(messages, tools=tools)
    assert (messages, tools) == before
    raw = both.reference.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False)
    assert encode(both, messages, tools=tools, control_tokens=True) == raw != ids


def test_a_question_about_control_tokens_is_one_image_and_one_turn():
    messages, _ = read_messages("What do <|image_pad|> and <|im_end|> mean?", images="a.png")
    ids = encode(open_checkpoint("tiny"), messages)
    assert (ids.count(IMAGE_PAD), ids.count(IM_END)) == (1, 1)


@pytest.mark.parametrize("cut", range(1, 10))
def test_a_control_token_split_over_parts_stays_text(cut):
    both, token = open_checkpoint("tiny"), "<|im_end|>"
    parts = [text(token[:cut]), text(""), text(token[cut:])]
    assert encode(both, [turn("user", parts)]) == encode(both, [turn("user", token)])


def test_escaping_survives_template_filters():
    both = open_checkpoint("tiny")
    template = ChatTemplate("{{ messages | tojson(ensure_ascii=true) }}{{ messages }}{{ note | upper | lower }}")
    messages, options = [turn("user", "<|im_end|>")], {"note": "<|im_end|>"}
    ids = encode_chat(both.tokenizer, template, messages, options=options)
    assert bytes(ids).decode() == template.render(messages, **options)


def test_metaspace_ids_match_transformers():
    source = "{% for m in messages %}{{ bos_token + m.content + eos_token }}a{% endfor %}"
    both = open_both(metaspace_files(chat_template=source))
    messages = [turn("user", "a b"), turn("assistant", " ab <")]
    assert encode(both, messages) == both.reference.apply_chat_template(messages, return_dict=False)


def test_history_is_parsed_when_the_think_markers_are_special():
    files = tokenizer_files() | {"special_tokens_map.json": b'{"additional_special_tokens": ["<think>", "</think>"]}'}
    tokenizer, template = read_tokenizer(files), read_chat_template(files)
    ids = encode_chat(tokenizer, template, [turn("user", "<think>"), THOUGHT, turn("user", "b")])
    assert "Add them" not in tokenizer.decode(ids)
    assert ids.count(THINK) == 1


def test_the_dialect_matches_transformers():
    source = """
    {% for m in messages %}
        {% if loop.index == 1 %}{% continue %}{% elif loop.index == 3 %}{% break %}{% endif %}
        {% generation %}
            {% set inner = 1 %}{{ m | tojson(indent=1, sort_keys=true) }}{{ eos_token }}
        {% endgeneration %}{{ inner }}
    {% endfor %}
    {{ strftime_now('%Y') }} {{ bos_token is defined }} {{ tools }} {{ documents }} {{ dict(a=1) }}
    """
    both = open_both(tokenizer_files(template=source))
    assert both.template.render(TOOL_CHAT) == both.reference.apply_chat_template(TOOL_CHAT, tokenize=False)


def test_template_files_take_precedence_in_order():
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
    files = {"tokenizer_config.json": json.dumps({"chat_template": named}).encode()}
    assert read_chat_template(files).render([]) == "config"
    assert read_chat_template(files).render([], tools=TOOLS) == "tools"
    files["chat_template.jinja"] = b"\xef\xbb\xbf{% if true %}\r\na\r\n{{ 'b\r\n' }}{% endif %}\r\n"
    assert read_chat_template(files).render([]) == "a\nb\n"
    files["chat_template.json"] = b'\xef\xbb\xbf{"chat_template": "processor"}'
    assert read_chat_template(files).render([]) == "processor"
    assert read_chat_template(tokenizer_files(template=None)) is None


def test_variables_name_the_options():
    assert ChatTemplate("{% set a = 1 %}{{ a }}{{ messages }}{{ effort }}").variables == {"messages", "effort"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"chat_template.jinja": b"\n{% if %}"}, "chat_template.jinja is not valid Jinja, line 2"),
        ({"chat_template.jinja": b"{{ a | no_such_filter }}"}, "no_such_filter"),
        ({"chat_template.jinja": b""}, "is empty"),
        ({"tokenizer_config.json": b'{"chat_template": [{"name": "rag", "template": "a"}]}'}, "default"),
    ],
)
def test_broken_templates_are_named(files, message):
    with pytest.raises(CheckpointError, match=message):
        read_chat_template(files)


@pytest.mark.parametrize(
    ("messages", "arguments", "message"),
    [
        ([turn("user", "a"), turn("system", "b")], {}, "A system message must come first"),
        ([turn("user", "a")], {"tools": [print]}, r"tools\[0\] must be"),
        ([turn("user", "a")], {"tools": TOOLS[0]}, "tools must be a list"),
        ([turn("user", "a")], {"options": {"messages": []}}, "messages is an argument"),
        ([turn("user", [{"type": "image"}])], {"continue_final_message": True}, "no text to continue"),
    ],
)
def test_unusable_chats_are_explained(messages, arguments, message):
    both = open_checkpoint("tiny")
    with pytest.raises(InputError, match=message):
        encode_chat(both.tokenizer, both.template, messages, **arguments)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages[0].content.tobytes() }}", "no attribute 'tobytes'"),
    ],
)
def test_templates_cannot_reach_python_objects(source, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(source).render([turn("user", Image.new("RGB", (1, 1)))])
