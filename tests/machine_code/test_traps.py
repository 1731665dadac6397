"""The virtual GPU stops at what a real one would get wrong, and at what it does not understand."""

import pytest
import torch
from small_kernels import launch

import virtual_gpu
from virtual_gpu.decoder import decode

SOURCE = """
extern "C" __global__ void fill(float4* to) { to[threadIdx.x] = make_float4(1, 2, 3, 4); }
extern "C" __global__ void lonely_shuffle(int* x) {
  if (threadIdx.x < 16) *x = __shfl_xor_sync(0xffff, threadIdx.x, 16);
}
extern "C" __global__ void overrun_shared(int* x) {
  __shared__ int values[32];
  values[threadIdx.x + *x] = 1;
  __syncthreads();
  *x = values[0];
}
extern "C" __global__ void reverse(int* x) {
  __shared__ int values[96];
  int own[8];
  for (int i = 0; i < 8; ++i) own[(i + x[0]) % 8] = x[threadIdx.x] + i;
  values[threadIdx.x] = own[x[1] % 8];
  __syncthreads();
  x[threadIdx.x] = values[95 - threadIdx.x];
}
extern "C" __global__ void read_clock(long long* x) { *x = clock64(); }
"""


def test_warps_meet_at_barriers_and_have_shared_and_local_memory(gpu):
    values = torch.arange(96, dtype=torch.int32, device=gpu)
    launch(SOURCE, "reverse", gpu, values.data_ptr(), threads=96)
    assert values.tolist() == list(range(96, 0, -1))


def test_an_access_must_be_aligned_and_within_its_allocation(virtual):
    exact, short, spare = (torch.zeros(size, device=virtual) for size in (128, 127, 256))
    with virtual_gpu.recording() as launches:
        launch(SOURCE, "fill", virtual, exact.data_ptr())
    assert exact.sum() == 320 and launches[0].opcodes()["STG"] == 32
    with pytest.raises(virtual_gpu.KernelFault, match=r"fill .*STG.* 16 bytes at offset 496 of an allocation of 508"):
        launch(SOURCE, "fill", virtual, short.data_ptr())
    with pytest.raises(virtual_gpu.KernelFault, match="misaligned for 16 bytes"):
        launch(SOURCE, "fill", virtual, spare[2:].data_ptr())
    shift = torch.ones(1, dtype=torch.int32, device=virtual)
    with pytest.raises(virtual_gpu.KernelFault, match="shared address"):
        launch(SOURCE, "overrun_shared", virtual, shift.data_ptr())


@pytest.mark.virtual_gpu
def test_an_address_must_be_of_the_kernels_own_device(virtual_gpus):
    first, second = virtual_gpus
    elsewhere, on_host = torch.zeros(128, device=second), torch.zeros(128)
    with pytest.raises(virtual_gpu.KernelFault, match="belongs to cuda:1, but the kernel runs on cuda:0"):
        launch(SOURCE, "fill", first, elsewhere.data_ptr())
    freed = torch.zeros(128, device=first).data_ptr()
    for address in freed, on_host.data_ptr(), 0:
        with pytest.raises(virtual_gpu.KernelFault, match="host memory, or freed"):
            launch(SOURCE, "fill", first, address)
    assert not elsewhere.any() and not on_host.any()


@pytest.mark.virtual_gpu
def test_torchs_operators_keep_cudas_rule_about_devices(virtual_gpus):
    first, second = (torch.ones(3, device=device) for device in virtual_gpus)
    assert (second * torch.tensor(2.0)).device == second.device and torch.empty(3, device="cuda").isnan().all()
    for other in second, torch.ones(3), second[0]:
        with pytest.raises(RuntimeError, match="on the same device"):
            first + other


def test_a_shuffle_needs_the_lane_that_it_reads(virtual):
    value = torch.zeros(1, dtype=torch.int32, device=virtual)
    with pytest.raises(virtual_gpu.KernelFault, match="lane 0 shuffles with lane 16"):
        launch(SOURCE, "lonely_shuffle", virtual, value.data_ptr())


def test_an_unknown_instruction_is_named_with_its_kernel(virtual):
    value = torch.zeros(1, dtype=torch.int64, device=virtual)
    with pytest.raises(virtual_gpu.UnknownInstruction, match=r"read_clock .*CS2R.*SR_CLOCKLO is unknown"):
        launch(SOURCE, "read_clock", virtual, value.data_ptr())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("HMMA.16816.F32 R0, R4, R8, R0", "the opcode HMMA"),
        ("FMUL.FMZ R0, R1, R2", r"the modifier \.FMZ of FMUL"),
        ("HADD2 R0, R1.H0_NH1, R2", "the operand R1.H0_NH1"),
        ("MOV R0, c[0x4][0x0]", "the operand c"),
        ("LDG.E R0, [R2.128]", "the address"),
        ("VIMNMX R0, P0, P1, R1, R2, PT", "this form"),
    ],
)
def test_the_decoder_guesses_nothing(text, cause):
    with pytest.raises(virtual_gpu.UnknownInstruction, match=cause):
        decode(text, 0, lambda name: None)
