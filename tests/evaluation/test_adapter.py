"""Each kind of request is answered as by lm-eval's transformers back end."""

import dataclasses

import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.tiny import edit_json
from tests.support.tokenizer import END_OF_TEXT, IM_START, THINK, put_around

pytest.importorskip("lm_eval")
huggingface = pytest.importorskip("lm_eval.models.huggingface")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import CachingLM  # noqa: E402

from tests.support import reference  # noqa: E402
from zoo.evaluation import ZooLM, adapter  # noqa: E402

LONG = "The quick brown fox jumps over the lazy dog, again and again and again. "
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, index) for index, one in enumerate(arguments)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer begins each text with a token of its own, as Llama's does."""
    reference.save_model("qwen2", folder := tmp_path_factory.mktemp("model"))
    put_around(folder, "<|endoftext|> $A")
    edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return zoo.load(folder, dtype="float32")


@pytest.fixture(scope="module")
def theirs(folder):
    return huggingface.HFLM(str(folder), dtype="float32", device="cpu", batch_size=2, max_length=60)


@pytest.fixture
def ours(model):
    return ZooLM(model, max_length=60, batch_size=4)


def test_loglikelihood(ours, theirs):
    assert ours.tok_encode("a") == ours.tok_encode("<|endoftext|>a") == [END_OF_TEXT, ord("a")]
    asked = requests(
        ("Q: Why?\nA:", " Because."),
        ("Q: Why?\nA:", " B"),
        ("Q: Why?\nA: ", "No."),
        ("", "From nothing"),
        ("", "<|endoftext|>Begun"),
        ("<|im_start|>user\nGrüße<|im_end|>", "\n<think>"),
        (LONG, "Cut."),
    )
    with pytest.warns(UserWarning, match="1 of 7 contexts lose their beginnings"):
        found = ours.loglikelihood(asked)
    for (total, greedy), expected in zip(found, theirs.loglikelihood(asked), strict=True):
        assert_close(total, expected[0])
        assert greedy == expected[1]


def test_rolling_windows(ours, theirs):
    asked = requests((LONG * 2,), ("Short.",))
    assert_close(ours.loglikelihood_rolling(asked), theirs.loglikelihood_rolling(asked))


@pytest.mark.filterwarnings("ignore:.*lose their beginnings")
def test_generation(ours, theirs, monkeypatch):
    monkeypatch.setattr(adapter, "_MOST_QUEUED", 5)
    contexts = "One", "Two and", "<|im_start|>user\n", LONG
    free = theirs.generate_until(requests(*((context, {"max_gen_toks": 12}) for context in contexts)))
    stops = [next(letter for letter in text[3:] if letter.isascii()) for text in free]
    asked = requests(
        *((context, {"max_gen_toks": 12, "until": [stop]}) for context, stop in zip(contexts, stops, strict=True)),
        *((context, {"max_new_tokens": 9, "repetition_penalty": 1.5, "num_beams": 1}) for context in contexts[:3]),
    )
    found = ours.generate_until(asked)
    assert found == theirs.generate_until(asked)
    assert all(len(cut) < len(whole) for cut, whole in zip(found, free, strict=False)) and all(found[4:])


def test_sampling_repeats_with_its_seed_and_differs_between_repeats(model):
    asked = requests(*[("One", {"max_gen_toks": 8, "do_sample": True, "temperature": 2.0})] * 4)
    first, again, other = (ZooLM(model, seed=seed, batch_size=4).generate_until(asked) for seed in (1, 1, 2))
    assert first == again != other and len(set(first)) == 4


def test_examples_are_prefilled_once_but_a_chance_likeness_splits_no_group(model, passes):
    lm, once = ZooLM(model, batch_size=4), {"max_gen_toks": 1}
    lm.generate_until(requests(*((f"{LONG * 3}{number}?", once) for number in range(4))))
    assert sum(tokens for *_, tokens in passes) == 1 + 3 * len(LONG) + 4 * 2
    passes.clear()
    lm.generate_until(requests(*((f"{number // 2}{LONG[:20]}{number}?", once) for number in range(4))))
    assert passes == [(4, 32, 4 * 24)]


