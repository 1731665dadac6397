"""Chooses FSDP2's units: the modules whose weights come to the GPU together, when the module is called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from halfstep.errors import ConfigError
from halfstep.integrations.wrappers import plain_name

#: Modules, or shell-style patterns of their names.
Layers = nn.Module | str | Iterable[nn.Module | str]

_LISTS = (nn.ModuleList, nn.ModuleDict)


def find_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks that a transformers or diffusers model declares, or else the members of its lists."""
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    layers = [*_of_classes(model, declared)] or [*members_of(model, (nn.ModuleList,))]
    return list(dict.fromkeys(layers or members_of(model, (nn.Sequential,))))


def members_of(module: nn.Module, containers: tuple[type[nn.Module], ...]) -> Iterator[nn.Module]:
    """Yields the members of the outermost containers of these classes."""
    for child in module.children():
        if isinstance(module, containers) and not isinstance(child, _LISTS):
            yield child
        else:
            yield from members_of(child, containers)


def named_layers(model: nn.Module, layers: Layers) -> list[nn.Module]:
    """Returns the outermost modules that each entry names. A ModuleList is never called, so it means its members."""
    names = {module: plain_name(name) for name, module in model.named_modules() if name}
    found: list[nn.Module] = []
    for entry in [layers] if isinstance(layers, str) or layers in [*names, model] else layers:  # type: ignore[union-attr]
        if isinstance(entry, str):
            matches = [module for module, name in names.items() if fnmatchcase(name, entry)]
            inner = {part for match in matches for child in match.children() for part in child.modules()}
            matches = [match for match in matches if match not in inner]
        else:
            matches = [module for module in names if module is entry]
        if not matches:
            given = repr(entry) if isinstance(entry, str) else f"a {type(entry).__name__}"
            examples = ", ".join(list(names.values())[:4])
            raise ConfigError(f"layers has {given}, which is no module of the model. Their names begin: {examples}.")
        for match in matches:
            found += members_of(match, _LISTS) if isinstance(match, _LISTS) else [match]
    return list(dict.fromkeys(found))


def separable(model: nn.Module, layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the layers that have weights and share none with the rest. A tied weight must be in one unit."""
    owners = _count_owners(model)
    counted = ((layer, _count_owners(layer)) for layer in layers)
    return [layer for layer, own in counted if own and all(owners[key] == count for key, count in own.items())]


def units_of(model: nn.Module, layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the modules to shard, in the order that FSDP2 needs: the innermost first, and the model last."""
    depths = {module: name.count(".") + bool(name) for name, module in model.named_modules()}
    units = dict.fromkeys([*separable(model, [*_fp32_islands(model), *layers]), model])
    return sorted(units, key=lambda unit: -depths[unit])


def _of_classes(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if type(child).__name__ in names else _of_classes(child, names)


def _count_owners(module: nn.Module) -> Counter[int]:
    """How many modules hold each parameter, by its id."""
    return Counter(id(param) for part in module.modules() for param in part.parameters(recurse=False))


def _fp32_islands(model: nn.Module) -> list[nn.Module]:
    """The modules that stay in fp32 in a 16-bit model. FSDP2 wants one dtype in a unit, so each is its own."""
    if not any(param.itemsize < 4 for param in model.parameters() if param.requires_grad):
        return []
    islands = []
    for prefix, module in model.named_modules():
        wide = [n for n, p in module.named_parameters(prefix, recurse=False) if p.requires_grad and p.itemsize >= 4]
        if not wide:
            continue
        # A unit is gathered when it is called, which a ParameterList never is.
        is_called = not isinstance(module, (nn.ParameterList, nn.ParameterDict))
        if not is_called or any(p.requires_grad and p.itemsize < 4 for p in module.parameters()):
            raise ConfigError(
                f"FSDP2 cannot keep {wide[0]} in fp32, because it does not belong to a module that is all fp32. "
                "Keep the whole module in fp32, or give the parameter a module of its own."
            )
        islands.append(module)
    return islands
