"""Compiles and launches kernels that a test writes, through halfstep's own launcher."""

import ctypes
import functools

from halfstep.ops.runtimes.driver import Driver
from halfstep.ops.runtimes.sources import Program


class Source(Program):
    def files(self):
        return {f"cuda/{self.name}.cu": self.config}


_driver_for = functools.cache(Driver)


def launch(source, name, device, address, grid=1, threads=32):
    """The kernel takes one pointer."""
    driver = _driver_for(device)
    driver.launch(driver.load(Source("test", source), name), ctypes.c_uint64(address), grid, threads)
