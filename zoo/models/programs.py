"""Compiled programs that have an owner, so that they can be counted and freed."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from zoo.arguments import whole_number

ONE_GRAPH = {
    # Without WHILE, the host reads the loop's condition and launches a CUDA graph in every step.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
    # A whole loop counts as one command, and too few of those get no graph at all.
    "xla_gpu_graph_min_graph_size": 1,
    # Small kernels that do not depend on one another then run side by side.
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


class Programs:
    """Jitted functions whose executables live as long as this object. With compiler `options`, none can be traced."""

    def __init__(self, **options: Any) -> None:
        self.options = options
        self._jitted: dict[Hashable, Any] = {}
        self._seen: set[int] = set()

    def jit(
        self,
        function: Callable[..., Any],
        *,
        static: tuple[int, ...] = (),
        donated: tuple[str, ...] = (),
        one_graph: bool = False,
    ) -> Any:
        """A program that is `one_graph` cannot be a part of another."""
        key = function, static, donated, one_graph
        if key not in self._jitted:
            # JAX keeps executables for as long as their function lives, so it gets a wrapper that only we hold.
            own = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
            options = ONE_GRAPH if one_graph else self.options or None
            self._jitted.setdefault(
                key, jax.jit(own, static_argnums=static, donate_argnames=donated, compiler_options=options)
            )
        return self._jitted[key]

    def is_new(self, *key: Hashable) -> bool:
        """True once for each key. It only tells when to compile ahead, so a key need not cover everything."""
        count = len(self._seen)
        self._seen.add(hash(key))
        return len(self._seen) > count


SHARED_PROGRAMS = Programs()
# On Hopper, cuBLAS is as fast for a prefill as the Triton kernels that XLA would spend seconds trying out.
WITHOUT_TRITON = Programs(xla_gpu_enable_triton_gemm=False)


class Shape(NamedTuple):
    """What one set of programs serves. `variant` is whatever else would make them compile again."""

    batch: int
    length: int
    variant: Hashable


class ProgramCache:
    """The programs for the `limit` shapes that were used last. Its length is the number of shapes held."""

    def __init__(self, limit: int = 32) -> None:
        self._held: collections.OrderedDict[Shape, Programs] = collections.OrderedDict()
        self._lock = threading.Lock()
        self.limit = limit

    @property
    def limit(self) -> int:
        return self._limit

    @limit.setter
    def limit(self, shapes: int) -> None:
        with self._lock:
            self._limit = whole_number("the limit", shapes)
            self._evict()

    def release(self, *, keep_steps: bool = False) -> None:
        """Free every program, or all but those for single steps. They compile again when they are needed."""
        with self._lock:
            for shape in [shape for shape in self._held if not (keep_steps and shape.length == 1)]:
                del self._held[shape]

    def __getitem__(self, shape: Shape) -> Programs:
        with self._lock:
            programs = self._held.setdefault(shape, Programs())
            self._held.move_to_end(shape)
            self._evict()
        return programs

    def __len__(self) -> int:
        return len(self._held)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A copy starts empty: neither a lock nor an executable can be copied."""
        return type(self), (self.limit,)

    def __repr__(self) -> str:
        return f"ProgramCache({len(self)} of at most {self.limit} shapes)"

    def _evict(self) -> None:
        while len(self._held) > self._limit:
            self._held.popitem(last=False)
