"""float32 means float32 on a GPU too, where products default to TF32."""

import jax
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.tiny import HYBRID, picture, write_checkpoint

pytestmark = pytest.mark.gpu


def test_gpu_agrees_with_cpu(tmp_path):
    folder = write_checkpoint(HYBRID, tmp_path / "model")

    def run():
        model = zoo.load(folder, dtype="float32")
        prompt = {"prompt": "What is in this picture? " * 4, "images": [picture(130, 70)]}
        logits = model.logits(model.prepare(**prompt))
        greedy = model.generate(**prompt, max_new_tokens=12, ignore_eos=True)
        drawn = model.generate(
            **prompt, max_new_tokens=12, ignore_eos=True, temperature=0.8, top_k=9, top_p=0.9, seed=1
        )
        return logits, greedy.token_ids + drawn.token_ids

    logits, tokens = run()
    with jax.default_device("cpu"):
        cpu_logits, cpu_tokens = run()
    assert (logits.device.platform, cpu_logits.device.platform) == ("gpu", "cpu")
    assert_close(logits, cpu_logits)
    assert tokens == cpu_tokens
    assert jax.config.jax_default_matmul_precision is None
