"""A setting as the line to paste into a plain loop, a Hugging Face script or the trainer's command."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from typing import Any

import halfstep.optimizers
from halfstep.optimizers import OPTIMIZERS, Muon


def lines_to_paste(
    optimizer: str, options: Mapping[str, Any], batches: int, checkpointing: bool, ranks: int
) -> dict[str, str]:
    cls = OPTIMIZERS[optimizer].cls
    keywords = [f"{name}={_python(value)}" for name, value in options.items()]
    params = "model" if issubclass(cls, Muon) else "model.parameters()"
    if getattr(halfstep.optimizers, cls.__name__, None) is cls:
        loop = _call(f"halfstep.{cls.__name__}", params, *keywords)
    else:
        loop = _call("halfstep.build_optimizer", _python(optimizer), params, *keywords)
    choice = [] if optimizer == "adamw" else [_python(optimizer)]

    keys = {"precision": "bf16", "optimizer": optimizer, **{f"optimizer.{name}": v for name, v in options.items()}}
    if batches > 1:
        keys["optimization.update_freq"] = batches
        if "gradients" not in options:  # or the trainer would sum many batches in fp32
            keys["optimization.exact_accumulation"] = False
    if checkpointing:
        keys["common.checkpoint_activations"] = True
    if ranks > 1:
        keys["comm"] = "fsdp"
    launcher = ["torchrun", f"--nproc-per-node={ranks}"] if ranks > 1 else ["python"]
    overrides = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items()]
    return {
        "loop": f"halfstep.cast_model(model); optimizer = {loop}",
        "use_halfstep": _call("use_halfstep", "trainer", *choice, 'dtype="bf16"', *keywords),
        "train.py": shlex.join([*launcher, "train.py", *overrides]),
    }


def _call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(arguments)})"


def _python(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)
