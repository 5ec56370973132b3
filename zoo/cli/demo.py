"""`zoo demo`: the whole library at toy size, with no download."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import zoo
from zoo.errors import InputError

_ABOUT = (
    "A toy: a tiny Qwen3.5-MoE vision model and a tiny VAE, trained with this library on drawn scenes.\n"
    "It knows five kinds of question about coloured shapes, and nothing else."
)
_ENLARGED = 8


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("demo", help="run two toy models, offline", description=_ABOUT)
    parser.add_argument("--seed", type=int, metavar="N", help="chooses the scene; by default a new one each time")
    parser.add_argument("--out", type=Path, metavar="F", help="where to save the picture (zoo-demo.png)")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    import jax

    # These models run in milliseconds, so the wait is all compiling.
    option = "jax_disable_most_optimizations"
    before = jax.config.values[option]
    jax.config.update(option, True)
    try:
        _show(args)
    finally:
        jax.config.update(option, before)


def _show(args: argparse.Namespace) -> None:
    import numpy as np
    from PIL import Image

    from zoo.demo.scenes import random_scene, scene_stream
    from zoo.files import uninterrupted

    if args.seed is not None and args.seed < 0:
        raise InputError(f"the seed must be 0 or more, not {args.seed}")
    path = args.out or _unused_name()
    if path.exists() and not args.overwrite:
        raise InputError(f"{path} exists; choose another name, or pass --overwrite")
    print(_ABOUT, end="\n\n", flush=True)
    rng = scene_stream("unseen", args.seed)
    scene = random_scene(rng)
    vae = zoo.load("demo-vae", dtype="float32", progress=False)
    latents = vae.encode(vae.to_pixels(scene.picture()))
    (decoded,) = vae.to_images(vae.decode(latents))
    pair = np.hstack([scene.picture(), np.full((decoded.height, 1, 3), 255, np.uint8), decoded])
    try:
        with uninterrupted():
            Image.fromarray(pair.repeat(_ENLARGED, 0).repeat(_ENLARGED, 1)).save(path)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"cannot save the picture as {path}: {error}") from None
    print("Drew " + ", ".join(f"a {thing.colour} {thing.shape} ({thing.place})" for thing in scene.things) + ".")
    size = "x".join(map(str, latents.shape[1:]))
    print(f"The VAE took it to {size} latents and back. The model sees that copy:\n", flush=True)

    questions = scene.questions(rng)
    model = zoo.load("demo", dtype="float32", progress=False)
    replies = model.generate_batch([question.text for question in questions], images=[[decoded]] * len(questions))
    for question, reply in zip(questions, replies, strict=True):
        verdict = "right" if reply.text == question.answer else f"wrong: it is {question.answer}"
        print(f"  {question.text:<32}{reply.text:<20}({verdict})")
    print(f"\nSaved {path}: the drawing on the left, the VAE's copy on the right.")
    print('A real model runs the same way: zoo generate Qwen/Qwen3.5-0.8B "What is this?" --image photo.jpg')


def _unused_name() -> Path:
    names = (Path("zoo-demo.png" if number == 1 else f"zoo-demo-{number}.png") for number in itertools.count(1))
    return next(name for name in names if not name.exists())
