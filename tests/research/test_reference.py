"""Recorded and edited values against what hooks see in transformers."""

import contextlib

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.tiny import picture, token_ids

torch = pytest.importorskip("torch")
reference = pytest.importorskip("tests.support.reference")

IDS = token_ids(1, 13)
THEIR_IDS = torch.tensor(IDS).long()


@contextlib.contextmanager
def hooked(modules, hook=None):
    """Yields the first input and the first output of each of `modules`, by its key, once the model has run."""
    inputs, outputs = {}, {}

    def watcher(key):
        def watch(module, args, result):
            inputs[key] = args[0].numpy().copy() if args else None
            outputs[key] = (result[0] if isinstance(result, tuple) else result).numpy().copy()

        return watch

    with contextlib.ExitStack() as stack:
        for key, module in modules.items():
            stack.enter_context(module.register_forward_hook(hook or watcher(key)))
        yield inputs, outputs


def test_every_value_of_a_hybrid(saved):
    peer, _, model = saved("qwen3_5_moe_text")
    layers, linear = dict(enumerate(peer.model.layers)), (0, 2, 3)
    mixers = {i: layer.linear_attn if i in linear else layer.self_attn for i, layer in layers.items()}
    modules = {("out", i): mixer.out_proj if i in linear else mixer.o_proj for i, mixer in mixers.items()}
    modules |= {(name, i): mixers[i].get_submodule(f"in_proj_{name}") for name in "ab" for i in linear}
    modules |= {("mlp", i): layer.mlp for i, layer in layers.items()} | {("layer", i): layers[i] for i in layers}
    with hooked(modules) as (inputs, outputs):
        theirs = peer(input_ids=THEIR_IDS, output_hidden_states=True, output_router_logits=True, use_cache=True)
    earlier = peer(input_ids=THEIR_IDS[:, :6], use_cache=True).past_key_values

    names = [name for name in model.named_values if name != "state"]
    ours = model.probe(IDS, [*names, zoo.Record("state", positions=[-1, 5, -1])])
    assert_close(ours["embeddings"], theirs.hidden_states[0].numpy())
    assert_close([ours["hidden"][i] for i in range(3)], [state.numpy() for state in theirs.hidden_states[1:4]])
    assert_close(ours["final_hidden"], theirs.hidden_states[-1].numpy())
    assert_close(ours["logits"], theirs.logits.numpy())
    for i in layers:
        assert_close(ours["hidden"][i], outputs["layer", i])
        assert_close(ours["head_outputs"][i].reshape(1, 13, -1), inputs["out", i])
        assert_close(ours["mixer_output"][i], outputs["out", i])
        assert_close(ours["feed_forward_output"][i], outputs["mlp", i])
        assert_close(ours["router_logits"][i][0], theirs.router_logits[i].numpy())
        shares, ids = theirs.router_logits[i].softmax(-1).topk(3)
        assert ours["expert_ids"][i][0].tolist() == ids.tolist()
        assert_close(ours["expert_weights"][i][0], (shares / shares.sum(-1, keepdim=True)).numpy())
        assert ours["expert_load"][i][0].tolist() == ids.ravel().bincount(minlength=7).tolist()
    assert tuple(ours["state"]) == tuple(ours["beta"]) == linear
    for i in linear:
        step = torch.nn.functional.softplus(torch.tensor(outputs["a", i]) + mixers[i].dt_bias)
        assert_close(ours["log_decay"][i], (-mixers[i].A_log.exp() * step).numpy())
        assert_close(ours["beta"][i], torch.tensor(outputs["b", i]).sigmoid().numpy())
        last, sixth = (cache.layers[i].recurrent_states[0].numpy() for cache in (theirs.past_key_values, earlier))
        assert_close(ours["state"][i], np.stack([last, sixth, last], axis=1))


def test_an_edit_and_its_gradient(saved):
    peer, _, model = saved("qwen3")
    shift = np.random.default_rng(0).normal(size=60).astype(np.float32)
    their_shift, where = torch.tensor(shift, requires_grad=True), (torch.arange(13) >= 9)[:, None]
    with hooked({1: peer.model.layers[1]}, lambda module, args, hidden: hidden + where * their_shift):
        theirs = peer(input_ids=THEIR_IDS).logits
    theirs[0, -1, 5].backward()

    def chosen_logit(shift):
        edit = zoo.Edit("hidden", lambda hidden: hidden + shift, layers=1, positions=slice(-4, None))
        logits = model.probe(IDS, edit=edit)["logits"]
        return logits[0, -1, 5], logits

    gradient, logits = jax.grad(chosen_logit, has_aux=True)(shift)
    assert_close(logits, theirs.detach().numpy())
    assert_close(gradient, their_shift.grad.numpy())


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl"])
def test_tower_values_lie_at_their_tokens(saved, name):
    peer, folder, model = saved(name)
    image, processor = picture(170, 110), reference.make_processor(name, folder)
    pixels = processor.image_processor(images=[image], return_tensors="pt")
    with hooked({1: peer.model.visual.blocks[1], "merger": peer.model.visual.merger}) as (_, outputs):
        theirs = peer.model.get_image_features(**pixels)
    block = outputs[1].reshape(-1, 4, 36)
    if name == "qwen2_5_vl":
        # Their blocks hold the tokens window by window. Each one's merged features tell where it belongs.
        distances = np.abs(theirs.pooler_output[0].numpy()[:, None] - outputs["merger"]).sum(axis=-1)
        assert (distances.argmin(axis=1) != np.arange(len(block))).any()
        block = block[distances.argmin(axis=1)]

    inputs = model.prepare([5, 6, model.config.media_tokens.image, 7], images=[image])
    inside = inputs.token_ids[0] == model.config.media_tokens.image
    deep = ["deepstack_features"] if name == "qwen3_vl" else []
    ours = model.probe(inputs, ["tower_features", zoo.Record("tower_hidden", layers=1), *deep])
    assert_close(ours["tower_hidden"][1][0, inside], block)
    assert_close(ours["tower_features"][0, inside], theirs.pooler_output[0].numpy())
    assert not ours["tower_features"][0, ~inside].any()
    for layer, features in ours.get("deepstack_features", {}).items():
        assert_close(features[0, inside], torch.cat(list(theirs.deepstack_features[layer])).reshape(-1, 60).numpy())


def test_scores(saved):
    peer, _, model = saved("qwen3")
    likeliest = reference.greedy(peer, 4, input_ids=THEIR_IDS)
    continuations = [likeliest, [7], token_ids(11, seed=1).tolist(), "A pilot."]
    scores = model.score(IDS[0], continuations)
    assert [score.greedy for score in scores] == [True, False, False, False]
    assert scores[3].token_ids == model.tokenizer.encode("A pilot.")
    for score in scores:
        logprobs = peer(input_ids=torch.tensor([[*IDS[0], *score.token_ids]]).long()).logits[0, 12:-1].log_softmax(-1)
        expected = logprobs[range(len(logprobs)), score.token_ids].numpy()
        assert_close(np.array(score.logprobs), expected)
        assert_close([score.total, score.mean], [expected.sum(), expected.mean()])


def test_transformers_opens_a_model_pruned_to_equal_counts(saved, tmp_path):
    peer, _, model = saved("qwen3_moe")
    pruned = model.prune_experts(model.expert_use([IDS[0]]).top(4))
    pruned.save(tmp_path)
    reopened, found = type(peer).from_pretrained(tmp_path, output_loading_info=True, experts_implementation="eager")
    assert not any(found.values())
    assert_close(pruned.logits(IDS), reopened(input_ids=THEIR_IDS).logits.detach().numpy())
