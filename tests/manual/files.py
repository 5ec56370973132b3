"""The files that the manual's examples name, as a reader would have them."""

import numpy as np
from PIL import Image

import zoo
from tests.support.jobs import write_rows
from tests.support.sound import recording, sound
from tests.support.tasks import write_task
from tests.support.tiny import DENSE, SPEECH, edit_json, write_checkpoint, write_embedding_files
from tests.support.tokenizer import put_around
from tests.support.video import write_video
from zoo.configs.vae import VaeConfig
from zoo.demo.scenes import random_scene, scene_stream

_PICTURES = "before.jpg cat.png new.jpg part.jpg photo.jpg photos/a.png photos/b.png scan.png sign.jpg two.jpg"


def write_files(folder):
    rng = scene_stream("unseen", 0)
    (folder / "photos").mkdir()
    for name in _PICTURES.split():
        Image.fromarray(random_scene(rng).picture()).save(folder / name)
    write_video(folder / "clip.mp4", [random_scene(rng).picture() for _ in range(25)], fps=0.25)

    first, second = (Image.fromarray(random_scene(rng).picture()) for _ in range(2))
    first.save(folder / "report.pdf", save_all=True, append_images=[second], resolution=200)
    (folder / "talk.wav").write_bytes(recording(sound(3)))
    edit_json(write_checkpoint(SPEECH, folder / "asr") / "generation_config.json", max_new_tokens=8)
    write_embedding_files(write_checkpoint(DENSE, folder / "retriever"), DENSE.decoder.width)
    put_around(folder / "retriever", "$A <|endoftext|>", ["yes", "no"])
    write_rows(folder / "corpus.jsonl", [{"text": "A hinge." * count} for count in range(1, 4)])

    (folder / "parts.csv").write_text("sku,part,photo\n007,hinge,part.jpg\n008,sign,sign.jpg\n")

    write_task(folder, "quiz")

    (folder / "bucket").mkdir()
    for rows in ("rows.jsonl", "bucket/rows.jsonl"):
        write_rows(folder / rows, [{"id": number, "prompt": "How many shapes?"} for number in range(8)])
    write_rows(folder / "data.jsonl", [{"prompt": "Which corner is red?", "completion": "the top left"}] * 4)

    np.save(folder / "latents.npy", rng.normal(size=(8, 8, 4)).astype(np.float32))
    # A single file does not say how many groups its norms have, so this needs the usual 32.
    zoo.random(VaeConfig(widths=(32, 32), blocks_per_level=1), dtype="float32").save(folder / "ae")
    (folder / "ae/diffusion_pytorch_model.safetensors").rename(folder / "ae.safetensors")
