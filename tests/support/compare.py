import contextlib

import jax
import numpy as np

TOLERANCE = 1e-4


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_close(actual, expected, tolerance=TOLERANCE):
    """Within a relative norm, leaf by leaf. NaN fails."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert relative_error(ours, theirs) <= tolerance


@contextlib.contextmanager
def compilations():
    """A list that collects the name of each program compiled inside the block."""
    names = []

    def record(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
