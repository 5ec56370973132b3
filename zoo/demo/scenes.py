"""Drawn scenes of coloured shapes. The program that draws a scene also writes its questions and answers."""

from typing import NamedTuple

import numpy as np

SIDE = 32
SHAPES = ("circle", "square", "triangle")
PLACES = ("top left", "top right", "bottom left", "bottom right")
COLOURS = {
    "red": (225, 45, 45),
    "green": (45, 175, 65),
    "blue": (50, 85, 230),
    "yellow": (240, 215, 45),
    "purple": (165, 65, 205),
}
NUMBERS = ("none", "one", "two", "three", "four")
# Scenes for training and for testing come from separate random streams.
_STREAMS = {"training": 0, "unseen": 1}


class Thing(NamedTuple):
    """`x`, `y` and `radius` are in pixels."""

    shape: str
    colour: str
    place: str
    x: float
    y: float
    radius: float


class Question(NamedTuple):
    text: str
    answer: str


class Scene(NamedTuple):
    """One to four things of different colours, each in a corner of its own, on a grey `background`."""

    things: tuple[Thing, ...]
    background: float

    def picture(self) -> np.ndarray:
        """uint8 [SIDE, SIDE, 3]"""
        pixels = np.full((SIDE, SIDE, 3), self.background, np.float32)
        centres = np.arange(SIDE, dtype=np.float32) + 0.5
        for thing in self.things:
            outside = _distance(thing.shape, centres - thing.x, centres[:, None] - thing.y, thing.radius)
            pixels += np.clip(0.5 - outside, 0, 1)[..., None] * (np.array(COLOURS[thing.colour], np.float32) - pixels)
        return pixels.round().astype(np.uint8)

    def at(self, place: str) -> str:
        return next((f"a {thing.colour} {thing.shape}" for thing in self.things if thing.place == place), "nothing")

    def questions(self, rng: np.random.Generator) -> list[Question]:
        """One of each kind."""
        shape, place = SHAPES[rng.integers(len(SHAPES))], PLACES[rng.integers(len(PLACES))]
        sought, named = (self.things[index] for index in rng.integers(len(self.things), size=2))
        return [
            Question("How many shapes?", NUMBERS[len(self.things)]),
            Question(f"How many {shape}s?", NUMBERS[sum(thing.shape == shape for thing in self.things)]),
            Question(f"What is at the {place}?", self.at(place)),
            Question(f"Which corner is {sought.colour}?", f"the {sought.place}"),
            Question(f"Which shape is {named.colour}?", f"the {named.shape}"),
        ]


def scene_stream(kind: str, seed: int | None) -> np.random.Generator:
    """`kind` is "training" or "unseen"."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_STREAMS[kind],)))


def random_scene(rng: np.random.Generator) -> Scene:
    count, cell = rng.integers(1, len(PLACES) + 1), SIDE / 2
    things = []
    for corner, colour in zip(rng.permutation(len(PLACES))[:count], rng.permutation(len(COLOURS)), strict=False):
        radius = rng.uniform(5.5, 7)
        x, y = (np.array([corner % 2, corner // 2]) * cell + rng.uniform(radius, cell - radius, 2)).tolist()
        things.append(Thing(SHAPES[rng.integers(len(SHAPES))], list(COLOURS)[colour], PLACES[corner], x, y, radius))
    return Scene(tuple(things), rng.uniform(10, 50))


def _distance(shape: str, x: np.ndarray, y: np.ndarray, radius: float) -> np.ndarray:
    """About how many pixels a point lies outside a shape at the origin; negative inside."""
    if shape == "circle":
        return np.hypot(x, y) - 0.9 * radius
    if shape == "square":
        return np.maximum(abs(x), abs(y)) - radius
    return np.maximum(y - radius, (2 * abs(x) - y - radius) / 5**0.5)
