from pathlib import Path

import pytest

from tests.support.devices import run_pytest


@pytest.mark.slow
def test_on_eight_devices():
    run_pytest(Path(__file__).with_name("eight_devices.py"), 8)
