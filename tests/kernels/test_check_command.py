"""halfstep-check, on this machine and on machines whose GPU does not work."""

import pytest
import torch

from halfstep import KernelError, check
from halfstep.ops import backends


@pytest.fixture
def no_gpu(monkeypatch, tmp_path):
    """A machine whose CPU backends pass at once. Returns the folder of its device files."""
    monkeypatch.setattr(check, "check_optimizer", lambda *_, **__: None)
    monkeypatch.setattr(check, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def test_it_reports_each_backend(capsys):
    assert check.main([]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].startswith("portable: ok") and lines[4].startswith("cpu (") and ": ok" in lines[4]
    assert lines[5].startswith("cuda")


def test_it_fails_on_a_wrong_result_and_says_why_a_backend_is_missing(no_gpu, monkeypatch, capsys, tmp_path):
    def wrong(*_, **__):
        raise AssertionError("the update is off")

    monkeypatch.setattr(check, "check_optimizer", wrong)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "empty"))  # a filled cache would do without a compiler
    monkeypatch.setattr(check.backends, "_cpu_runtime", check.backends.CpuRuntime)
    assert check.main([]) == 1
    report = capsys.readouterr().out
    assert "portable: FAILED. the update is off" in report and "cpu: unavailable. No C++ compiler" in report


@pytest.mark.parametrize(
    ("torch_cuda", "advice"), [(None, "torch has no CUDA"), ("13.0", "reports CUDA 13.0 or later")]
)
def test_a_gpu_that_torch_cannot_use_fails_unless_it_is_hidden(torch_cuda, advice, no_gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    (no_gpu / "nvidiactl").touch()
    assert check.main([]) == 0 and "cuda: unavailable" in capsys.readouterr().out
    (no_gpu / "nvidia0").touch()
    assert check.main([]) == 1 and advice in capsys.readouterr().out.partition("cuda: FAILED")[2]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert check.main([]) == 0


@pytest.mark.parametrize(("hip", "status", "verdict"), [(None, 1, "FAILED"), ("7.0", 0, "unavailable")])
def test_each_nvidia_gpu_needs_kernels_and_every_gpu_the_portable_backend(
    hip, status, verdict, no_gpu, monkeypatch, capsys
):
    def without_bindings(device, runtime_for=backends.runtime_for):
        if device.type == "cuda":
            raise KernelError("The package cuda-bindings is missing.")
        return runtime_for(device)

    checked = set()
    monkeypatch.setattr(check, "check_optimizer", lambda _, device, backend: checked.add((str(device), backend)))
    monkeypatch.setattr(backends, "runtime_for", without_bindings)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert check.main([]) == status
    assert f"cuda:1: {verdict}. The package cuda-bindings is missing." in capsys.readouterr().out
    assert checked == {("cpu", "portable"), ("cpu", "fused"), ("cuda:0", "portable"), ("cuda:1", "portable")}


def test_another_kind_of_accelerator_gets_the_portable_backend_checked(no_gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cpu"))
    assert check.main([]) == 0 and "portable (cpu): ok." in capsys.readouterr().out


def test_kernels_only_needs_a_gpu_and_checks_nothing_else(no_gpu, capsys):
    assert check.main(["--kernels-only"]) == 1
    assert [line[:12] for line in capsys.readouterr().out.splitlines()[3:]] == ["cuda: FAILED"]


def test_the_programs_for_cuda_arch_include_the_default_formats():
    programs = dict(check.sample_programs())
    default = programs["AdamW bfloat16 defaults"]
    assert list(programs.values()).count(default) == 1 and "AdamW float16 defaults" in programs
