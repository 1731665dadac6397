"""The CUDA kernels through NVIDIA's own compiler, and the driver calls through NVIDIA's own bindings."""

import ctypes
import itertools
import re
from types import SimpleNamespace

import pytest
import torch

import halfstep
from halfstep import check
from halfstep.ops import abi
from halfstep.ops.runtimes import nvrtc
from halfstep.ops.runtimes.driver import Driver
from halfstep.ops.runtimes.inspection import inspect_program

real_driver = pytest.importorskip("cuda.bindings.driver", reason="needs the cuda12 or cuda13 extra")


@pytest.mark.parametrize(
    "architecture",
    [
        *(pytest.param(name, marks=pytest.mark.integration) for name in ("sm_75", "sm_80", "sm_90", "sm_120")),
        pytest.param("sm_100", marks=pytest.mark.huge),
    ],
)
def test_no_kernel_spills_or_uses_local_memory(architecture, capsys):
    assert check.main(["--cuda-arch", architecture]) == 0, capsys.readouterr().out
    assert len(re.findall(r"^update +\d+ +0 +0 ", capsys.readouterr().out, re.MULTILINE)) >= 12


def test_the_updates_main_loop_moves_128_bits_at_a_time():
    # Wide loads and stores that follow one another without a branch, for fp32 and for each other set of formats.
    # Beside fp32 moments a thread takes four elements, so its 16-bit operands move 64 bits at a time.
    counts = (4, 3), (5, 4), (2, 1), (5, 4), (3, 3)
    for (label, program), (loads, stores) in zip(list(check.sample_programs())[1:6], counts, strict=True):
        (update,) = (report for report in inspect_program(program, "sm_90") if report.name == "update")
        blocks = re.split(r"\bbra\b|\$L__BB\d+_\d+:", update.ptx)
        for access, expected in ("ld", loads), ("st", stores):
            wide = rf"{access}\.global(?:\.nc)?\.(?:v4\.[ufb]32|v2\.[ufb]64)"
            assert max(len(re.findall(wide, block)) for block in blocks) == expected, label


def test_a_spill_or_a_bad_architecture_fails_the_command(monkeypatch, capsys):
    assert check.main(["--cuda-arch", "sm_11"]) == 1 and "sm_11" in capsys.readouterr().err

    label, program = list(check.sample_programs())[2]
    files = program.files()
    files["cuda/update.cu"] = files["cuda/update.cu"].replace(
        "(kThreads, kResidentBlocks) update", "(kThreads, 8) update"
    )
    cramped = SimpleNamespace(name="update", files=files.copy)
    monkeypatch.setattr(check, "sample_programs", lambda: [(label, cramped)])
    assert check.main(["--cuda-arch", "sm_90"]) == 1 and "spills" in capsys.readouterr().out


def test_an_unknown_gpu_gets_ptx_or_a_clear_error():
    assert nvrtc.architecture_for(90) == "sm_90" and nvrtc.architecture_for(990).startswith("compute_")
    with pytest.raises(halfstep.KernelError, match="sm_52"):
        nvrtc.architecture_for(52)


class RecordingDriver:
    """Has the real bindings convert each call's arguments, which they do before they look for a driver."""

    CUstream = real_driver.CUstream

    def __init__(self):
        self.calls, self.status = [], real_driver.CUresult.CUDA_SUCCESS

    def __getattr__(self, name):
        results = {
            "cuDeviceGet": real_driver.CUdevice(1),
            "cuDevicePrimaryCtxRetain": real_driver.CUcontext(16),
            "cuModuleLoadData": real_driver.CUmodule(32),
            "cuModuleGetFunction": real_driver.CUfunction(48),
        }

        def call(*arguments):
            with pytest.raises(RuntimeError, match=r"(?i)cuda|not found"):
                getattr(real_driver, name)(*arguments)
            if name == "cuLaunchKernel":
                address = ctypes.c_void_p.from_address(arguments[9]).value
                self.parameters = ctypes.string_at(address, ctypes.sizeof(abi.UpdateArgs))
            self.calls.append((name, arguments))
            status = self.status if name == "cuLaunchKernel" else real_driver.CUresult.CUDA_SUCCESS
            return (status, results[name]) if name in results else (status,)

        return call


def has_driver():
    try:
        return real_driver.cuDriverGetVersion() is not None
    except RuntimeError:
        return False


@pytest.mark.skipif(has_driver(), reason="a real driver would follow the made-up handles")
def test_the_driver_is_called_in_its_context_with_the_arguments_it_takes(monkeypatch):
    recorder, bindings = RecordingDriver(), nvrtc.bindings
    monkeypatch.setattr(nvrtc, "bindings", lambda module: recorder if module == "driver" else bindings(module))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "no GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(Driver, "current_stream", lambda driver: 64)
    driver, args = Driver(torch.device("cuda", 1)), abi.UpdateArgs(1, abi.Selection(*range(2, 7)), *range(7, 12))
    kernel = driver.load(next(itertools.islice(check.sample_programs(), 1, None))[1], "update")
    driver.launch(kernel, args, 7, 256)
    calls = dict(recorder.calls)
    assert calls["cuDeviceGet"] == (1,) and calls["cuModuleLoadData"][0].startswith(b"\x7fELF")
    assert calls["cuLaunchKernel"][1:8] == (7, 1, 1, 256, 1, 1, 0) and int(calls["cuLaunchKernel"][8]) == 64
    assert recorder.parameters == bytes(args)

    recorder.status = real_driver.CUresult.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(halfstep.KernelError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"):
        driver.launch(kernel, args, 7, 256)
    assert [name for name, _ in recorder.calls[-6:]] == ["cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"] * 2
