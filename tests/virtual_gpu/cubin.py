"""Reads the kernels out of a cubin, with NVIDIA's disassembler."""

import importlib.metadata
import json
import os
import re
import struct
import subprocess
from dataclasses import dataclass

from halfstep.ops.runtimes.cache import cached

_TOOLS = ("cuobjdump", "nvdisasm")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/ +([^;]*?) *; +/\* 0x([0-9a-f]{8})")
_RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    registers: int
    stack_bytes: int  # spilled registers and arrays that are indexed at run time
    shared_bytes: int
    lines: list  # (text, the encoding's immediate field) for each instruction
    banks: dict  # constant memory by bank. Bank 0 has room for the parameters at its end

    def __repr__(self):
        return f"Kernel({self.name})"


def architecture_of(image):
    """90 for sm_90. ELF's flags hold it, in a place that depends on the version of NVIDIA's ABI."""
    flags = struct.unpack_from("<I", image, 0x30)[0]
    return flags >> 8 & 0xFF if image[8] >= 8 else flags & 0xFF


def kernels_in(image):
    listing = cached("disassembly", (image, _INSTRUCTION.pattern), ".json", lambda folder: _disassemble(image, folder))
    sections = _sections(image)
    return {
        name: Kernel(name, *fields, _banks(sections, name)) for name, fields in json.loads(listing.read_bytes()).items()
    }


def _disassemble(image, folder):
    (folder / "kernels.cubin").write_bytes(image)
    cuobjdump, nvdisasm = map(_find_tool, _TOOLS)
    environment = {**os.environ, "NVDISASM_PATH": str(nvdisasm.parent)}
    command = [cuobjdump, "-sass", "-res-usage", "kernels.cubin"]
    text = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout
    kernels = {name: list(map(int, sizes)) for name, *sizes in _RESOURCES.findall(text)}
    for part in text.split("Function : ")[1:]:
        lines = [(line, int(immediate, 16)) for line, immediate in _INSTRUCTION.findall(part)]
        kernels[part.split(maxsplit=1)[0]].append(lines)
    return json.dumps(kernels).encode()


def _find_tool(name):
    return next(file.locate() for file in importlib.metadata.files(f"nvidia-cuda-{name}") if file.name == name)


def _sections(image):
    (table,) = struct.unpack_from("<Q", image, 0x28)
    entry_size, count, names_index = struct.unpack_from("<3H", image, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", image, table + index * entry_size) for index in range(count)]
    names = headers[names_index][1]
    return {
        image[names + name : image.index(b"\0", names + name)].decode(): image[start : start + size]
        for name, start, size in headers
    }


def _banks(sections, kernel):
    return {
        bank: sections.get(f".nv.constant{bank}.{kernel}", sections.get(f".nv.constant{bank}", b""))
        for bank in range(4)
    }
