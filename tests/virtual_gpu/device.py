"""The Python side of the stand-in device: the functions of `torch.cuda`, and the methods of its storages."""

import ctypes
from types import SimpleNamespace

import torch

from virtual_gpu import native, pinning, streams
from virtual_gpu.errors import NeedsRealGpu

_TOTAL_MEMORY = 1 << 34


class CUDAGraph:
    """A class, because other libraries name it in annotations."""

    def __init__(self, *_, **__):
        raise NeedsRealGpu("The virtual GPU has no CUDA graphs.")


def owner_of(address):
    """The index of the GPU that has allocated this address, or None."""
    start_size_and_device = (ctypes.c_uint64 * 3)()
    found = native.device().find_allocation(ctypes.c_uint64(address), start_size_and_device)
    return start_size_and_device[2] % 2**32 if found else None


def install(architectures):
    # It looks at torch.cuda once, as it is imported, and must find no GPU to compile for.
    import torch._dynamo

    library = native.device()
    library.start_devices(len(architectures))

    def exchange_device(index):
        before = library.get_device()
        if index >= len(architectures):
            raise RuntimeError("CUDA error: invalid device ordinal")
        if index >= 0:
            library.set_device(index)
        return before

    def properties(device=None):
        major, minor = divmod(architectures[_index(device)], 10)
        name = f"virtual sm_{major}{minor}"
        return SimpleNamespace(name=name, major=major, minor=minor, total_memory=_TOTAL_MEMORY, multi_processor_count=4)

    def limit_memory(fraction, device=None):
        library.limit_memory(_index(device), ctypes.c_uint64(int(fraction * _TOTAL_MEMORY)))

    vars(torch.cuda).update(
        dict.fromkeys(["_lazy_init", "init", "empty_cache"], _do_nothing),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        device_count=lambda: len(architectures),
        current_device=library.get_device,
        set_device=lambda device: exchange_device(_index(device)),
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        get_device_properties=properties,
        is_current_stream_capturing=lambda: False,
        CUDAGraph=CUDAGraph,
        set_sync_debug_mode=_refuse("debug mode for syncs, but `counting` counts them"),
        set_per_process_memory_fraction=limit_memory,
        mem_get_info=lambda device=None: (_TOTAL_MEMORY - library.allocated_bytes(_index(device)), _TOTAL_MEMORY),
        memory_allocated=lambda device=None: library.allocated_bytes(_index(device)),
        max_memory_allocated=lambda device=None: library.peak_bytes(_index(device)),
        reset_peak_memory_stats=lambda device=None: library.reset_peak(_index(device)),
    )
    streams.install()
    pinning.install()
    _replace_for_cuda(torch.Tensor, "to_sparse", _refuse("sparse tensors"))
    _share_the_cpu_generator()
    _provide_storages()
    torch.library.impl("aten::addmm.dtype_out", "CUDA", _wide_addmm)


def _share_the_cpu_generator():
    """Random operators run on the CPU like all others, and so draw from its generator."""
    for module in torch.cuda, torch.cuda.random:
        vars(module).update(
            dict.fromkeys(["manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state"], _do_nothing),
            get_rng_state=lambda device="cuda": torch.zeros(16, dtype=torch.uint8),
        )


def _provide_storages():
    """A CPU build cannot make or resize a CUDA storage, as copying, saving and FSDP2 do."""

    def as_tensor(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def restore(storage, location):
        return as_tensor(storage).to(location).untyped_storage() if location.startswith("cuda") else None

    def resize(storage, size):
        native.raise_if(native.device().resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size)))
        return storage

    _replace_for_cuda(torch.UntypedStorage, "clone", lambda storage: as_tensor(storage).clone().untyped_storage())
    _replace_for_cuda(torch.UntypedStorage, "cpu", lambda storage: as_tensor(storage).cpu().untyped_storage())
    _replace_for_cuda(torch.UntypedStorage, "resize_", resize)
    torch.serialization.register_package(0, _do_nothing, restore)


def _wide_addmm(tensor, left, right, out_dtype, *, beta=1, alpha=1, out):
    """TRL's loss uses it, and it has no CPU kernel."""
    return out.copy_(torch.addmm(tensor.to(out_dtype), left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha))


def _replace_for_cuda(cls, name, replacement):
    original = getattr(cls, name)

    def method(self, *arguments, **keywords):
        return (replacement if self.is_cuda else original)(self, *arguments, **keywords)

    setattr(cls, name, method)


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _do_nothing(*_, **__):
    return None


def _refuse(what):
    def refuse(*_, **__):
        raise NeedsRealGpu(f"The virtual GPU has no {what}.")

    return refuse
