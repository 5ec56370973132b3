"""The settings of a fine-tuning run."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp
import optax

from zoo.errors import InputError
from zoo.training.trainable import Trainable, as_patterns, global_norm

_COUNTS = ("steps", "batch_size", "accumulate", "max_length", "max_pixels", "save_every", "validate_every")
_ABOVE_ZERO = ("epochs", "learning_rate", "clip")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """docs/training.md explains each. A step takes `batch_size` times `accumulate` examples."""

    epochs: float = 1.0
    steps: int | None = None
    batch_size: int = 4
    accumulate: int = 1
    learning_rate: float | None = None
    warmup: float = 0.05
    weight_decay: float = 0.0
    clip: float = 1.0
    balance_weight: float = 0.001
    freeze: tuple[str, ...] = ()
    max_length: int = 4096
    max_pixels: int | None = None
    seed: int = 0
    remat: bool = True
    save_every: int = 100
    validate_every: int | None = None
    pack: bool = False
    beta: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "freeze", as_patterns(self.freeze, "freeze"))
        for name in (*_COUNTS, *_ABOVE_ZERO, "warmup", "weight_decay", "balance_weight", "seed", "beta"):
            if (value := getattr(self, name)) is not None:
                whole, positive = name in (*_COUNTS, "seed"), name in (*_COUNTS, *_ABOVE_ZERO)
                object.__setattr__(self, name, checked_number(name, value, whole=whole, positive=positive))
        if self.pack not in (True, False):
            raise InputError(f"pack must be true or false, not {self.pack!r}")
        if self.warmup > 1:
            raise InputError(f"warmup is a share of the steps, from 0 to 1, not {self.warmup:g}")

    @property
    def examples_a_step(self) -> int:
        return self.batch_size * self.accumulate

    def total_examples(self, in_data: int) -> int:
        return self.steps * self.examples_a_step if self.steps else max(round(self.epochs * in_data), 1)

    def optimizer(self, steps: int, *, lora: bool) -> optax.GradientTransformation:
        """AdamW behind clipping. The rate rises in a line, and falls along a cosine to a tenth."""
        peak, rising = self.learning_rate or (2e-4 if lora else 2e-5), max(self.warmup * steps, 1)
        falling = optax.cosine_decay_schedule(peak, steps, alpha=0.1)
        adamw = optax.adamw(
            lambda step: falling(step) * jnp.minimum((step + 1) / rising, 1),
            weight_decay=self.weight_decay,
            mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights),
        )
        return optax.chain(optax.stateless(self._clipped), adamw)

    def _clipped(self, gradient: Trainable, _: object) -> Trainable:
        factor = jnp.minimum(self.clip / global_norm(gradient), 1)
        return jax.tree.map(lambda part: part * factor, gradient)


def checked_number(name: str, value: object, *, whole: bool = False, positive: bool = True) -> float:
    if isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool):
        number = int(value) if whole else float(value)  # type: ignore[call-overload, arg-type]
        if math.isfinite(number) and (number > 0 if positive else number >= 0):
            return number
    kind = "a whole number" if whole else "a number"
    raise InputError(f"{name} must be {kind}{' above 0' if positive else ', 0 or more'}, not {value!r}")
