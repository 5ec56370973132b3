"""Running tests on simulated devices, which JAX can only be given before it starts."""

import os
import subprocess
import sys


def environment(devices):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}


def run_pytest(path, devices):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", str(path)]
    result = subprocess.run(command, env=environment(devices), capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stdout + result.stderr


def on_devices(devices, function, *arguments):
    """Calls a test module's function, with arguments that `repr` can write, in a process of its own."""
    call = f"from {function.__module__} import {function.__name__} as check; check(*{arguments!r})"
    result = subprocess.run([sys.executable, "-c", call], env=environment(devices), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
