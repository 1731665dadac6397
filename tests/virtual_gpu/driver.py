"""Stands in for the driver calls of cuda-bindings, so that halfstep's own launcher runs unchanged."""

import ctypes
import threading

from cuda.bindings import driver as bindings

from virtual_gpu import cubin, streams
from virtual_gpu.errors import KernelFault
from virtual_gpu.interpreter import Executable

_OK = bindings.CUresult.CUDA_SUCCESS
_MOST_PARAMETER_BYTES = 4096  # newer drivers take more, but not all do


class Driver(threading.local):
    """A context is the index of its device. Each thread has a stack of them."""

    def __init__(self, architectures, records):
        self._architectures, self._records = architectures, records
        self._contexts = []

    def cuInit(self, flags):
        return (_OK,)

    def cuDriverGetVersion(self):
        return _OK, 13000

    def cuDeviceGet(self, index):
        return (_OK if 0 <= index < len(self._architectures) else bindings.CUresult.CUDA_ERROR_INVALID_DEVICE), index

    def cuDevicePrimaryCtxRetain(self, device):
        return _OK, device

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)
        return (_OK,)

    def cuCtxPopCurrent(self):
        return _OK, self._contexts.pop()

    def cuModuleLoadData(self, image):
        image, device = bytes(image), self._current_device()
        architecture = self._architectures[device]
        if not image.startswith(b"\x7fELF") or cubin.architecture_of(image) != architecture:
            return bindings.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU, None
        return _OK, {name: Executable(kernel, architecture, device) for name, kernel in cubin.kernels_in(image).items()}

    def cuModuleGetFunction(self, module, name):
        function = module.get(name.decode())
        return (_OK if function else bindings.CUresult.CUDA_ERROR_NOT_FOUND), function

    def cuLaunchKernel(self, function, grid, grid_y, grid_z, threads, y, z, shared_bytes, stream, parameters, extra):
        """Kernels must take one parameter, which may be a struct."""
        name, device = function.kernel.name, self._current_device()
        if device != function.device:
            raise KernelFault(f"Kernel {name} was loaded on cuda:{function.device} and launched on cuda:{device}.")
        if (grid_y, grid_z, y, z) != (1, 1, 1, 1):
            raise NotImplementedError("The virtual GPU runs one-dimensional launches only.")
        if not (0 < grid < 2**31 and 0 < threads <= 1024 and function.parameter_bytes <= _MOST_PARAMETER_BYTES):
            return (bindings.CUresult.CUDA_ERROR_INVALID_VALUE,)
        streams.begin_kernel(name, device, int(stream))
        first = ctypes.c_void_p.from_address(int(parameters)).value
        launch = function.run(ctypes.string_at(first, function.parameter_bytes), grid, threads, shared_bytes)
        for record in self._records:
            record.append(launch)
        return (_OK,)

    def _current_device(self):
        if not self._contexts:
            raise KernelFault("This thread called the driver without a context.")
        return self._contexts[-1]


def install(architectures, records):
    """Each launch is appended to every list that is in `records` at the time."""
    driver = Driver(architectures, records)
    vars(bindings).update({name: getattr(driver, name) for name in vars(Driver) if name.startswith("cu")})
