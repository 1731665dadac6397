import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings in globals."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
