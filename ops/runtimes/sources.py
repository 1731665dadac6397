"""The kernel sources, and the small header that specialises them for one rule and one set of formats."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from halfstep.ops.abi import MAX_MOMENTS
from halfstep.ops.formats.rounding import cpp_bool
from halfstep.ops.formats.storage import Storage
from halfstep.ops.memo import cached_on_rule
from halfstep.ops.rule import Rule
from halfstep.ops.tracing.rules import source_of

CSRC = Path(__file__).parents[2] / "csrc"
CONFIG_HEADER = "kernel_config.h"


class Program(NamedTuple):
    """One translation unit: csrc/cpu/NAME.cpp or csrc/cuda/NAME.cu."""

    name: str
    config: str = ""

    def files(self) -> dict[str, str]:
        """Every file that it may include, by its path under csrc."""
        return {**source_files(), CONFIG_HEADER: self.config}


LISTS = Program("lists")


@functools.cache
def source_files() -> dict[str, str]:
    paths = sorted(path for path in CSRC.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh"))
    return {path.relative_to(CSRC).as_posix(): path.read_text(encoding="utf-8") for path in paths}


@cached_on_rule
def update_program(rule: Rule, storage: Storage) -> Program:
    moments = [moment.cpp_type() for moment in storage.moments]
    moments += ["NoMoment"] * (MAX_MOMENTS - len(moments))
    factored = storage.factored is not None
    floored = factored and rule.factoring is not None and rule.factoring.floored
    betas = ", ".join(f"h.{name}" for name in rule.ratio_betas) if rule.ratio_betas else "1, 1"
    lines = [
        f"using Grad = {storage.gradient.cpp_type()};",
        f"using Weight = {storage.weight.cpp_type()};",
        f"using Average = {storage.average.cpp_type() if storage.average else 'NoAverage'};",
        *(f"using Moment{number} = {moment};" for number, moment in enumerate(moments)),
        f"#define HS_FACTORED {int(factored)}",
        f"#define HS_LAYERWISE {int(rule.layerwise)}",
        f"constexpr bool kFactored = {cpp_bool(factored)};",
        f"constexpr bool kLayerwise = {cpp_bool(rule.layer_factor is not None)};",
        f"constexpr bool kAdaptive = {cpp_bool(rule.direction is not None)};",
        f"constexpr bool kMeasuresWeights = {cpp_bool(rule.needs_weight_rms)};",
        f"struct Hyper {{ double {', '.join(('lr', *rule.hyperparameters))}; }};",
        f"constexpr bool kFloored = {cpp_bool(floored)};",
        f"HS_INLINE Betas ratio_betas(const Hyper& h) {{ return {{{betas}}}; }}",
        source_of(rule),
    ]
    return Program("update", "\n".join(lines) + "\n")
