"""How often the demo model answers all five questions about an unseen scene rightly, and whether transformers agrees.

The program that draws a scene also writes its answers.

python -m benchmarks.demo_accuracy
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import zoo
from zoo.checkpoint.source import open_source
from zoo.demo.scenes import random_scene, scene_stream


class Quiz(NamedTuple):
    """The questions of one scene are adjacent, and each has its own entry in `pictures`."""

    pictures: list[Any]
    questions: list[str]
    answers: list[str]
    scenes: int

    @classmethod
    def unseen(cls, scenes: int, seed: int = 0, vae: zoo.Vae | None = None) -> "Quiz":
        rng = scene_stream("unseen", seed)
        drawn = [random_scene(rng) for _ in range(scenes)]
        pictures: list[Any] = [scene.picture() for scene in drawn]
        if vae is not None:
            pictures = vae.to_images(vae.decode(vae.encode(vae.to_pixels(pictures))))
        rows = [(seen, *asked) for scene, seen in zip(drawn, pictures, strict=True) for asked in scene.questions(rng)]
        return cls(*map(list, zip(*rows, strict=True)), scenes)

    def replies(self, model: zoo.Model) -> list[str]:
        return [reply.text for reply in model.generate_batch(self.questions, images=self.pictures, batch_size=64)]

    def peer_replies(self, folder: Path) -> list[str]:
        import transformers

        processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left")
        peer = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        talks = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]}] for q in self.questions
        ]
        texts = processor.apply_chat_template(talks, add_generation_prompt=True)
        inputs = processor(text=texts, images=self.pictures, padding=True, return_tensors="pt")
        return processor.batch_decode(
            peer.generate(**inputs)[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )

    def scenes_right(self, replies: Sequence[str]) -> float:
        return float((np.array(replies) == self.answers).reshape(self.scenes, -1).all(axis=1).mean())


def main(args: argparse.Namespace) -> None:
    model, drawn = zoo.load(args.model, dtype="float32"), Quiz.unseen(args.scenes)
    replies = drawn.replies(model)
    print(f"of {args.scenes} scenes, wholly right as drawn: {drawn.scenes_right(replies):.1%}", flush=True)
    decoded = Quiz.unseen(args.scenes, vae=zoo.load(args.vae, dtype="float32"))
    error = np.mean((np.array(decoded.pictures, float) - drawn.pictures) ** 2)
    print(f"the VAE's PSNR: {10 * np.log10(255**2 / error):.1f} dB")
    print(f"wholly right after the VAE: {decoded.scenes_right(decoded.replies(model)):.1%}", flush=True)
    for kind in ("int8", "int4"):
        quantized = zoo.load(args.model, dtype="float32", quantize=kind)
        print(f"wholly right in {kind}: {drawn.scenes_right(drawn.replies(quantized)):.1%}", flush=True)
    same = np.count_nonzero(np.array(drawn.peer_replies(open_source(args.model).folder)) == replies)
    print(f"transformers gives the same answer to {same} of {len(replies)} questions")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scenes", type=int, default=500)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--vae", default="demo-vae")
    main(parser.parse_args())
