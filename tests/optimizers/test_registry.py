"""A plugin's name overrides a built-in's, whichever comes first."""

from dataclasses import dataclass

import pytest
import torch
from hydra.core.config_store import ConfigStore

import halfstep
import halfstep.conf
from halfstep.optimizers import OPTIMIZERS
from halfstep.scalers import SCALERS
from halfstep.training.schedules import SCHEDULES


@pytest.fixture(autouse=True)
def scratch_registry(monkeypatch):
    store = ConfigStore.instance()
    for registry in OPTIMIZERS, SCALERS, SCHEDULES:
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
        monkeypatch.setitem(store.repo, registry.group, dict(store.repo[registry.group]))


@dataclass
class OwnConfig(halfstep.OptimizerConfig):
    momentum: float = 0.7


@pytest.mark.parametrize("name", ["sgd", "lion", "muon", "adamw"])
def test_a_plugin_overrides_a_built_in_but_not_another_plugin(name):
    halfstep.register_optimizer(name, dataclass=OwnConfig)(torch.optim.SGD)
    optimizer = halfstep.build_optimizer(name, [torch.ones(1)], lr=0.1)
    assert type(optimizer) is torch.optim.SGD and optimizer.defaults["momentum"] == 0.7
    assert ConfigStore.instance().repo["optimizer"][f"{name}.yaml"].node == {"_name": name, "momentum": 0.7}
    with pytest.raises(halfstep.ConfigError, match="SGD already has that name"):
        halfstep.register_optimizer(name)(torch.optim.RMSprop)


def test_a_plugin_that_registers_one_of_halfsteps_classes_is_still_a_plugin():
    halfstep.register_optimizer("mine")(halfstep.AdamW)
    with pytest.raises(halfstep.ConfigError, match="AdamW already has that name"):
        halfstep.register_optimizer("mine")(torch.optim.RMSprop)


def test_a_built_in_that_is_imported_later_gives_way():
    halfstep.register_optimizer("late")(torch.optim.RMSprop)
    source = "@halfstep.register_optimizer('late')\nclass Late(halfstep.SGD): pass"
    exec(source, {"__name__": "halfstep.late", "halfstep": halfstep})
    assert OPTIMIZERS["late"].cls is torch.optim.RMSprop


@pytest.mark.parametrize(
    ("register", "registry", "name"),
    [(halfstep.register_scaler, SCALERS, "dynamic"), (halfstep.register_lr_scheduler, SCHEDULES, "cosine")],
)
def test_the_other_registries_tell_plugins_from_built_ins_too(register, registry, name):
    assert all(registry[each].built_in for each in registry.names() if "halfstep." in registry[each].cls.__module__)
    own = register(name)(type("Own", (registry[name].cls,), {"__module__": "acme"}))
    assert registry[name].cls is own and not registry[name].built_in
