"""What a notebook shows for models, replies and caches."""

import dataclasses
import html
import re

import jax
import numpy as np
import pytest

import zoo
from zoo.inputs.prompt import SeenMedia


def shown(value):
    """The text of each element, as a browser would show it."""
    return [html.unescape(text) for text in re.findall(r">([^<]+)<", value._repr_html_())]


def facts(value):
    _, *cells = shown(value)
    return dict(zip(cells[::2], cells[1::2], strict=True))


@pytest.fixture(scope="module")
def demo():
    return zoo.load("demo", dtype="float32")


def test_a_model(demo):
    count = sum(leaf.size for leaf in jax.tree.leaves(demo.params))
    assert shown(demo)[0] == f"qwen3_5_moe model, {count:,} parameters"
    assert facts(demo) == {
        "layers": "1 GatedDeltaNet and 1 Attention, of width 64",
        "experts": "2 of 8 for each token, in 2 layers",
        "context": "2,048 tokens",
        "tower": "depth 1, for images and video",
        "weights": f"{4 * count / 1e6:.1f} MB in float32",
        "devices": jax.devices()[0].device_kind,
    }


def test_a_model_says_how_it_was_changed(demo):
    assert facts(demo.with_lora(2))["weights"].endswith("with a LoRA adapter")
    assert facts(demo.prune_experts({0: [1, 2, 3]}))["experts"].startswith("2 of 3 to 8 ")
    assert set(facts(zoo.load("demo", only="vision"))) == {"tower", "weights", "devices"}
    small = facts(zoo.load("demo", only="text", quantize="int8", disk_experts=True, expert_cache_size=4))
    assert small["offload"] == "disk_experts=True, expert_cache_size=4"
    assert "int8" in small["weights"] and "tower" not in small


def test_a_vae():
    assert facts(zoo.load("demo-vae"))["latents"] == "4 channels for each 4 x 4 pixels"


def test_a_reply_is_text_whatever_the_model_wrote():
    text = "<script>alert(1)</script>\n& more"
    media = SeenMedia("a", 64, 32, 1, None, 2), SeenMedia("b", 32, 32, 6, 2.0, 3)
    reply = zoo.Reply(text, "<b>so</b> " * 999, [1, 2, 3], "length", 1200, 1000, 1.0, 0.5, media=media)
    assert "<script" not in reply._repr_html_() and "<b>" not in reply._repr_html_()
    assert shown(reply)[0] == text
    found = facts(reply)
    assert 200 < len(found.pop("reasoning")) <= 300
    assert found == {
        "saw": "an image of 64 x 32, as 2 tokens\n6 frames of 32 x 32, as 3 tokens",
        "tokens": "1,200 in the prompt (1,000 cached), and 3 new at 4.0 a second",
        "cut off": "at the token limit",
    }
    assert shown(dataclasses.replace(reply, text=""))[0] == "No text; the token ids are [1, 2, 3]"


def test_a_cache(demo):
    cache = demo.init_cache(batch=2, capacity=1024)
    cache = dataclasses.replace(cache, lengths=jax.numpy.array([5, 1024]), overflowed=jax.numpy.array([False, True]))
    assert shown(cache)[0] == "Cache with room for 2 x 1,024 tokens"
    assert facts(cache) == {
        "tokens in each row": "5, 1024",
        "keys and values": "2.1 MB in 1 of 2 layers",
        "recurrent states": "21.0 kB in 1 of 2 layers",
        "overflowed rows": "1",
    }
    # A notebook then shows the plain repr.
    assert jax.eval_shape(lambda: cache)._repr_html_() is None
    assert jax.tree.map(np.asarray, cache)._repr_html_() is None
    cache.layers[1].keys.delete()
    assert cache._repr_html_() is None


def test_a_report_reads_as_it_prints():
    assert repr(zoo.inspect("demo")).startswith("family      qwen3_5_moe\n")
