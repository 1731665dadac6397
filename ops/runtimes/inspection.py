"""What the assembler says about the CUDA kernels of one program."""

from __future__ import annotations

import re
from dataclasses import dataclass

from halfstep.ops.errors import KernelError
from halfstep.ops.runtimes import nvrtc
from halfstep.ops.runtimes.sources import Program


@dataclass(frozen=True)
class KernelReport:
    name: str
    registers: int
    spilled_bytes: int
    local_bytes: int
    ptx: str


def inspect_program(program: Program, architecture: str) -> list[KernelReport]:
    # From 12.9 on NVRTC has a cache of its own, and a hit there leaves the log empty.
    options = ("--ptxas-options=-v", *(["--no-cache"] if nvrtc.version() >= (12, 9) else []))
    compiled = nvrtc.compile_program(program, architecture, options)
    bodies = {body.partition("(")[0].strip(): body for body in compiled.ptx.decode().split(".entry ")[1:]}
    reports = []
    for section in compiled.log.split("Compiling entry function '")[1:]:
        name = section.partition("'")[0]
        counts = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame")
        registers, spilled, local = (sum(map(int, re.findall(pattern, section))) for pattern in counts)
        reports.append(KernelReport(name, registers, spilled, local, bodies[name]))
    if len(reports) != len(bodies):
        raise KernelError(
            f"The assembler did not report on every kernel. Name a real architecture, not {architecture}."
        )
    return reports
