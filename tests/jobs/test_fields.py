"""Each field of a row is honoured, copied or refused by name."""

import json

import pytest
from PIL import Image

import zoo
from tests.support.jobs import OPTIONS, by_id, folder_of, questions, read_rows, write_rows
from tests.support.tiny import picture
from zoo.cli import main

GREEDY = {"slots": 4, "max_new_tokens": 4, "logprobs": True}
TOOL = {"type": "function", "function": {"name": "clock"}}
IMAGE = Image.fromarray(picture(64, 64))


@pytest.mark.parametrize(
    ("field", "option"),
    [
        ({"tools": [TOOL]}, {"tools": [TOOL]}),
        ({"tools": json.dumps([TOOL])}, {"tools": [TOOL]}),
        ({"functions": [TOOL["function"]]}, {"tools": [TOOL]}),
        ({"image": IMAGE}, {"images": [IMAGE]}),
        (
            {"image": IMAGE, "image_options": {"max_pixels": 32**2}},
            {"images": [IMAGE], "image_options": {"max_pixels": 32**2}},
        ),
        ({"video": [[IMAGE, IMAGE]]}, {"videos": [[IMAGE, IMAGE]]}),
        ({"max_tokens": 2}, {"max_new_tokens": 2}),
        ({"max_completion_tokens": 2.0}, {"max_new_tokens": 2}),
        ({"enable_thinking": True}, {"enable_thinking": True}),
        ({"chat_template_kwargs": {"enable_thinking": True, "other": None}}, {"enable_thinking": True}),
        ({"raw": True}, {"raw": True}),
        ({"raw": "as it was found", "tools": [], "system": "", "image": None, "tool_choice": "auto"}, {}),
    ],
)
def test_a_field_does_what_the_option_does(hybrid, field, option):
    (record,) = hybrid.generate_rows([{"prompt": "What time is it?", **field}], **GREEDY, enable_thinking=False)
    reply = hybrid.generate("What time is it?", **{"max_new_tokens": 4} | option)
    assert (record["prompt_tokens"], record["token_ids"]) == (reply.prompt_tokens, reply.token_ids)


def test_a_rows_system_message_and_seed_overrule_the_jobs(dense):
    def answer(field, **options):
        (record,) = dense.generate_rows([{"prompt": "Hi", **field}], **OPTIONS, **options)
        return record.get("error") or (record["prompt_tokens"], record["text"])

    assert answer({"system": "Mine."}, system="The job's.") == answer({}, system="Mine.") != answer({})
    assert answer({"seed": 5}) == answer({}, seed=5) != answer({})
    assert "keep one" in answer({"system": "One.", "prompt": [{"role": "system", "content": "Two."}]})


@pytest.mark.parametrize(
    "field",
    [
        {"frequency_penalty": 0.5},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"image_url": "photo.jpg"},
        {"history": [["Hi", "Hello"]]},
    ],
    ids=str,
)
def test_a_field_that_is_not_applied_is_refused_unless_it_is_carried(dense, field):
    (name,), row = field, questions(1)[0] | field
    (refused,), (carried,) = (dense.generate_rows([row], **OPTIONS, carry=names) for names in ([], [name]))
    assert f'"{name}" is not read' in refused["error"] and "text" in carried and carried[name] == field[name]


def test_the_command_fails_on_a_picture_that_the_model_cannot_see(dense, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [questions(1)[0] | {"image": "cat.png"}])
    command = ["batch", folder_of(dense), str(rows), str(tmp_path / "out.jsonl"), "--no-compilation-cache"]
    assert main(command) == 3 and "no vision tower" in read_rows(tmp_path / "out.jsonl")[0]["error"]
    assert main([*command, "--carry", "image"]) == 0


def test_doubtful_and_doubled_fields_get_a_warning(dense):
    for field, warning in (({"n": 4}, '"n" is only copied'), ({"max_tokens": 9}, '"max_tokens" is not read beside')):
        with pytest.warns(UserWarning, match=warning):
            assert "text" in next(dense.generate_rows([questions(1)[0] | field], **OPTIONS))


def test_a_table_gives_its_rows(dense, tmp_path):
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    rows = [{"id": n, "messages": [{"role": "user", "content": row["prompt"]}]} for n, row in enumerate(questions(3))]
    expected, table = by_id(dense.generate_rows(rows, **OPTIONS)), arrow.Table.from_pylist(rows)
    for given in (table, table.to_pandas(), pandas.DataFrame(rows).set_index("id")):
        assert by_id(dense.generate_rows(given, **OPTIONS)) == expected
    with write_rows(tmp_path / "rows.jsonl", rows).open() as file, pytest.raises(zoo.InputError, match="open file"):
        dense.generate_rows(file)
    with pytest.raises(zoo.InputError, match="one column of prompts"):
        dense.generate_batch(table.to_pandas())
