"""The loss and its gradients are PyTorch's, and adapters pass to and from PEFT."""

import copy
import functools

import jax
import numpy as np
import pytest

import zoo
from tests.support import tokenizer
from tests.support.compare import assert_close
from tests.support.tiny import picture, token_ids
from tests.support.training import chat, gradients_as_params, stirred
from zoo.training import Batch, chat_example, combine, gradients, partition

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
reference = pytest.importorskip("tests.support.reference")

IDS = token_ids(1, 13)


def their_logits(peer):
    with torch.no_grad():
        return peer(input_ids=torch.tensor(IDS).long()).logits.numpy()


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen2_5_vl"])
def test_loss_and_gradients_on_conversations_with_pictures(saved, name, tmp_path):
    peer, folder, model = saved(name)
    images, answers = [picture(130, 70), picture(60, 60, 1)], ["Noise, all over it.", "More."]
    talks = [chat([{"type": "image"}, {"type": "text", "text": "What?"}], answer) for answer in answers]
    examples = [chat_example(model.processor, talk, images=image) for talk, image in zip(talks, images, strict=True)]
    trainable, frozen = partition(model.params)
    ours = jax.jit(functools.partial(gradients, model.config, balance_weight=0.3))
    found, metrics = ours(trainable, frozen, Batch.from_examples(model.config, examples))

    processor, peer = reference.make_processor(name, folder), copy.deepcopy(peer).requires_grad_(True)
    inputs = processor(text=processor.apply_chat_template(talks), images=images, padding=True, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, answer in enumerate(answers):
        end = int(inputs["attention_mask"][row].sum()) - 1
        labels[row, end - len(answer) - 1 : end] = torch.tensor([*answer.encode(), tokenizer.IM_END])
    if routed := name == "qwen3_5_moe":
        peer.config.text_config.router_aux_loss_coef = peer.router_aux_loss_coef = 0.3
    output = peer(**inputs, labels=labels, **({"output_router_logits": True} if routed else {}))
    output.loss.backward()
    assert metrics.tokens == (labels >= 0).sum().item()
    assert_close(metrics.loss, output.loss.item())
    assert metrics.balance == pytest.approx(output.aux_loss.item() if routed else 0, rel=1e-4)
    assert_close(combine(found, frozen), gradients_as_params(peer, tmp_path))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_5_moe", ["all-linear", "experts", "visual"]),
        ("qwen3_moe", ["k_proj", "down_proj", "experts.gate_up_proj"]),
        ("qwen2_5_vl", ["v_proj", "up_proj", "merger"]),
    ],
)
def test_peft_opens_our_adapter_and_transformers_our_merged_model(saved, name, targets, tmp_path):
    peer, _, model = saved(name)
    adapted = stirred(model.with_lora(3, alpha=5, targets=targets))
    adapted.save_adapter(tmp_path / "adapter")
    adapted.merged().save(tmp_path / "merged")
    logits = adapted.logits(IDS)
    assert np.abs(logits - their_logits(peer)).max() > 0.1

    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(peer), tmp_path / "adapter")
    assert_close(logits, their_logits(theirs))
    merged = type(peer).from_pretrained(tmp_path / "merged", experts_implementation="eager")
    expected = theirs.merge_and_unload().state_dict()
    assert_close(*({key: value.numpy() for key, value in each.items()} for each in (merged.state_dict(), expected)))
    np.testing.assert_array_equal(model.with_adapter(tmp_path / "adapter").logits(IDS), logits)


def test_we_open_an_adapter_that_peft_made_and_save_it_again(saved, tmp_path):
    peer, _, model = saved("qwen3_5_moe")
    config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        use_rslora=True,
        init_lora_weights=False,
        rank_pattern={"v_proj": 5},
        alpha_pattern={"in_proj_z": 1, "experts.down_proj": 7},
        target_modules=["q_proj", "v_proj", "in_proj_z", "qkv"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    theirs = peft.get_peft_model(copy.deepcopy(peer), config)
    theirs.save_pretrained(tmp_path / "theirs")
    adapted = model.with_adapter(tmp_path / "theirs")
    assert_close(adapted.merged().logits(IDS), their_logits(theirs))
    adapted.save_adapter(tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(copy.deepcopy(peer), tmp_path / "ours")
    assert_close(their_logits(again), their_logits(theirs))


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "Gaussian", "fan_in_fan_out": True, "lora_dropout": 0.1},
        {"bias": "all"},
        {"modules_to_save": ["lm_head", "norm"]},
        {"velora_config": {"num_groups": 2}},
        {"monteclora_config": {}},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_whose_maths_is_plain_loads_however_it_was_trained(saved, options, tmp_path):
    peer, folder, model = saved("qwen2_5_vl")
    theirs = peft.get_peft_model(copy.deepcopy(peer), peft.LoraConfig(r=2, target_modules=["q_proj"], **options)).eval()
    for name, weight in theirs.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            weight.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_close(model.with_adapter(tmp_path).logits(IDS), their_logits(theirs))
    for other in ({"dtype": "bfloat16"}, {"quantize": "int8"}):
        zoo.load(folder, **other).with_adapter(tmp_path)

    theirs.get_input_embeddings().weight.data[3, 1] += 0.1
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(zoo.CheckpointError, match=r"nor equal to its own weights, such as .*embed_tokens"):
        model.with_adapter(tmp_path)
