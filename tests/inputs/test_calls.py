"""Tool calls: read from each family's spelling, in replies, streams and records, and put back."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Pipeline

import zoo
from tests.support.published import published_files
from tests.support.script import saying
from tests.support.tokenizer import IM_END, tokenizer_files
from zoo.engine.transcript import Transcript
from zoo.inputs.call_formats import BARE_JSON, TAGGED, find_format
from zoo.inputs.calls import CallSplitter, Toolbox
from zoo.inputs.chat import ChatTemplate, encode_chat, read_chat_template
from zoo.inputs.messages import read_messages
from zoo.inputs.tokenizer import Tokenizer

PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "unit": {"$ref": "#/$defs/Unit"},
    "where": {"type": "object"},
    "tags": {"type": "array"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Unit": {"enum": ["1", "10"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "get-weather", "description": "Weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "The time", "parameters": {}}},
]
ARGUMENTS = {
    "zip": "75001",
    "days": 3,
    "exact": False,
    "note": '  it\'s "wet", 雨\n{a: b}',
    "unit": "10",
    "where": {"lat": -1.5, "near": [True, None, "x"]},
    "tags": ["a", 2],
}
CALLS = [("get-weather", ARGUMENTS), ("now", {})]
GEMMA, LFM, GRANITE = (
    find_format(marker, lambda _: False) for marker in ("<|tool_call>", "<|tool_call_start|>", "<|tool_call|>")
)
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def pairs_of(calls):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def split(format, *texts, only_one=False):
    """The content and the calls."""
    splitter = CallSplitter(Toolbox.of(format, TOOLS)._replace(only_one=only_one))
    stretches = [stretch for text in texts for stretch in splitter.push(text)] + splitter.push("", final=True)
    assert only_one or "".join(text for text, _ in stretches) == "".join(texts)
    calls = [call for _, found in stretches for call in found or ()]
    assert len({call["id"] for call in calls}) == len(calls)
    return "".join(text for text, found in stretches if found is None), pairs_of(calls)


def tokenizer_with(*control_tokens):
    pipeline = Pipeline.from_str(tokenizer_files()["tokenizer.json"].decode())
    pipeline.add_special_tokens(list(control_tokens))
    return Tokenizer(pipeline)


def prompt_of(tokenizer, template, messages, **options):
    return encode_chat(tokenizer, template, read_messages(messages)[0], tools=TOOLS, whole=True, **options)


@pytest.mark.parametrize(
    ("name", "end", "control_tokens"),
    [
        *((name, "<|im_end|>", ()) for name in ("qwen3-0.6b", "qwen3-vl-4b-instruct", "qwen3.5-0.8b", "qwen3.5-9b")),
        ("../published-next/qwen3.8-27b", "<|im_end|>", ()),
        ("../published-next/ling-3.0-flash", "<|role_end|>", ()),
        ("../published-next/gemma-4-e2b-it", "<|tool_response>", GEMMA.markers),
        ("../published-next/lfm2.5-8b-a1b", "<|im_end|>", LFM.markers),
        ("../published-next/granite-3.1-1b-a400m-instruct", "<|end_of_text|>", ["<|tool_call|>"]),
    ],
)
def test_what_a_published_template_writes_is_read_and_goes_back(name, end, control_tokens):
    template, tokenizer = read_chat_template(published_files(name)), tokenizer_with(end, *control_tokens)
    question = {"role": "user", "content": "Rain?"}
    calls = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in CALLS]
    ids = prompt_of(tokenizer, template, [question, {"role": "assistant", "tool_calls": calls}])
    text = tokenizer.decode(ids, skip_special_tokens=False).rpartition("Rain?")[2]
    format = template.call_format(tokenizer)
    written = text[text.index(format.openers[0]) :].partition(end)[0]

    transcript = Transcript(tokenizer, [], toolbox=Toolbox.of(format, TOOLS))
    for token in tokenizer.encode(written, control_tokens=True):
        transcript.push(token)
    transcript.finish()
    assert (transcript.text, transcript.content, pairs_of(transcript.tool_calls)) == (written, "", CALLS)
    for content in (transcript.content, transcript.text):
        answer = {"role": "assistant", "content": content, "tool_calls": transcript.tool_calls}
        assert prompt_of(tokenizer, template, [question, answer]) == ids
    results = [{"role": "tool", "content": "wet"}, {"role": "tool", "content": "noon"}]
    assert "unknown" not in tokenizer.decode(prompt_of(tokenizer, template, [question, answer, *results]))


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (TAGGED, f"Let me see.\n\n{NOW}\n{NOW}\n", "Let me see.", [("now", {})] * 2),
        (TAGGED, f"\n{NOW}\nDone. ", "Done. ", [("now", {})]),
        (TAGGED, f"A {NOW} B", "A B", [("now", {})]),
        (TAGGED, f"<tool_call>{{oops}}</tool_call>\n{NOW}", "<tool_call>{oops}</tool_call>", [("now", {})]),
        (
            TAGGED,
            '<tool_call>{"name": "x", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "",
            [("x", {"a": "</tool_call>"})],
        ),
        (TAGGED, '<tool_call>{"name": "x", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("x", {"a": 1})]),
        (
            TAGGED,
            "<tool_call>\n<function=get-weather>\n<parameter=zip>\n007\n</parameter>\n<parameter=exact>\nTrue\n"
            "</parameter>\n<parameter=note>\n12\n</parameter>\n<parameter=unit>\n1\n</parameter>\n"
            "<parameter=days>\nfew\n</parameter>\n</function>\n</tool_call>",
            "",
            [("get-weather", {"zip": "007", "exact": True, "note": "12", "unit": "1", "days": "few"})],
        ),
        (
            TAGGED,
            "<tool_call>get-weather\n<arg_key>zip</arg_key>\n<arg_value>true</arg_value>\n"
            "<arg_key>note</arg_key><arg_value>null</arg_value>\n</tool_call><tool_call>now\n</tool_call>",
            "",
            [("get-weather", {"zip": "true", "note": None}), ("now", {})],
        ),
        (
            GEMMA,
            '<|tool_call>call:f{a:<|"|>x,}\\n<|"|>,b:{c d:[1e3,null]}}<tool_call|>',
            "",
            [("f", {"a": "x,}\\n", "b": {"c d": [1000, None]}})],
        ),
        (
            LFM,
            r"""<|tool_call_start|>[f(from="a\"\n\u00e9", b={'c': [None, true]}), g()]<|tool_call_end|>Wait.""",
            "Wait.",
            [("f", {"from": 'a"\né', "b": {"c": [None, True]}}), ("g", {})],
        ),
        (
            GRANITE,
            '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}, {"name": "g"}]',
            "",
            [("f", {"a": 1}), ("g", {})],
        ),
        (GRANITE, '<tool_call>[{"arguments": {"city": "Paris"}, "name": "f"}]', "", [("f", {"city": "Paris"})]),
        (BARE_JSON, ' {"name": "now", "parameters": {"a": 1}}\n', "", [("now", {"a": 1})]),
    ],
)
def test_calls_are_read_whole_or_a_character_at_a_time(format, text, content, calls):
    assert split(format, text) == split(format, *text) == (content, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        *(
            (TAGGED, f" <tool_call>{body}</tool_call> ")
            for body in (
                *("", "[]", "word", '{"name": "now", "arguments": {', '{"arguments": {}}', '{"name": "now"} more'),
                *('{"name": "now", "arguments": [1]}', '{"name": "now", "args": {"a": 1}}', "[" * 2000),
                *('{"name": "now", "arguments": {"a": NaN}}', r'{"name": "now", "arguments": {"a": "\ud800"}}'),
                "<function=now><parameter=a>1<parameter=b>2</parameter></function>",
                "<function=now>loose</function>",
                "now<arg_key>a</arg_key>",
            )
        ),
        (TAGGED, NOW.removesuffix(">")),
        (TAGGED, "<tool_call></tool_call>" * 40),
        (GEMMA, '<|tool_call>call:f{a:<|"|>x}<tool_call|>'),
        (GEMMA, "<|tool_call>call:f" + "[" * 2000 + "<tool_call|>"),
        *((LFM, f"<|tool_call_start|>[{body}]<|tool_call_end|>") for body in ("f(1)", "f(a=b)", "f(a=1+1)", "f() g()")),
        (GRANITE, '<|tool_call|>[{"name": "f"}'),
        (BARE_JSON, '{"name": "Ada"}'),
        (BARE_JSON, 'Say {"name": "now"}'),
    ],
    ids=lambda value: value[:60] if isinstance(value, str) else "",
)
def test_a_malformed_call_stays_text(format, text):
    assert split(format, text) == split(format, *text) == (text, [])


@settings(max_examples=200, deadline=None)
@given(
    st.lists(st.sampled_from([NOW, "<tool_call>", "</tool_call>", "<tool", "now", " ", "\n", "{", "a"]), max_size=12)
)
def test_how_the_text_arrives_changes_nothing(parts):
    assert split(TAGGED, *parts) == split(TAGGED, "".join(parts)) == split(TAGGED, *"".join(parts))


def test_text_is_held_only_while_it_may_be_a_call():
    splitter = CallSplitter(Toolbox.of(TAGGED, TOOLS))
    assert [splitter.push(text) for text in ("a <", "b", " <tool_")] == [[("a", None)], [(" <b", None)], []]
    assert split(TAGGED, f"{NOW}\n{NOW} more", only_one=True) == ("", [("now", {})])


def test_a_template_with_no_place_for_calls_gets_real_markers_and_arguments_stay_text():
    tokenizer = tokenizer_with(*LFM.markers)
    template = ChatTemplate("{{ tools | length }}{% for message in messages %}{{ message.content }}{% endfor %}")
    call = {"function": {"name": "f", "arguments": {"a": "<|tool_call_end|>"}}}
    ids = prompt_of(tokenizer, template, [{"role": "assistant", "tool_calls": [call]}])
    opener, closer = map(tokenizer.token_id, LFM.markers)
    assert ids == [*b"2", opener, *b"[f(a='<|tool_call_end|>')]", closer]
    assert find_format("{{ '\"parameters\": ' }}", lambda _: False) is BARE_JSON


@pytest.mark.parametrize("calls", ["", "{% for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}"])
def test_a_template_that_is_not_recognised_takes_its_calls_back_once(calls):
    tokenizer, source = (
        tokenizer_with(),
        "{{ tools | length }}{% for turn in messages %}{{ turn.content }}%s{% endfor %}",
    )
    tokenizer.token_id = lambda token, known=tokenizer.token_id: None if "tool_call" in token else known(token)
    template = ChatTemplate(source.replace("%s", calls))
    turn = {"role": "assistant", "content": NOW, "tool_calls": [{"function": {"name": "now", "arguments": "{}"}}]}
    assert tokenizer.decode(prompt_of(tokenizer, template, [{"role": "user", "content": "?"}, turn])).count("now") == 1


def test_a_template_that_looks_for_the_key_sees_no_empty_list_of_calls():
    source = "{{ tools | length }}{% for turn in messages %}{{ turn.content }}{{ 'tool_calls' in turn }}{% endfor %}"
    turn = {"role": "assistant", "content": "No.", "tool_calls": []}
    assert prompt_of(tokenizer_with(), ChatTemplate(source), [turn]) == [*b"2No.False"]


def test_a_bare_call_may_follow_a_control_token():
    """As Llama 3 writes it."""
    tokenizer = tokenizer_with("<|python_tag|>")
    transcript = Transcript(tokenizer, [], toolbox=Toolbox.of(BARE_JSON, TOOLS))
    for token in tokenizer.encode('<|python_tag|>{"name": "now", "parameters": {"a": 1}}', control_tokens=True):
        transcript.push(token)
    transcript.finish()
    assert (transcript.content, pairs_of(transcript.tool_calls)) == ("", [("now", {"a": 1})])


def test_replies_streams_conversations_and_records(dense, tmp_path):
    text = f"I will look.\n{NOW}"
    options = {"logits_processor": saying(text, IM_END), "max_new_tokens": 100, "tools": TOOLS[1:]}
    stream = dense.stream("Time?", **options)
    pieces = list(stream.pieces())
    reply = stream.reply
    assert (reply.text, reply.content, reply.finish_reason) == (text, "I will look.", "stop")
    assert pairs_of(reply.tool_calls) == [("now", {})] and "".join(piece.text for piece in pieces) == text
    assert [piece.tool_calls for piece in pieces if piece.tool_calls] == [reply.tool_calls]
    assert dense.generate("Time?", **options).tool_calls == reply.tool_calls
    unoffered = dense.generate("Time?", **options | {"tools": None})
    assert (unoffered.content, unoffered.tool_calls) == (text, [])

    chat = dense.chat(**options)
    chat.send("Time?")
    assert chat.messages[-1] == {"role": "assistant", "content": text, "tool_calls": reply.tool_calls}
    again = chat.send({"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "noon"})
    assert again.tool_calls[0]["id"] != reply.tool_calls[0]["id"]
    shown = dense.tokenizer.decode(dense.prepare(chat.messages[:3]).token_ids[0])
    assert shown.count("<tool_call>") == 1

    rows, output = [{"id": 0, "prompt": "Time?", "tool_calls": "expected"}], tmp_path / "out.jsonl"
    dense.run_job(rows, output, **options)
    (record,) = zoo.read_results(output)
    assert (record["text"], record["tool_calls"], record["input_tool_calls"]) == (text, reply.tool_calls, "expected")
    # As the first release stored it.
    record["tool_calls"] = record.pop("input_tool_calls")
    for stored in (
        output.read_text(),
        json.dumps(json.loads(output.read_text()) | record).replace("input_", "") + "\n",
    ):
        output.write_text(stored)
        assert dense.run_job(rows, output, **options).new_tokens == 0
        with pytest.raises(zoo.JobError, match="a field that its record copies differs"):
            dense.run_job([rows[0] | {"tool_calls": "another"}], output, **options)