def test_a_checkpoint_that_samples_is_greedy_and_a_control_token_can_stop_it(model):
    sampling = dataclasses.replace(model, defaults=dataclasses.replace(model.defaults, temperature=0.7))
    settings = ZooLM(sampling)._settings({"until": ["<|im_start|>", "\n"]})
    assert settings.temperature == 0 and settings.stop_token_ids == (IM_START,)


def test_reasoning_is_kept_unless_it_is_dropped(model):
    asked = requests(*[("Why?<think>", {"max_gen_toks": 6})] * 4)
    kept, dropped = (ZooLM(model, drop_reasoning=drop, batch_size=4).generate_until(asked) for drop in (False, True))
    assert ZooLM(model).tok_encode(asked[0].args[0])[-1] == THINK and kept[0] and dropped == [""] * 4


def test_chat_templates(model, ours, theirs):
    begun = [*CHAT, {"role": "assistant", "content": "Because"}]
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)
    assert ours.apply_chat_template(begun, False) == theirs.apply_chat_template(begun, False)
    assert ours.chat_template(True) == theirs.chat_template(True)
    thinking = ZooLM(model, enable_thinking=True)
    assert thinking.apply_chat_template(CHAT) == theirs.tokenizer.apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True, enable_thinking=True
    )
    assert thinking.tokenizer_name != ours.tokenizer_name == ZooLM(model).tokenizer_name


def test_answers_reach_lm_evals_cache_as_they_come(ours, passes, tmp_path):
    cached = CachingLM(ours, str(tmp_path / "cache.db"))
    asked = {
        "loglikelihood": requests(*((f"{number}?", " Yes") for number in range(4))),
        "loglikelihood_rolling": requests((LONG * 2,), ("Short.",)),
        "generate_until": requests(*((f"{number}?", {"max_gen_toks": 3}) for number in range(4))),
    }
    # Not through the wrapper, which stores only at the end, and so nothing of a run that is interrupted.
    answers = {kind: getattr(ours, kind)(some) for kind, some in asked.items()}
    passes.clear()
    assert {kind: getattr(cached, kind)(some) for kind, some in asked.items()} == answers and not passes
    assert np.isfinite(answers["loglikelihood_rolling"]).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: ZooLM("demo"), "takes a language model from zoo.load, not a str"),
        (lambda model: ZooLM(model, max_length=5000), "max_length must be a whole number from 1 to 4096"),
        (lambda model: ZooLM(model, batch_size="auto"), "batch_size must be a whole number"),
        (lambda model: ZooLM(model, enable_thinkng=True), "did you mean enable_thinking"),
        (lambda model: ZooLM(model, reasoning_effort="low"), "does not use reasoning_effort"),
        (lambda model: ZooLM(model).chat_template("rag"), "not 'rag'"),
        (lambda model: ZooLM(model).apply_chat_template(CHAT[::-1]), "system message must come first"),
        (lambda model: ZooLM(model).loglikelihood(requests(("a", ""))), "without tokens"),
        (lambda model: ZooLM(model, max_length=9).loglikelihood(requests(("a", LONG))), "exceeds max_length"),
        (lambda model: ZooLM(model, max_length=9).generate_until(requests(("a", {}))), "max_gen_toks, 256, leaves no"),
        (lambda model: ZooLM(model).generate_until(requests(("a", {"num_beams": 4}))), "beam search"),
        (lambda model: ZooLM(model).generate_until(requests(("a", {"do_sample": True}))), "temperature above 0"),
        (lambda model: ZooLM(model).generate_until(requests(("a", {"typical_p": 0.5}))), "unknown option typical_p"),
    ],
)
def test_mistakes(model, mistake, message):
    with pytest.raises(zoo.InputError, match=message):
        mistake(model)
