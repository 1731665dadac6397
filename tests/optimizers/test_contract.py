"""Every registered optimizer passes `check_optimizer` on every backend."""

import pytest

import halfstep
from halfstep.optimizers import OPTIMIZERS

BUILT_IN = [name for name in OPTIMIZERS.names() if OPTIMIZERS[name].cls.__module__.startswith("halfstep.")]


@pytest.mark.parametrize("name", BUILT_IN)
def test_registered_optimizer_keeps_the_contract(name, backend):
    if OPTIMIZERS[name].dataclass.backend in ("auto", backend.option):
        halfstep.check_optimizer(name, backend.device, backend=backend.option)
    else:
        with pytest.raises(halfstep.ConfigError, match="use adam"):
            halfstep.build_optimizer(name, [backend.param([1.0])], backend=backend.option)


@pytest.mark.parametrize("backend", ["portable", pytest.param("cpu", marks=pytest.mark.integration)], indirect=True)
def test_a_factored_moment_keeps_the_contract(backend):
    halfstep.check_optimizer("adamw", backend.device, backend=backend.option, second_moment="factored")
