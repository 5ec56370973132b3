"""The server, through OpenAI's own client."""

import base64
import dataclasses
import http.client
import io
import itertools
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
from PIL import Image

import zoo
from tests.serving.support import ask, client_of, openai, serving, wait_until
from tests.support.http import serve
from tests.support.script import saying
from tests.support.sound import recording, sound
from tests.support.tiny import DENSE, SPEECH, picture, write_checkpoint, write_embedding_files
from tests.support.tokenizer import END_THINK, IM_END
from zoo.cli import main
from zoo.engine.runner import Runner

# The client calls plain completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}]
ENDLESS = {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}
LIMIT = 100_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(DENSE, tmp_path_factory.mktemp("served"))
    write_embedding_files(folder, DENSE.decoder.width)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return zoo.load(folder, dtype="float32")


@pytest.fixture(scope="module")
def client(model):
    with serving(model, slots=4, queue=2, max_new_tokens=12, limits={"max_body_bytes": LIMIT}) as client:
        yield client


@pytest.fixture
def held(client):
    """The engine takes no step until this is set."""
    client.service.stepper._errands.put((release := threading.Event()).wait)
    yield release
    release.set()


def refusal(kind, call, *arguments, **options):
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    return caught.value


def connection_to(client, body=None, **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer secret", **headers})
    return connection


def test_models_and_the_key(client):
    assert [card.id for card in client.models.list()] == ["org/tiny"] == [client.models.retrieve("org/tiny").id]
    assert refusal(openai.NotFoundError, client.completions.create, model="gpt", prompt="a").code == "model_not_found"
    refusal(openai.NotFoundError, client.files.list)
    for call in (lambda stranger: stranger.models.list(), ask):
        assert refusal(openai.AuthenticationError, call, client.with_options(api_key="secre")).code == "invalid_api_key"


def test_a_chat_completion_is_the_models_reply_whole_or_streamed(client, model):
    options = {"temperature": 0.9, "seed": 5, "top_p": 0.9, "presence_penalty": 0.5}
    expected = model.generate_batch(["Hello"], n=3, max_new_tokens=30, logprobs=20, **options)
    options |= {"n": 3, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = ask(client, **options)
    with client.chat.completions.stream(
        model="org/tiny",
        messages=[{"role": "user", "content": "Hello"}],
        stream_options={"include_usage": True},
        **options,
    ) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    assert len({reply.text for reply in expected}) == 3
    for result in (whole, streamed):
        assert result.usage.prompt_tokens == expected[0].prompt_tokens
        assert result.usage.completion_tokens == sum(reply.new_tokens for reply in expected)
        for choice, reply in zip(result.choices, expected, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", reply.text)
            assert choice.finish_reason == reply.finish_reason
            entries, count = choice.logprobs.content, reply.new_tokens - (reply.finish_reason == "stop")
            assert [entry.logprob for entry in entries] == pytest.approx(reply.logprobs[:count], rel=1e-4)
            assert all(
                entry.bytes == [token] for entry, token in zip(entries, reply.token_ids, strict=False) if token < 256
            )
            best = [top.logprob for top in entries[-1].top_logprobs]
            assert best == pytest.approx(list(reply.top_logprobs[count - 1].values())[:2], rel=1e-4)
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


def test_completions_continue_text_or_ids_and_score_an_echo(client, model):
    def complete(prompt, **options):
        return client.completions.create(model="org/tiny", prompt=prompt, **options)

    expected = [model.generate(text, raw=True, max_new_tokens=12).text for text in ("Once", "é b")]
    assert [choice.text for choice in complete(["Once", list("é b".encode())]).choices] == expected
    assert "".join(chunk.choices[0].text for chunk in complete("Once", stream=True, echo=True)) == "Once" + expected[0]
    (stopped,) = complete("Once", stop=expected[0][3:5]).choices
    assert (stopped.text, stopped.finish_reason) == (expected[0].partition(expected[0][3:5])[0], "stop")
    counts = [complete("<|im_end|>", extra_body={"control_tokens": on}).usage.prompt_tokens for on in (False, True)]
    assert counts == [10, 1]

    text = "é" + "a long prompt " * 10
    result = complete(text, echo=True, logprobs=1, max_tokens=0)
    scores, (score,) = result.choices[0].logprobs, model.score([0xC3], [list(text.encode()[1:])])
    assert (result.choices[0].text, result.usage.completion_tokens, scores.token_logprobs[0]) == (text, 0, None)
    assert scores.token_logprobs[1:] == pytest.approx(list(score.logprobs), rel=1e-4)
    assert (scores.tokens[:3], scores.text_offset[2:4]) == ([r"bytes:\xc3", r"bytes:\xa9", "a"], [1, 2])
    assert all(
        top[token] <= max(top.values()) for token, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True)
    )


def test_tool_calls_and_reasoning_come_back_and_go_in_again(client, monkeypatch):
    calls = [f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>' for city in ("Å", "B")]
    script = saying("Hm.", END_THINK, "One moment.\n", "\n".join(calls), IM_END)
    monkeypatch.setitem(client.service.options, "logits_processor", script)
    messages = [{"role": "user", "content": "Rain?"}]
    options = {"tools": TOOLS, "max_tokens": 200, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    with client.chat.completions.stream(model="org/tiny", messages=messages, **options) as stream:
        results = [stream.get_final_completion(), ask(client, messages=messages, **options)]
    for (choice,) in (result.choices for result in results):
        said = choice.message
        assert (choice.finish_reason, said.content, said.reasoning_content) == ("tool_calls", "One moment.", "Hm.")
        assert [json.loads(call.function.arguments) for call in said.tool_calls] == [{"city": "Å"}, {"city": "B"}]
    answers = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in said.tool_calls]
    again = ask(client, messages=[*messages, said, *answers], parallel_tool_calls=False, **options)
    assert again.usage.prompt_tokens > results[1].usage.total_tokens
    assert len(again.choices[0].message.tool_calls) == 1
    assert again.usage.completion_tokens == results[1].usage.completion_tokens - len(calls[1]) - 2
    (unoffered,) = ask(client, tool_choice="none", **options).choices
    assert unoffered.message.tool_calls is None and calls[0] in unoffered.message.content


class Inner(pydantic.BaseModel):
    wet: bool


class Report(pydantic.BaseModel):
    inner: Inner


def test_schemas_hold_answers_and_required_calls(client):
    pytest.importorskip("llguidance")
    options = {"model": "org/tiny", "messages": [{"role": "user", "content": "Rain?"}], "max_tokens": 100}
    parse, tools = client.chat.completions.parse, [openai.pydantic_function_tool(one) for one in (Inner, Report)]
    assert isinstance(parse(response_format=Report, **options).choices[0].message.parsed, Report)
    assert ask(client, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    for choice, kinds in (({"type": "function", "function": {"name": "Report"}}, Report), ("required", Inner | Report)):
        (result,) = parse(tools=tools, tool_choice=choice, **options).choices
        assert (result.finish_reason, result.message.content) == ("tool_calls", None)
        assert isinstance(result.message.tool_calls[0].function.parsed_arguments, kinds)
    either = parse(tools=tools[:1], response_format=Report, temperature=50, n=4, seed=0, **options).choices
    assert {(one.finish_reason, type(one.message.parsed)) for one in either} == {
        ("stop", Report),
        ("tool_calls", type(None)),
    }


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty is not supported, except as 0"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"stream_options": {"colour": 1}}, "stream_options.colour is not supported"),
        ({"temperature": True}, "temperature must be a number"),
        ({"top_p": 2}, "top_p must be from 0 to 1"),
        ({"max_tokens": 0}, "max_tokens must be from 1"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ({"n": 7}, "holds at most 6"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stop": ["a"] * 17}, "at most 16"),
        ({"messages": [1, 2]}, "list of objects"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, "context of 8192"),
        ({"tools": [{"type": "custom"}]}, r"tools[0] must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not among the tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "json_schema.schema is required"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"x-guidance": 1}}}}, "x-guidance"),
        ({"reasoning_effort": "high"}, "does not use reasoning_effort"),
    ],
)
def test_a_mistake_is_named(client, fields, cause):
    error = refusal(openai.BadRequestError, ask, client, extra_body=fields)
    assert cause in error.body["message"] and (error.code == "context_length_exceeded") == ("context" in cause)
    wait_until(lambda: not client.service.stepper.taken)


def test_what_clients_send_by_default_changes_nothing(client):
    both = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "user": "a", "seed": None, "stop": ""}
    both |= {"n": 1.0, "best_of": 1, "top_k": -1, "min_tokens": 0, "logprobs": False, "echo": False, "audio": None}
    both |= {"stream_options": {"include_usage": True, "include_obfuscation": True, "continuous_usage_stats": False}}
    chat = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "functions": [], "function_call": "none"}
    chat |= {"service_tier": "default", "verbosity": "medium", "response_format": {"type": "text"}, "top_logprobs": 0}
    assert ask(client, extra_body=both | chat).choices == ask(client).choices
    plain, padded = (client.completions.create(model="org/tiny", prompt="Once", extra_body=one) for one in ({}, both))
    assert plain.choices == padded.choices


def test_bodies_that_are_broken_too_large_or_stalled(client, monkeypatch):
    monkeypatch.setattr("zoo.serving.app.SILENCE_SECONDS", 0.5)
    surrogate = rb'{"messages": [{"role": "user", "content": "\ud800"}]}'
    for status, cause, body, headers in (
        *((400, "JSON", body, {}) for body in (b"{", b"[]", b"\xff\xfe\xff", b"[" * 50_000)),
        (400, "surrogate", surrogate, {}),
        (413, "100,000 bytes", None, {"Content-Length": str(10**12)}),
        (413, "100,000 bytes", iter([b" " * LIMIT, b" "]), {}),
        (408, "stalled", b"{", {"Content-Length": "2"}),
    ):
        response = (connection := connection_to(client, body, **headers)).getresponse()
        assert response.status == status and cause in json.load(response)["error"]["message"]
        connection.close()


def test_a_full_queue_is_refused_and_the_rest_are_answered_as_they_would_be_alone(client, model, held):
    prompts = [f"Question {'?' * count}" for count in range(6)]
    with ThreadPoolExecutor(6) as threads:
        results = threads.map(lambda prompt: ask(client, prompt), prompts)
        try:
            wait_until(lambda: client.service.stepper.taken == 6)
            assert refusal(openai.RateLimitError, ask, client).response.headers["Retry-After"] == "1"
        finally:
            held.set()
    expected = [model.generate(prompt, max_new_tokens=12).text for prompt in prompts]
    assert [result.choices[0].message.content for result in results] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(client, stream):
    body = {
        "messages": [{"role": "user", "content": "Go on"}],
        "max_tokens": 8000,
        "ignore_eos": True,
        "stream": stream,
    }
    connection, scheduler = connection_to(client, json.dumps(body)), client.service.engine.scheduler
    wait_until(lambda: scheduler.pools.requests)
    (request,) = scheduler.pools.requests
    connection.close()
    wait_until(lambda: request.done and not client.service.stepper.taken)
    assert request.reply.finish_reason == "cancelled"


@pytest.mark.parametrize("where", [(Runner, "burst"), (Runner, "empty_cache")])
def test_a_failure_of_the_device_is_reported_and_the_server_goes_on(client, monkeypatch, where):
    def fail(*_):
        raise RuntimeError("private")

    with monkeypatch.context() as patch:
        patch.setattr(*where, fail)
        client.service.engine.clear()
        assert "private" not in refusal(openai.InternalServerError, ask, client, **ENDLESS).body["message"]
        client.service.engine.clear()
        assert refusal(openai.APIError, list, ask(client, stream=True, **ENDLESS)).type == "server_error"
    assert ask(client).choices[0].finish_reason == "length"


def test_embeddings(client, model):
    def embed(texts, **options):
        return client.embeddings.create(model="org/tiny", input=texts, **options)

    texts = ["One", "Two more"]
    for options in ({}, {"encoding_format": "float"}):
        result = embed(texts, dimensions=8, extra_body={"prompt_name": "document"}, **options)
        np.testing.assert_allclose([one.embedding for one in result.data], model.embed(texts, dimensions=8), atol=1e-6)
    assert result.usage.prompt_tokens == 11
    assert "input[1] has more" in refusal(openai.BadRequestError, embed, ["a", "a" * 9000]).message
    assert "token ids" in refusal(openai.BadRequestError, embed, [[1, 2]]).message


def test_a_running_reply_takes_a_step_after_each_batch_of_embeddings(client, monkeypatch):
    events, engine, step = [], client.service.engine, client.service.engine.step

    def embedded(_, embedder, rows):
        events.append("batch")
        return np.array([[len(row)] * embedder.dimensions for row in rows])

    def embed(_):
        return [one.embedding[0] for one in client.embeddings.create(model="org/tiny", input=texts).data]

    texts = ["a" * 3000, "a", "a" * 5000]
    monkeypatch.setattr(type(client.service.model), "_embed_rows", embedded)
    with ask(client, stream=True, **ENDLESS), ThreadPoolExecutor(3) as threads:
        wait_until(lambda: engine.busy)
        monkeypatch.setattr(engine, "step", lambda: events.append("step") or time.sleep(0.02) or step())
        assert list(threads.map(embed, range(3))) == [[3000, 1, 5000]] * 3
    assert events.count("batch") >= 6 and ("batch", "batch") not in itertools.pairwise(events)
    wait_until(lambda: not engine.busy)


def test_pictures_are_carried_and_are_fetched_or_read_only_where_allowed(tmp_path):
    Image.fromarray(picture(32, 32)).save(file := io.BytesIO(), "PNG")
    (root := tmp_path / "media").mkdir()
    for path in (inside := root / "a.png", outside := tmp_path / "b.png"):
        path.write_bytes(file.getvalue())
    (root / "link.png").symlink_to(outside)
    model = zoo.load("demo")
    expected = model.generate("?", images=[inside], max_new_tokens=1)

    def look(source, part=None):
        part = part or {"type": "image_url", "image_url": {"url": source}}
        result = ask(client, [part, {"type": "text", "text": "?"}], max_tokens=1)
        assert (result.choices[0].message.content, result.usage.prompt_tokens) == (
            expected.text,
            expected.prompt_tokens,
        )

    with serve({"/a.png": file.getvalue()}) as (address, requested), serving(model) as client:
        look(data := "data:image/png;base64," + base64.b64encode(file.getvalue()).decode())
        for source, flag in (
            (f"{address}/a.png", "--allow-urls"),
            (str(inside), "--media-root"),
            (inside.as_uri(), "--media-root"),
        ):
            parts = (
                None,
                {"type": "video", "video": [data, source]},
                {"image": {"bytes": source}},
                {"image": source, "page": 1},
            )
            for part in parts:
                assert flag in refusal(openai.BadRequestError, look, source, part).message
        assert requested == []
        client.service.processor = dataclasses.replace(
            client.service.processor, media_root=root.resolve(), allow_urls=True
        )
        for source in (f"{address}/a.png", "a.png", inside.as_uri()):
            look(source)
        for source in ("../b.png", str(outside), "link.png", "none.png", "a\0"):
            assert "media folder" in refusal(openai.BadRequestError, look, source).message


def test_transcriptions(client, tmp_path):
    pytest.importorskip("av")
    talk = {"model": "org/tiny", "file": ("talk.wav", recording(sound(32, pauses=[20])))}
    assert (
        "no sound"
        in refusal(openai.BadRequestError, client.audio.transcriptions.create, **talk | {"file": b"a"}).message
    )
    model = zoo.load(write_checkpoint(SPEECH, tmp_path), dtype="float32")
    with serving(
        model, slots=1, logits_processor=saying("language German<asr_text>Ja <b>", IM_END), max_new_tokens=40
    ) as heard:
        create = heard.audio.transcriptions.create
        assert create(**talk, prompt="Graz", temperature=0).text == "Ja <b> Ja <b>"
        result = create(**talk, response_format="verbose_json", timestamp_granularities=["segment"])
        assert (result.language, result.duration, len(result.segments)) == ("german", 32, 2)
        assert create(**talk, response_format="srt").endswith(" --> 00:00:32,000\nJa <b>\n\n")
        assert create(**talk, response_format="vtt").endswith(" --> 00:00:32.000\nJa &lt;b&gt;\n\n")
        *deltas, last = create(**talk, stream=True)
        assert "".join(event.delta for event in deltas) == last.text == "Ja <b> Ja <b>"
        for options, cause in (
            ({"language": "xx"}, "language"),
            ({"timestamp_granularities": ["word"]}, "segment"),
            ({"file": b"noise"}, "format"),
        ):
            assert cause in refusal(openai.BadRequestError, create, **talk | options).message
        heard.service.options["max_new_tokens"] = 3
        assert "--max-new-tokens" in refusal(openai.BadRequestError, create, **talk).message


def test_the_command_listens_on_loopback_and_lets_replies_end_after_sigterm(folder, monkeypatch, capsys):
    monkeypatch.setenv("ZOO_API_KEY", "secret")
    command = [sys.executable, "-m", "zoo", "serve", folder, "--port", "0", "--name", "org/tiny", "--system", "Hi"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            assert address.startswith("http://127.0.0.1:")
            client = client_of(address)
            refusal(openai.AuthenticationError, ask, client.with_options(api_key="other"))
            assert main(["serve", "no-such-model", "--port", str(client.base_url.port)]) == 1
            assert "cannot listen" in capsys.readouterr().err
            stream = ask(client, stream=True, stream_options={"include_usage": True}, **ENDLESS | {"max_tokens": 900})
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].usage.completion_tokens == 900
            assert process.wait(60) == 0 and process.stderr.read() == ""
        finally:
            process.kill()
