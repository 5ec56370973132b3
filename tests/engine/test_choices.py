import pytest

import zoo
from tests.support.script import saying
from tests.support.tokenizer import END_THINK, THINK


@pytest.mark.parametrize("choices", [["yes", "no"], ["a", "ab", "abc"], ['"é"', "好 \\n", "<|im_end|>", "x|y\n"]])
def test_a_reply_is_one_of_its_choices(dense, choices):
    replies = dense.generate_batch(["Which?"], n=32, choices=choices, temperature=50.0, seed=0, max_new_tokens=30)
    assert {(reply.text, reply.finish_reason) for reply in replies if not reply.reasoning} >= {
        (c, "stop") for c in choices[:2]
    }
    assert {reply.text for reply in replies} <= set(choices)


def test_choices_leave_room_to_reason(dense):
    def prefers(logits, history):
        return logits + 100 * (saying(THINK, "hm", END_THINK, "no")(logits, history) == 0)

    reply = dense.generate("Which?", choices=["yes", "no"], logits_processor=prefers, raw=True)
    assert (reply.reasoning, reply.text) == ("hm", "no")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"choices": "yes"}, "a list of strings"),
        ({"choices": []}, "is empty"),
        ({"choices": ["a", ""]}, "not empty"),
        ({"choices": ["a"], "json_schema": {}}, "one of them"),
        ({"choices": ["a"], "stop": "b"}, "choices decides where"),
    ],
)
def test_bad_choices(dense, options, message):
    with pytest.raises(zoo.InputError, match=message):
        dense.generate("Which?", **options)
