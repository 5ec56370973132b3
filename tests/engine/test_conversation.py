"""Each turn must equal a fresh run of the whole history, whatever was reused."""

import numpy as np
import pytest
from PIL import Image

import zoo
from tests.support.compare import assert_close
from tests.support.script import saying
from tests.support.tiny import picture
from tests.support.tokenizer import END_THINK, IM_END

OPTIONS = {"logprobs": True, "max_new_tokens": 12, "logits_processor": saying("Hm", END_THINK, "Fine", IM_END)}


@pytest.fixture(params=["hybrid", "dense"])
def model(request):
    return request.getfixturevalue(request.param)


def checked_turn(model, chat, message, images=None, **options):
    reply = chat.send(message, images=images, **options)
    fresh = model.generate(chat.messages[:-1], **OPTIONS | options)
    assert (reply.token_ids, reply.prompt_tokens) == (fresh.token_ids, fresh.prompt_tokens)
    assert_close(np.array(reply.logprobs), np.array(fresh.logprobs), 1e-5)
    return reply


def test_a_template_that_drops_past_reasoning(model):
    chat = model.chat(system="Be brief.", **OPTIONS)
    first = checked_turn(model, chat, "One", enable_thinking=True)
    assert chat.messages[-1] == {"role": "assistant", "content": "Fine", "reasoning_content": "Hm"}
    second = checked_turn(model, chat, "Two", enable_thinking=False)
    third = checked_turn(model, chat, "Three")
    opening = len("_assistant\n_\n")
    assert first.cached_tokens == 0
    assert first.prompt_tokens - opening <= second.cached_tokens < first.prompt_tokens < third.cached_tokens


def test_an_unchanged_history_is_reused_whole(model):
    options = {"logits_processor": saying("Hm\n", END_THINK, "\n\nFine", IM_END), "enable_thinking": True}
    chat = model.chat(**OPTIONS)
    first = checked_turn(model, chat, "Time?", **options)
    second = checked_turn(model, chat, {"role": "tool", "content": "noon"}, **options)
    assert second.cached_tokens == first.prompt_tokens + first.new_tokens - 1


def test_edited_history(model):
    chat = model.chat(**OPTIONS)
    checked_turn(model, chat, "The first question")
    chat.messages[0]["content"] = "The other question"
    assert checked_turn(model, chat, "Two").cached_tokens <= len("_user\nThe ")
    del chat.messages[-2:]
    checked_turn(model, chat, "Two")


def test_pictures_across_turns(hybrid, tmp_path):
    path = tmp_path / "first.png"
    Image.fromarray(picture(200, 170)).save(path)
    chat = hybrid.chat(**OPTIONS)
    checked_turn(hybrid, chat, "One", [path])
    path.unlink()
    hybrid.generate("Someone else", images=[picture(64, 300)], max_new_tokens=2)
    assert checked_turn(hybrid, chat, "Two", [picture(70, 64)]).cached_tokens > 30
    # The same tokens, but other pixels.
    chat.messages[0]["content"][0]["image"] = picture(200, 170, seed=1)
    assert checked_turn(hybrid, chat, "Three").cached_tokens == 0


def test_the_cache_grows_with_the_conversation(model):
    chat = model.chat(**OPTIONS)
    checked_turn(model, chat, "x" * 200)
    assert checked_turn(model, chat, "y" * 60).cached_tokens > 200


def test_a_failed_or_abandoned_turn_changes_nothing(hybrid):
    chat = hybrid.chat(**OPTIONS)
    checked_turn(hybrid, chat, "One")
    with pytest.raises(zoo.InputError, match=r"missing\.png"):
        chat.send("Look", images=["missing.png"])
    next(chat.stream("Never mind"))
    assert len(chat.messages) == 2
    checked_turn(hybrid, chat, "Two")


def test_a_stream_left_open_cannot_erase_a_later_turn(hybrid):
    chat = hybrid.chat(**OPTIONS)
    forgotten = chat.stream("One")
    checked_turn(hybrid, chat, "Two")
    with pytest.raises(zoo.InputError, match="moved on"):
        list(forgotten)
    assert chat.messages[0]["content"] == "Two"
