"""Training on videos and deepstack features has PyTorch's loss and gradients."""

import copy
import functools

import jax
import numpy as np
import pytest

from tests.support import tokenizer
from tests.support.compare import assert_close
from tests.support.tiny import picture
from tests.support.training import chat, gradients_as_params
from zoo.training import Batch, chat_example, combine, gradients, partition

torch = pytest.importorskip("torch")
reference = pytest.importorskip("tests.support.reference")


def test_a_video_and_a_later_image(saved, tmp_path):
    peer, folder, model = saved("qwen3_vl")
    frames, image = np.stack([picture(96, 64, seed) for seed in range(4)]), picture(64, 64, 9)
    talk = chat([{"type": "video", "fps": 2}, {"type": "text", "text": "What?"}], "Snow.", [{"type": "image"}], "More.")
    example = chat_example(model.processor, talk, images=image, videos=[list(frames)])
    batch = Batch.from_examples(model.config, [example])
    assert len(batch.pictures.valid) == 4 and np.unique(batch.sources[..., 0]).tolist() == [-1, 0, 1, 2]
    trainable, frozen = partition(model.params)
    found, metrics = jax.jit(functools.partial(gradients, model.config))(trainable, frozen, batch)

    processor, peer = reference.make_processor("qwen3_vl", folder), copy.deepcopy(peer).requires_grad_(True)
    video = {"videos": [frames], "video_metadata": [{"total_num_frames": 4, "fps": 2.0, "duration": 2.0}]}
    inputs = processor(text=processor.apply_chat_template(talk), images=[image], **video, return_tensors="pt")
    labels = torch.where(torch.tensor(example.learnt), inputs["input_ids"], -100)
    assert labels[labels >= 0].tolist() == [*b"Snow.", tokenizer.IM_END, *b"More.", tokenizer.IM_END]
    loss = peer(**inputs, labels=labels).loss
    loss.backward()
    assert_close(metrics.loss, loss.item())
    assert_close(combine(found, frozen), gradients_as_params(peer, tmp_path))
