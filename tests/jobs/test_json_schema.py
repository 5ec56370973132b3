import argparse
import json

import jax.numpy as jnp
import pytest

import zoo
from tests.support.jobs import by_id, folder_of, questions
from tests.support.tiny import DENSE, VOCAB
from tests.support.tokenizer import END_THINK, IM_END, THINK
from zoo.cli import main
from zoo.cli.options import add_generation_arguments

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "kind": {"$ref": "#/$defs/kind"},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 40}, "maxItems": 2},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
    "$defs": {"kind": {"enum": ["猫", "<|im_end|>", "</think>", None]}},
}
PROMPTS = [row["prompt"] for row in questions(4)]


def favouring(token, end_of_reasoning=0.0):
    bias = jnp.zeros(VOCAB).at[token].set(50).at[END_THINK].set(end_of_reasoning)
    return lambda logits, _: logits + bias


# Every test has a processor of the same form, so that they share their programs.
DRAWN = {"json_schema": SCHEMA, "temperature": 1.0, "max_new_tokens": 180, "seed": 0, "logits_processor": favouring(0)}


def test_the_command_takes_a_file_or_the_text(dense, tmp_path, capsys):
    schema = {"const": "ü"}
    (tmp_path / "schema.json").write_text(json.dumps(schema, ensure_ascii=False), encoding="utf-16")
    parser = argparse.ArgumentParser()
    add_generation_arguments(parser)
    assert parser.parse_args(["--json-schema", str(tmp_path / "schema.json")]).json_schema == schema
    assert main(["generate", folder_of(dense), PROMPTS[0], "--max-new-tokens=1", '--json-schema={"const": 7}']) == 0
    assert capsys.readouterr().out == "7\n"


def test_every_call_gives_valid_json(dense):
    replies = dense.generate_batch(PROMPTS, **DRAWN)
    assert "".join(dense.stream(PROMPTS[0], **DRAWN)) == dense.generate(PROMPTS[0], **DRAWN).text == replies[0].text
    assert dense.chat(**DRAWN).send(PROMPTS[0]).text == replies[0].text
    rows = [{"id": number, "prompt": "Describe it."} for number in range(16)]
    records = by_id(dense.generate_rows(rows, **DRAWN, slots=4))
    assert records == by_id(dense.generate_rows(rows[::-1], **DRAWN, slots=4))
    values = [json.loads(text) for text in [*(r.text for r in replies), *(r["text"] for r in records.values())]]
    for value in values:
        jsonschema.validate(value, SCHEMA)
    assert {value["kind"] for value in values} == set(SCHEMA["$defs"]["kind"]["enum"])
    assert {reply.finish_reason for reply in replies} == {"stop"}


def test_reasoning_is_free_but_leaves_room_for_the_answer(dense):
    options = DRAWN | {"enable_thinking": True, "logits_processor": favouring(IM_END, 1.5), "presence_penalty": 0.5}
    replies = dense.generate_batch(PROMPTS, **options)
    closed_at = [reply.token_ids.index(END_THINK) + 1 for reply in replies]
    assert max(closed_at) == 90 > min(closed_at)
    for reply in replies:
        assert reply.reasoning and reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    # A row that pauses for the others' sake is not changed by it.
    alone = dense.generate(PROMPTS[closed_at.index(min(closed_at))], **options)
    assert alone.token_ids == replies[closed_at.index(min(closed_at))].token_ids


def test_a_model_may_open_its_own_reasoning_unless_the_template_closed_it(dense):
    options = DRAWN | {"logits_processor": favouring(THINK)}
    opened, closed = dense.generate("Say it in JSON. " * 3, raw=True, **options), dense.generate(PROMPTS[0], **options)
    assert opened.token_ids[0] == THINK and closed.token_ids[0] == ord("{")
    for reply in (opened, closed):
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_the_token_limit(dense):
    whole = dense.generate(PROMPTS[0], **DRAWN)
    exact, short = (dense.generate(PROMPTS[0], **DRAWN | {"max_new_tokens": whole.new_tokens - n}) for n in (0, 1))
    assert (exact.text, exact.finish_reason, short.finish_reason) == (whole.text, "stop", "length")
    for record in dense.generate_rows(PROMPTS, **DRAWN | {"max_new_tokens": 5}, slots=4):
        assert "text" not in record and "max_new_tokens" in record["error"] and record["partial_text"] == '{"nam'


def test_a_bare_number_ends_with_the_end_token(dense):
    reply = dense.generate(
        PROMPTS[0], **DRAWN | {"json_schema": '{"type": "integer"}', "logits_processor": favouring(IM_END)}
    )
    assert isinstance(json.loads(reply.text), int) and reply.token_ids[-1] == IM_END


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{type"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be a dict"),
        ({"json_schema": {"type": "text"}}, "cannot be used.*text"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be used"),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json_schema": SCHEMA, "stop": "}"}, "drop stop"),
    ],
)
def test_a_schema_that_cannot_be_kept_to_is_refused(dense, options, message):
    with pytest.raises(zoo.InputError, match=message):
        dense.generate("Hi", **options)


def test_what_is_missing_is_named(dense, monkeypatch):
    with pytest.raises(zoo.InputError, match="need a tokenizer"):
        zoo.random(DENSE).generate([1], json_schema=SCHEMA)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(zoo.InputError, match="pip install llguidance"):
        dense.generate("Hi", json_schema=SCHEMA)
