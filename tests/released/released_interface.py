"""Describes what programs rely on: modules, signatures, config keys and flags."""

import contextlib
import functools
import importlib
import inspect
import io
import json
import re
from pathlib import Path

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

import halfstep
import halfstep.training.cli

PUBLIC_MODULES = ["halfstep", "halfstep.optimizers", "halfstep.scalers"]
CONFIG_GROUPS = ["task", "optimizer", "scaler", "lr_scheduler", "comm", "precision"]
COMMANDS = {
    "halfstep-check": "halfstep.optimizers.check",
    "halfstep-export": "halfstep.training.checkpoint.export",
    "halfstep-report": "halfstep.training.report",
}


def modules():
    package = Path(halfstep.__file__).parent
    files = [*package.glob("*.py"), *(file for child in package.iterdir() for file in child.rglob("*.py"))]
    parts = (file.relative_to(package.parent).with_suffix("").parts for file in files)
    return sorted(".".join(names).removesuffix(".__init__") for names in parts)


def signatures():
    """Each public name, and each public member of a class, with its parameters if it has any."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            if inspect.isclass(value) and module is halfstep:
                owners = [cls for cls in value.__mro__ if cls.__module__.startswith("halfstep")]
                for member in sorted({key for cls in owners for key in vars(cls) if not key.startswith("_")}):
                    found[f"halfstep.{name}.{member}"] = _parameters(getattr(value, member))
    return found


def _parameters(value):
    """Such as "lr=0.001"; "*" comes before the keyword-only ones."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return []
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    texts = [str(parameter) for parameter in bare if parameter.kind < parameter.KEYWORD_ONLY]
    return [*texts, "*", *(str(parameter) for parameter in bare if parameter.kind >= parameter.KEYWORD_ONLY)]


@functools.cache
def config_keys():
    """The defaults of a plain run under "", and under each choice such as "optimizer=lamb" those of its group."""
    with initialize_config_module("halfstep.conf", version_base=None):
        found = {"": _flat(OmegaConf.to_container(compose("config")))}
        for group in CONFIG_GROUPS:
            for option in GlobalHydra.instance().config_loader().get_group_options(group):
                config = compose("config", [f"{group}={option}"])
                found[f"{group}={option}"] = _flat({group: OmegaConf.to_container(config[group])})
    return found


def _flat(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: repr(value)})
    return flat


def flags():
    found = {}
    for command, module in COMMANDS.items():
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            importlib.import_module(module).main(["--help"])
        found[command] = sorted(set(re.findall(r"--[a-z][a-z-]+", text.getvalue())))
    return found


def write(path):
    sections = [
        f'"{part.__name__}": ' + json.dumps(part()).replace('], "', '],\n  "').replace('}, "', '},\n  "')
        for part in (modules, signatures, config_keys, flags)
    ]
    path.write_text("{" + ",\n".join(sections) + "}\n")
