"""Keeps released module paths importable, because pickles and programs name them."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module, and where its contents are now. Both are under `halfstep`.
MOVED = {
    "integrations.hugging_face_files": "integrations.hugging_face.saving",
    "integrations.low_bits": "optimizers.state.low_bits",
    "ops.fingerprint": "ops.tensors.fingerprint",
    "ops.guard": "ops.kernels.self_check",
    "ops.kernels.abi": "ops.abi",
    "ops.kernels.list_cache": "ops.list_cache",
    "ops.layout": "ops.tensors.layout",
    "ops.lists": "ops.kernels.lists",
    "ops.measure": "ops.meter",
    "ops.memory": "ops.tensors.memory",
    "ops.plan": "ops.step.plan",
    "ops.sharding": "ops.tensors.sharding",
    "ops.step.watch": "optimizers.engine.watch",
    "ops.tables": "ops.kernels.tables",
    "ops.target": "ops.step.slot",
    "ops.update": "ops.kernels.update",
    "ops.verdict": "ops.step.result",
    "optimizers.common.adam_family": "optimizers.adam_family",
    "optimizers.callers": "optimizers.common.callers",
    "optimizers.check": "check",
    "optimizers.common.contract": "optimizers.contract",
    "optimizers.footprint": "optimizers.state.footprint",
    "optimizers.formats": "optimizers.state.recipe",
    "optimizers.naming": "optimizers.common.naming",
    "optimizers.options": "optimizers.common.options",
    "optimizers.parameters": "optimizers.common.parameters",
    "optimizers.planner": "optimizers.engine.planner",
    "optimizers.common.planner": "optimizers.engine.planner",
    "optimizers.muon.roles": "optimizers.common.layers",
    "optimizers.state.export": "optimizers.state.moments",
    "optimizers.state.hooks": "optimizers.state.loading",
    "optimizers.state.settle": "optimizers.state.store",
    "optimizers.saved_state": "optimizers.state.saved",
    "scalers.any_optimizer": "optimizers.common.any_optimizer",
    "scalers.group_options": "optimizers.master_weights.group_options",
    "scalers.master_copies": "optimizers.master_weights.copies",
    "scalers.master_state": "optimizers.master_weights.saved",
    "scalers.master_weights": "optimizers.master_weights.optimizer",
    "training.accumulation": "training.optimization.accumulation",
    "training.arguments": "training.settings.arguments",
    "training.assembly": "training.loop.assembly",
    "training.batches": "training.loop.batches",
    "training.config": "training.settings.config",
    "training.devices": "training.model.devices",
    "training.drivers": "training.optimization.adapters",
    "training.execution": "training.model.execution",
    "training.metrics_file": "training.records.metrics_file",
    "training.own_configs": "training.settings.own_configs",
    "training.param_groups": "training.optimization.param_groups",
    "training.precision": "training.model.precision",
    "training.run_directory": "training.records.run_directory",
    "training.shuffling": "training.loop.shuffling",
    "training.signals": "training.loop.signals",
    "training.strategies": "training.ranks.strategies",
    "training.updater": "training.optimization.updater",
    "training.validation": "training.loop.validation",
    "training.byte_lm": "training.tasks.byte_lm",
    "training.checkpoint_file": "training.checkpoint.file",
    "training.state": "training.checkpoint.state",
    "training.text": "training.tasks.text",
    "training.transformer": "training.tasks.transformer",
}


class _MovedModules:
    """An import hook whose modules look every name up in their successor."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "halfstep" and rest in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        successor = importlib.import_module(f"halfstep.{MOVED[module.__name__.partition('.')[2]]}")
        vars(module)["__getattr__"] = lambda name: getattr(successor, name)


sys.meta_path.append(_MovedModules())  # type: ignore[arg-type]
