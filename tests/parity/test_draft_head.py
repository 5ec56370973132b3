"""The multi-token head against transformers' `MtpModel`."""

import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.script import saying
from tests.support.stored import with_draft_head
from tests.support.tiny import token_ids
from zoo.engine.drafts import Drafting
from zoo.layers.draft_head import DraftHead
from zoo.layers.span import Span
from zoo.layers.weights import bind

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
modeling_layers = pytest.importorskip("transformers.modeling_layers")


class Peer:
    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager")
        text = self.model.requires_grad_(False).config.text_config
        text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
        # It takes the last layer for a pattern, which in published models has full attention.
        layers = self.model.get_decoder().layers
        layers.append(layers[text.layer_types.index("full_attention")])
        self.head = modeling_layers.MtpModel.from_pretrained(self.model).requires_grad_(False)
        del layers[-1]

    def hidden(self, ids):
        return self.model.model(input_ids=torch.tensor([ids])).last_hidden_state

    def guessed(self, ids, earlier):
        positions = torch.arange(1, len(ids))[None]
        return self.head.forward_layer(0, earlier, positions, None, input_ids=torch.tensor([ids[1:]]))

    def drafts(self, ids):
        ids, earlier = list(ids), self.hidden(ids[:-1])
        for _ in range(3):
            last = self.guessed(ids, earlier)[:, -1:]
            ids.append(int(self.model.lm_head(last).argmax()))
            earlier = torch.cat([earlier, last], dim=1)
        return ids[-3:]


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe"])
def both(request, saved, tmp_path_factory):
    folder = with_draft_head(saved(request.param).folder, tmp_path_factory.mktemp("head") / "model")
    return zoo.load(folder, dtype="float32"), Peer(folder)


def test_the_head_gives_the_hidden_states_of_the_reference(both):
    (model, peer), ids = both, token_ids(21).tolist()
    runner, earlier = model.engine(speculate="mtp").runner, peer.hidden(ids[:-1])
    config, params = runner.config.decoder, runner.params["decoder"]["draft_head"]
    head = bind(DraftHead, config.draft_block, config.width, config.norm, params=params)
    embeddings = model.token_embedding(model.params, [ids[1:]])
    assert_close(head(embeddings, earlier.numpy(), Span.of(embeddings, config.rope))[0], peer.guessed(ids, earlier))


@pytest.mark.parametrize("length", [1, 40])
def test_the_engine_drafts_what_the_reference_does_whatever_was_accepted_before(both, length, monkeypatch):
    """The reply is made to follow the reference's drafts for so many tokens of each round, and then to leave them."""
    (model, peer), prompt, reply = both, token_ids(length).tolist(), [5]
    right = [3, 0, 2, 1, 3, 3, 0, 0, 1, 2]
    for count in right:
        drafts = [*peer.drafts(prompt + reply), 9]
        reply += [*drafts[:count], (drafts[count] + 1) % 256]
    monkeypatch.setattr("zoo.engine.batch.drafting_for", lambda config, rows, by_head: Drafting(3, 0.0, by_head))
    options = {"logits_processor": saying(*reply), "max_new_tokens": len(reply), "ignore_eos": True}
    assert model.generate(prompt, speculate="mtp", **options).accepted_tokens == sum(right)
