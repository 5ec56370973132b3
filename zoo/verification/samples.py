"""What both sides are given."""

from typing import Any

import numpy as np
from PIL import Image

from zoo.inputs.audio import RATE, Audio, read_audio
from zoo.inputs.images import read_image

# Digits, runs of white space, accents and other scripts are where tokenizers part ways. It is longer than a chunk of
# the delta rule, so that state is handed on.
_TURNS = (
    ("user", "A ferry leaves at 07:45 with 1234 passengers, and isn't back until 9.\n\n  How long is it away?"),
    ("assistant", "One hour and 15 minutes:\n\tminutes = 9 * 60 - (7 * 60 + 45)  # 75"),
    ("user", "Schön, merci! Cafe\u0301 or 绿茶 on board? Да 🙂 Say what you see, in one line."),
)
# The reference's attention holds a score for every pair of patches.
_LONGEST_SIDE, _MOST_SECONDS = 640, 60


def conversation(prompt: str | None, *, with_image: bool) -> list[dict[str, Any]]:
    """Messages for a chat template. An image goes before the text of the last one."""
    turns = _TURNS if prompt is None else [("user", prompt)]
    messages: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in turns]
    if with_image:
        # Some templates for vision models misread content that is a string.
        messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        messages[-1]["content"].insert(0, {"type": "image"})
    return messages


def plain_text(prompt: str | None) -> str:
    return "\n".join(text for _, text in _TURNS) if prompt is None else prompt


def token_ids(vocab_size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocab_size, size=100)


def picture(source: Any) -> Image.Image:
    """By default a patchwork, whose sides are unequal and a multiple of no patch, so that it has to be resized."""
    if source is None:
        patchwork = np.random.default_rng(0).integers(0, 256, (13, 17, 3), np.uint8)
        return Image.fromarray(patchwork).resize((331, 235), Image.Resampling.BICUBIC)
    image = Image.fromarray(read_image(source))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image


def sound(source: Any) -> Audio:
    """By default a rising tone in noise, which ends in the middle of a chunk of the second window."""
    if source is not None:
        return read_audio(source, end=_MOST_SECONDS)
    times = np.arange(round(9.437 * RATE)) / RATE
    return Audio(0.3 * np.sin(2000 * times**2) + np.random.default_rng(0).normal(0, 0.02, len(times)), RATE)


def hearing(prompt: str | None) -> list[dict[str, Any]]:
    """A speech model takes text only in its system message."""
    system = {"type": "text", "text": _TURNS[-1][1] if prompt is None else prompt}
    return [{"role": "system", "content": [system]}, {"role": "user", "content": [{"type": "audio"}]}]
