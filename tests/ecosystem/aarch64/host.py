"""Checks optimizers through the public API, while their kernels are built for aarch64 and run under qemu.

Usage: python host.py GUEST_PROGRAM. Only the loading of a library is replaced; see guest.cpp.
"""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import halfstep

PAGE, DONE, READ = 4096, 0, 1
ELF_AARCH64 = b"\xb7\x00"


def mapped_ranges(process):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines if "[v" not in line]
    return np.array(ranges, dtype=np.uint64)


class Guest:
    def __init__(self, program):
        self.calls = 0
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program]
        for _ in range(20):  # the guest must have room for our pages at our addresses
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.serve()
            ours, theirs = mapped_ranges("self"), mapped_ranges(self.process.pid)
            if not ((ours[:, :1] < theirs[:, 1]) & (theirs[:, 0] < ours[:, 1:])).any():
                return
            self.process.communicate()
        raise RuntimeError("qemu's addresses always overlap ours. Is address randomisation off?")

    def call(self, library, function, arguments):
        words = [word if isinstance(word, int) else ctypes.cast(word, ctypes.c_void_p).value for word in arguments]
        self.send(struct.pack("1024s128s6Q", os.fsencode(library), function.encode(), *(words + [0] * 6)[:6]))
        self.serve()
        self.calls += 1

    def send(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def serve(self):
        sent = {}
        while (message := struct.unpack("2Q", self.process.stdout.read(16)))[0] != DONE:
            kind, address = message
            page = np.ctypeslib.as_array((ctypes.c_uint8 * PAGE).from_address(address))
            if kind == READ:
                sent[address] = page.copy()
                self.send(sent[address].tobytes())
            else:  # Python may have changed the rest of the page meanwhile
                new = np.frombuffer(self.process.stdout.read(PAGE), np.uint8)
                np.copyto(page, new, where=new != sent[address])


class GuestLibrary:
    def __init__(self, guest, path):
        self._guest, self._path = guest, path

    def __getitem__(self, name):
        return lambda *arguments: self._guest.call(self._path, name, arguments)

    __getattr__ = __getitem__


def main():
    os.environ.update(CXX="aarch64-linux-gnu-g++", HALFSTEP_CPU_PATH="plain")
    torch.set_num_threads(1)
    guest, load_natively = Guest(sys.argv[1]), ctypes.CDLL

    def load(path, *arguments, **options):
        if path and str(path).startswith(os.environ["HALFSTEP_CACHE"]):
            assert Path(path).read_bytes()[18:20] == ELF_AARCH64
            return GuestLibrary(guest, path)
        return load_natively(path, *arguments, **options)

    ctypes.CDLL = load
    halfstep.check_optimizer(halfstep.LAMB, backend="fused")
    print(guest.calls)


if __name__ == "__main__":
    main()
