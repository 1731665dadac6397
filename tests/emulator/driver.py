"""Stands in for the CUDA driver."""

import ctypes
import functools
import os
import re
import threading
from pathlib import Path
from unittest import mock

import torch

from emulator.guards import check_guards
from halfstep.ops.runtimes.compiler import build_library

FILES = {path.name: path.read_text() for path in Path(__file__).parent.iterdir() if path.suffix in (".h", ".cpp")}
MAX_PARAMETER_BYTES = 4096

# A GPU traps a misaligned access and a CPU does not, so the compiler adds the check.
KERNEL_FLAGS = ("-O1", "-fsanitize=alignment", "-Wl,--wrap=__ubsan_handle_type_mismatch_v1")
HANDLER = """
extern "C" void report_misalignment(void*, void*);
extern "C" void __wrap___ubsan_handle_type_mismatch_v1(void* a, void* b) { report_misalignment(a, b); }
"""
# Each kernel gets an entry that copies its parameter bytes, as the driver does, and tells how many it expects.
ENTRY = """
extern "C" EXPORTED void run_{name}(const void* bytes) {{ halfstep::{name}(halfstep::read<halfstep::{args}>(bytes)); }}
extern "C" EXPORTED int size_{name}() {{ return sizeof(halfstep::{args}); }}
"""
_one_grid_at_a_time = threading.Lock()


class EmulatedFault(AssertionError):
    pass


@functools.cache
def _scheduler():
    with mock.patch.dict(os.environ, HALFSTEP_CXXFLAGS=""):
        path = build_library("scheduler", FILES, ["scheduler.cpp"], ["-O2", "-U_FORTIFY_SOURCE"])
    library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_char_p
    return library


class EmulatedDriver:
    """`edit` may change the sources, to plant a fault. Between `begin_capture` and `end_capture` nothing runs."""

    device = torch.device("cpu")

    def __init__(self, kind="emulator", edit=None):
        self.kind, self._edit = kind, edit
        self._libraries = {}
        self._graph = None
        self.launches = []
        self.order = None  # by default each launch takes the next of five

    def load(self, program, name):
        _scheduler()
        if program not in self._libraries:
            self._libraries[program] = ctypes.CDLL(str(self._compile(program)))
        library = self._libraries[program]
        return name, library[f"run_{name}"], library[f"size_{name}"]()

    def launch(self, kernel, args, grid, threads):
        name, entry, size = kernel
        if not size == ctypes.sizeof(args) <= MAX_PARAMETER_BYTES or not 0 < grid < 2**31:
            raise EmulatedFault(f"{name} takes {size} bytes, and got {ctypes.sizeof(args)} for a grid of {grid}")
        run = functools.partial(self._run, name, entry, bytes(args), grid, threads)
        if self._graph is None:
            run()
        else:
            self._graph.append(run)

    def current_stream(self):
        """There is one stream."""
        return 0

    def is_capturing(self):
        return self._graph is not None

    def record_stream(self, buffers):
        """There is one stream."""

    def begin_capture(self):
        self._graph = []

    def end_capture(self):
        """Returns the function that replays the graph."""
        graph, self._graph = self._graph, None
        return lambda: [run() for run in graph]

    def _run(self, name, entry, parameters, grid, threads):
        order = len(self.launches) % 5 if self.order is None else self.order
        self.launches.append(name)
        with _one_grid_at_a_time:
            fault = _scheduler().run_grid(entry, parameters, grid, threads, order)
        if fault:
            raise EmulatedFault(f"{name}: {fault.decode()}")
        check_guards(name)

    def _compile(self, program):
        files, main = {**program.files(), **FILES}, f"cuda/{program.name}.cu"
        if self._edit:
            self._edit(files)
        source = files[main]
        for unset in re.findall(r"#define (HS_\w+) 0", program.config):
            source = re.sub(rf"#if {unset}\n.*?#endif", "", source, flags=re.DOTALL)
        kernels = re.findall(r"(\w+)\(\s*const (?:__grid_constant__ )?(\w+Args) args\)", source)
        entries = "".join(ENTRY.format(name=name, args=args) for name, args in kernels)
        files["host.cpp"] = f'#include "cuda_on_host.h"\n#include "{main}"\n{HANDLER}{entries}'
        return build_library(f"{program.name}-emulated", files, ["host.cpp"], KERNEL_FLAGS)
