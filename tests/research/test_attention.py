"""Attention patterns, queries, keys, values, neurons and the logit lens."""

import numpy as np
import pytest

import zoo
from tests.research.support import LING_LIKE, drawn_on_host
from tests.support.compare import assert_close, relative_error
from tests.support.tiny import token_ids
from zoo import Edit, Record

IDS = token_ids(1, 13)


def test_against_transformers(saved):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    _, folder, model = saved("qwen3_5_moe_text")
    routed = []
    peer, seen = (
        transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager"
        ),
        [],
    )
    peer.model.layers[1].mlp.shared_expert.down_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    peer.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, args: routed.extend(args))
    with torch.no_grad():
        theirs = peer(torch.tensor(IDS).long(), output_attentions=True, output_hidden_states=True, use_cache=True)
        lens = peer.lm_head(peer.model.norm(theirs.hidden_states[2]))
    ours = model.probe(IDS, ["attention", "keys", "values", "neurons", "expert_neurons", "hidden", "logits"])
    held = theirs.past_key_values.layers[1]
    for name, expected in (("attention", theirs.attentions[0]), ("keys", held.keys), ("values", held.values)):
        assert_close(ours[name][1], expected.transpose(1, 2).numpy())
    assert_close((ours["neurons"][1][0], ours["logits"]), (seen[0].numpy(), theirs.logits.numpy()))
    assert_close(model.unembed(model.params, ours["hidden"][1]), lens.numpy())
    gate, up = torch.einsum("tkoi,ti->tko", peer.model.layers[1].mlp.experts.gate_up_proj[routed[1]], routed[0]).chunk(
        2, -1
    )
    assert_close(ours["expert_neurons"][1][0], (torch.nn.functional.silu(gate) * up).detach().numpy())


def test_silencing_a_chosen_experts_neurons_equals_taking_its_weight_away(hybrid):
    silenced, unweighted = (
        hybrid.probe(IDS, edit=Edit(name, lambda x: x.at[0].set(0)))["logits"]
        for name in ("expert_neurons", "expert_weights")
    )
    assert_close(silenced, unweighted)
    assert relative_error(silenced, hybrid.logits(IDS)) > 0.01


def test_a_delta_rules_pattern_is_what_its_recurrence_makes_of_each_value(hybrid):
    for model in (hybrid, drawn_on_host(LING_LIKE)):
        found = model.probe(IDS, ["attention", "queries", "keys", "log_decay", "beta", "logits"])
        assert_close(found["logits"], model.logits(IDS))
        queries, keys, log_decay, beta = (np.asarray(found[n][0][0]) for n in ("queries", "keys", "log_decay", "beta"))
        # For the last head: how much of each position's value each row of the state holds.
        state, expected = np.zeros((keys.shape[-1], 13)), []
        for at, key in enumerate(keys[:, -1]):
            state = state * np.exp(log_decay[at, -1]).reshape(-1, 1)
            state = state + beta[at, -1] * np.outer(key, np.eye(13)[at] - key @ state)
            expected.append(queries[at, -1] @ state)
        assert_close(found["attention"][0][0, :, -1], np.array(expected))


def test_editing_a_pattern_equals_editing_the_value_that_it_hides(hybrid):
    valid = np.ones((2, 13), bool)
    valid[1, :3] = False
    inputs, unread = zoo.Inputs.from_token_ids(token_ids(2, 13), valid), Edit("attention", lambda w: w.at[:, 4].set(0))
    found = hybrid.probe(inputs, ["logits", Record("attention", positions=-1)], edit=unread)
    assert found["attention"][1].shape == (2, 1, 6, 13) and not found["attention"][1][1, ..., 10:].any()
    assert_close(found["logits"], hybrid.probe(inputs, edit=Edit("values", lambda _: 0, positions=4))["logits"])
    by_column = hybrid.probe(inputs, ["attention"], edit=unread)["attention"][1]
    assert_close(by_column[1, -1, :, 3:], found["attention"][1][1, 0, :, :10])
    assert not by_column[1, ..., :3].any()
    assert relative_error(found["logits"][0], hybrid.logits(inputs)[0]) > 0.01


def test_an_edited_key_stays_in_the_cache_and_neurons_are_edited_while_generating(dense):
    edits = [Edit("keys", lambda key: -key, positions=2), Edit("neurons", lambda x: x.at[::2].set(0), layers=0)]
    edits.append(Edit("queries", lambda query: 2 * query, layers=1))
    reply = dense.generate(IDS[0], max_new_tokens=4, ignore_eos=True, edit=edits, record=Record("logits"))
    whole = np.array([[*IDS[0], *reply.token_ids[:-1]]])
    assert_close(reply.recorded["logits"], dense.probe(whole, edit=edits)["logits"][0])
    assert relative_error(reply.recorded["logits"], dense.logits(whole)[0]) > 0.01


def test_what_has_no_pattern_is_refused(hybrid):
    assert "attention" not in hybrid.named_values
    with pytest.raises(zoo.InputError, match="probe the prompt and its reply"):
        hybrid.generate(IDS[0], record="attention")
    with pytest.raises(zoo.InputError, match="layer 0's state is edited"):
        hybrid.probe(IDS, "attention", edit=Edit("state", lambda state: 0 * state))
