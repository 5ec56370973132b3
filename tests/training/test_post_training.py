"""DPO and GRPO: against TRL, and as whole runs."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close, compilations
from tests.support.tiny import picture, shaken
from tests.support.training import chat, failing_at, gradients_as_params, logged, stirred
from zoo.cli import main
from zoo.training import Batch, Dpo, Example, Grpo, batch_logprobs, combine, objective_gradients, partition
from zoo.training.dataset import Dataset
from zoo.training.recipe import Recipe
from zoo.training.rollouts import advantages_of

PAIRS = [{"prompt": word, "chosen": word.upper(), "rejected": f"no {word}"} for word in ("ant", "bee", "cat")]
QUESTIONS = [{"prompt": f"Say {letter}", "wanted": "abcdefghijklm"} for letter in "xyz"]
SAMPLING = {"group_size": 8, "max_new_tokens": 4, "accumulate": 1, "batch_size": 2, "learning_rate": 0.02}


def share_wanted(text, row):
    return sum(character in row["wanted"] for character in text) / 4


def our_gradients(objective, model, reference, batch):
    logprobs = jax.jit(functools.partial(batch_logprobs, model.config, temperature=objective.temperature))
    batch = dataclasses.replace(batch, reference=logprobs(reference.params, batch)[0])
    trainable, frozen = partition(model.params)
    total, metrics, _ = jax.jit(functools.partial(objective_gradients, objective, model.config))(
        trainable, frozen, batch
    )
    return metrics.loss, combine(total, frozen)


@pytest.fixture
def trl_trainer(small, small_folder, tmp_path):
    """Of a model whose reference has other weights."""
    trl, datasets, transformers = map(pytest.importorskip, ("trl", "datasets", "transformers"))
    reference = dataclasses.replace(small, params=shaken(small.params, 1))
    reference.save(tmp_path / "reference")

    def build(method, rows, settings, **options):
        peer, other = map(transformers.AutoModelForCausalLM.from_pretrained, (small_folder, tmp_path / "reference"))
        usual = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
        trainer = getattr(trl, f"{method}Trainer")(
            peer,
            args=getattr(trl, f"{method}Config")(tmp_path / "trl", **usual, **settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(small_folder),
            **options,
        )
        trainer.ref_model.load_state_dict(other.state_dict())
        trainer.current_gradient_accumulation_steps = 1
        return trainer, peer.train()

    return build, reference


def test_dpo_matches_trl(small, trl_trainer, tmp_path):
    (build, reference), torch = trl_trainer, pytest.importorskip("torch")
    dataset = Dataset(PAIRS, small.processor, Recipe())
    batch = Batch.from_examples(small.config, [example for index in range(3) for example in dataset[index]])
    trainer, peer = build("DPO", PAIRS, {"beta": 0.03})
    arrays = {"input_ids": batch.token_ids, "attention_mask": batch.valid, "completion_mask": batch.weights}
    loss = trainer.compute_loss(peer, {name: torch.tensor(x[[0, 2, 4, 1, 3, 5]]).long() for name, x in arrays.items()})
    loss.backward()
    expected = loss.item(), gradients_as_params(peer, tmp_path / "gradients")
    assert_close(our_gradients(Dpo(0.03), small, reference, batch), expected)


def test_grpo_matches_trl_from_its_own_replies_and_rewards(small, trl_trainer, tmp_path):
    (build, reference), rewards = trl_trainer, [0.0, 1.0, 0.25, 3.0, -1.0, 3.0]
    settings = {"beta": 0.2, "temperature": 0.7, "num_generations": 3, "per_device_train_batch_size": 6}
    trainer, peer = build("GRPO", QUESTIONS, settings | {"max_completion_length": 5}, reward_funcs=lambda **_: rewards)
    inputs = trainer._generate_and_score_completions([{"prompt": text} for text in ["a"] * 3 + ["b c d"] * 3])
    # As if one reply had ended early.
    inputs["completion_mask"][1, 2:] = 0
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    loss = trainer.compute_loss(peer, inputs)
    loss.backward()
    ids, valid = (
        np.concatenate([inputs[f"{part}_{kind}"] for part in ("prompt", "completion")], axis=1)
        for kind in ("ids", "mask")
    )
    batch = Batch.from_token_ids(ids, valid, valid * (np.arange(ids.shape[1]) >= inputs["prompt_ids"].shape[1]))
    batch = dataclasses.replace(batch, advantages=advantages_of(np.reshape(rewards, (2, 3))).ravel())
    expected = loss.item(), gradients_as_params(peer, tmp_path / "gradients")
    assert_close(our_gradients(Grpo(0.2, temperature=0.7), small, reference, batch), expected)


def test_the_spellings_of_a_pair_give_the_same_examples(small):
    before, (good, bad) = chat("a", "b", "c"), ({"role": "assistant", "content": text} for text in ("yes", "no"))
    shared = [
        {"from": name, "value": turn["content"]} for name, turn in zip(("human", "gpt", "human"), before, strict=True)
    ]
    rows = [
        {"prompt": before, "chosen": "yes", "rejected": "no"},
        {"messages": before, "chosen": [good], "rejected": [bad]},
        {"prompt": "c", "chosen": [*before, good], "rejected": [*before, bad]},
        {
            "conversations": shared,
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ]
    sets = [Dataset([row], small.processor, Recipe()) for row in rows]
    whole = {"messages": [*before, good], "chosen": [*before, good], "rejected": [*before, bad]}
    sets.append(Dataset([whole], small.processor, Recipe(beta=0.1)))
    assert len({one.digest for one in sets}) == 1
    assert [small.tokenizer.decode(one.prompt.token_ids[one.learnt]) for one in sets[0][0]] == ["yes", "no"]
    with pytest.warns(UserWarning, match="are the same"):
        Dataset([rows[0] | {"rejected": "yes"}], small.processor, Recipe())
    with pytest.warns(UserWarning, match="give beta"):
        assert not Dataset([whole], small.processor, Recipe()).has_pairs


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([PAIRS[0], {"text": "a"}], {}, "row 1: .* in every row, or in none"),
        ([{"chosen": chat("a", "b"), "rejected": chat("c", "b")}], {}, "part at a turn of the assistant"),
        ([{"chosen": "a", "rejected": "b"}], {}, 'needs a "prompt"'),
        ([{"prompt": "z", "chosen": chat("a", "b"), "rejected": chat("a", "c")}], {}, "begin with the prompt"),
        ([{"text": "a"}], {"beta": 0.1}, "a setting of DPO"),
        (PAIRS, {"pack": True}, "pack is for supervised"),
        (PAIRS, {"validation": [{"text": "a"}]}, "in both the data and the validation"),
        (PAIRS, {"validation": [{}]}, "(?s)validation: .*row 0"),
    ],
)
def test_bad_pairs_are_refused_before_anything_is_written(small, tmp_path, rows, options, cause):
    with pytest.raises(zoo.InputError, match=cause):
        zoo.finetune(small, rows, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_whole_conversations_with_parts_pictures_and_a_greeting(hybrid):
    def talk(answer):
        parts = np.array([{"type": "image", "image": np.asarray(picture(64, 64))}, {"type": "text", "text": "What?"}])
        return [{"role": "assistant", "content": "Hello"}, *chat(parts, answer)]

    pair = Dataset([{"prompt": "What?", "chosen": talk("yes"), "rejected": talk("no")}], hybrid.processor, Recipe())[0]
    assert [hybrid.tokenizer.decode(one.prompt.token_ids[one.learnt]) for one in pair] == ["yes", "no"]
    assert hybrid.tokenizer.decode(pair[0].prompt.token_ids).count("What?") == len(pair[0].prompt.pictures) == 1


def test_what_a_reward_reads_is_part_of_the_data(small):
    rows = ([{"prompt": "?", "reward_model": {"ground_truth": [answer]}}] for answer in (1, 2))
    assert len({Dataset(one, small.processor, Recipe(), questions=True).digest for one in rows}) == 2


def test_dpo_learns_and_resumes(small, small_folder, tmp_path):
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(repr(row).replace("'", '"') for row in PAIRS))
    recipe = {"steps": 9, "batch_size": 2, "learning_rate": 0.01, "save_every": 4, "validation": data}
    trained = zoo.finetune(small, data, tmp_path / "whole", **recipe)
    assert logged(tmp_path / "whole")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(tmp_path / "whole", "validation_accuracy")[-1] == 1 and logged(tmp_path / "whole")[-1] < 0.2
    with pytest.raises(ConnectionError):
        zoo.finetune(small, data, tmp_path / "run", callback=failing_at(6), beta=0.1, **recipe)
    # The same pairs under other names are the same data.
    lines = [f"{pair['prompt']};{pair['chosen']};{pair['rejected']}" for pair in PAIRS]
    (sheet := tmp_path / "pairs.csv").write_text("\n".join(["Question;Good;Bad", *lines]))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (recipe | {"validation": sheet}).items()]
    flags += ["--prompt={question}", "--column=chosen=good", "--column=rejected=bad"]
    assert not main(["finetune", str(small_folder), str(sheet), str(tmp_path / "run"), *flags])
    jax.tree.map(np.testing.assert_array_equal, zoo.load(tmp_path / "run" / "model").params, trained.params)


@pytest.mark.slow
def test_an_adapters_reference_is_the_model_without_it_and_sees_the_picture(hybrid, tmp_path):
    model, row = stirred(hybrid.with_lora(2)), PAIRS[0] | {"images": [picture(64, 64)]}
    with pytest.warns(UserWarning, match="merged"):
        zoo.finetune(model, [row], tmp_path, batch_size=1, balance_weight=0, beta=0.5)

    def gain(example: Example):
        inputs = zoo.Inputs.from_prompts([example.prompt])
        own, base = (one.token_logprobs_fn(one.params, inputs)[0] for one in (model, hybrid))
        return (own - base)[example.learnt[1:]].sum()

    chosen, rejected = map(gain, Dataset([row], hybrid.processor, Recipe())[0])
    assert_close(logged(tmp_path, "margin")[0], 0.5 * (chosen - rejected))


@pytest.mark.slow
def test_grpo_raises_the_reward_without_compiling_again_and_resumes_after_a_reward_fails(small, tmp_path):
    options, counts = SAMPLING | {"steps": 24, "save_every": 10, "beta": 0.01}, []
    with compilations() as names:
        whole = zoo.grpo(
            small, QUESTIONS, share_wanted, tmp_path / "whole", callback=lambda _: counts.append(len(names)), **options
        )
    rewards = logged(tmp_path / "whole", "reward")
    assert np.mean(rewards[:3]) < 0.2 and np.mean(rewards[-3:]) > 0.8 and counts[1] == counts[8]
    assert logged(tmp_path / "whole", "kl")[0] < 1e-6 < logged(tmp_path / "whole", "kl")[-1]

    marks = iter([*[None] * 16 * 12, math.nan])
    failing = {"share_wanted": lambda text, row: next(marks) or share_wanted(text, row)}
    with pytest.raises(zoo.InputError, match=r"row \d in step 13, returned nan.*last good checkpoint is step 10"):
        zoo.grpo(small, QUESTIONS, failing, tmp_path / "run", **options)
    resumed = zoo.grpo(small, QUESTIONS, share_wanted, tmp_path / "run", **options)
    assert logged(tmp_path / "run", "reward") == rewards
    jax.tree.map(np.testing.assert_array_equal, resumed.params, whole.params)


@pytest.mark.parametrize(
    ("rows", "reward", "options", "cause"),
    [
        (QUESTIONS, lambda text, row: row["absent"], {}, "raised KeyError.*no checkpoint yet"),
        ([{"q": "a", "n": "07"}], lambda text, row: [row], {"prompt": "{q}?"}, "'q': 'a', 'n': '07', 'prompt': 'a[?]'"),
        (QUESTIONS, lambda text, row: None, {}, "returned None"),
        (QUESTIONS, lambda completions, **_: [], {}, "as in TRL"),
        (QUESTIONS, lambda text: 0, {}, r"must take \(text, row\)"),
        (QUESTIONS, share_wanted, {"group_size": 1}, "2 or more"),
        (QUESTIONS, share_wanted, {"temperature": 0}, "temperature must be a number above 0"),
        (["fine", {"messages": chat("a", "b")}], share_wanted, {}, "row 1: .*nothing is left to reply to"),
    ],
)
def test_grpo_names_what_is_wrong(small, tmp_path, rows, reward, options, cause):
    with pytest.raises(zoo.InputError, match=cause):
        zoo.grpo(small, rows, reward, tmp_path, **SAMPLING | options)
