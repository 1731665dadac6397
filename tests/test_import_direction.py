"""Imports point one way: training and integrations, then comm and scalers, then optimizers, then ops."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

import halfstep

PACKAGE = Path(halfstep.__file__).parent
LIBRARY = {"errors", "registry", "ops", "optimizers", "comm", "scalers"}
# The parts of halfstep that each layer may import, besides itself.
MAY_IMPORT = {
    "errors": set(),
    "registry": {"errors"},
    "ops": {"errors"},
    "optimizers": {"errors", "registry", "ops"},
    "comm": {"errors", "ops", "optimizers"},
    "scalers": {"errors", "registry", "ops", "optimizers"},
    "integrations": LIBRARY | {"plugins"},
    "training": LIBRARY | {"conf", "integrations", "plugins"},
}


def imports_in(source, package):
    """Every dotted name that is imported, in functions and for type checking too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def imports_of(layer):
    files = list((PACKAGE / layer).rglob("*.py")) or [PACKAGE / f"{layer}.py"]
    for file in files:
        path = file.relative_to(PACKAGE.parent)
        yield from ((str(path), name) for name in imports_in(file.read_text(encoding="utf-8"), path.parts[:-1]))


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = tuple(f"halfstep.{name}." for name in {layer, "torch_compat", "version", *MAY_IMPORT[layer]})
    ours = [(file, name) for file, name in imports_of(layer) if name.partition(".")[0] == "halfstep"]
    assert [(file, name) for file, name in ours if not f"{name}.".startswith(allowed)] == []


@pytest.mark.parametrize("layer", ["ops", "errors"])
def test_the_lowest_layers_import_no_hydra(layer):
    assert [pair for pair in imports_of(layer) if pair[1].partition(".")[0] in ("hydra", "omegaconf")] == []


def test_every_folder_of_code_is_a_layer():
    folders = {child.name for child in PACKAGE.iterdir() if child.is_dir() and any(child.rglob("*.py"))}
    assert folders - {"conf"} <= MAY_IMPORT.keys()


def part_of(name):
    """The subpackage, or the loose module, of a layer that a dotted name lies in."""
    parts = name.split(".")[1:3]
    path = PACKAGE.joinpath(*parts)
    return ".".join(parts) if len(parts) == 2 and (path.is_dir() or path.with_suffix(".py").exists()) else None


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_the_parts_of_a_layer_import_each_other_in_no_circle(layer):
    needs = defaultdict(set)
    for file, name in imports_of(layer):
        importer = part_of(file.removesuffix(".py").replace("/", "."))
        if name.startswith(f"halfstep.{layer}.") and part_of(name) not in (None, importer):
            needs[importer].add(part_of(name))
    graphlib.TopologicalSorter(needs).prepare()


def test_no_modules_import_each_other_in_a_circle():
    needs = defaultdict(set)
    for layer in MAY_IMPORT:
        for file, name in imports_of(layer):
            importer = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            needs[importer].add(name)
    modules = {*needs}
    # A name is a module, or else something that its parent defines.
    graph = {
        importer: {name if name in modules else name.rpartition(".")[0] for name in names} - {importer}
        for importer, names in needs.items()
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_no_module_reads_a_private_attribute_of_an_optimizer():
    files = [file for layer in MAY_IMPORT for file in (PACKAGE / layer).rglob("*.py")] + list(PACKAGE.glob("*.py"))
    private = re.compile(r"\b(optimizer|wrapper|owner|holder|rules)\._[a-z]\w*")
    texts = {file.name: re.sub(r'"[^"\n]*"|`[^`\n]*`', "", file.read_text(encoding="utf-8")) for file in files}
    assert [(name, found[0]) for name, text in texts.items() if (found := private.search(text))] == []


def test_relative_and_late_imports_are_seen():
    source = "from ... import scalers\nfrom .plan import Plan\ndef late():\n    import halfstep.training"
    found = set(imports_in(source, ("halfstep", "ops", "step")))
    assert found == {"halfstep.scalers", "halfstep.ops.step.plan.Plan", "halfstep.training"}
