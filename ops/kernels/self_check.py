"""Before a kernel first touches a user's tensors, it must agree with the portable backend on scratch ones.

A compiler can get one code path wrong and the others right, so the scratch tensors take every path: each dtype,
whole packs, tails, odd addresses and strides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.ops import abi
from halfstep.ops.errors import KernelError
from halfstep.ops.formats.average import OffsetAverage
from halfstep.ops.formats.factored import FactoredMoment
from halfstep.ops.formats.gradients import CODED_GRADIENT
from halfstep.ops.formats.storage import Storage, grid_of
from halfstep.ops.formats.weights import NibbleWeight, WeightFormat
from halfstep.ops.kernels.lists import ListKernels
from halfstep.ops.kernels.tables import SelectionTable
from halfstep.ops.kernels.update import Kernels
from halfstep.ops.portable.lists import square_sum
from halfstep.ops.portable.update import Portable
from halfstep.ops.rule import Hyper, Rule
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.step import phases
from halfstep.ops.step.launch import Step
from halfstep.ops.step.plan import Plan, Selection
from halfstep.ops.step.result import Correction, decide
from halfstep.ops.step.shares import Shares
from halfstep.ops.step.slot import Backend, Slot

_CPU = torch.device("cpu")
_CLIPPING = "factor for each tensor"
_LIST_CASES = (((9001,), "plain"), ((777,), "odd"), ((3, 5, 14), "strided"))
# Whole rounds and then whole packs; lines that end in a short block, and in one of whole packs; odd addresses; strides
# in short lines, and in whole rounds and blocks.
_UPDATE_CASES = (
    ((3, 1408), "plain"),
    ((5, 131), "plain"),
    ((6, 264), "plain"),
    ((2, 256), "odd"),
    ((2, 6, 5, 7), "strided"),
    ((1, 16, 12, 11), "strided"),
)
# Two bands of tiles; matrices too large to share a tile; packs that span small matrices.
_FACTORED_CASES = (((259, 8), "plain"), ((2, 9, 33), "strided"), ((20, 13, 3, 3), "plain"))
_HYPERPARAMETERS = {
    "beta1": 0.83,
    "beta2": 0.94,
    "beta3": 0.97,
    "eps": 0.03,
    "weight_decay": 0.21,
    "ema_decay": 0.77,
    "decay_rate": -0.7,
}


def check_lists(runtime: Runtime) -> None:
    cases = list(itertools.product(abi.DTYPE_CODES, abi.DTYPE_CODES, _LIST_CASES))
    expected = [_wave(shape, phase).to(dtype) for phase, (dtype, _, (shape, _)) in enumerate(cases)]
    sources = [_laid_out(values, how, runtime.device) for values, (_, _, (_, how)) in zip(expected, cases, strict=True)]
    copies = [
        _laid_out(torch.zeros(shape, dtype=to, device=_CPU), how, runtime.device) for _, to, (shape, how) in cases
    ]
    kernels, selection = _list_of(runtime, sources, copies)
    found_inf = torch.zeros((), dtype=torch.float32, device=runtime.device)
    kernels.copy(selection, 0.5, found_inf)
    for copy, source in zip(copies, expected, strict=True):
        _compare(runtime, "copy", copy, (source.float() * 0.5).to(copy.dtype), 0)

    sums = torch.stack([tensor.double().square().sum() for tensor in expected])
    _compare(runtime, "sums of squares", kernels.square_sums(selection), sums, 1e-5 * sums)
    result, reference = kernels.decide(selection, 4.0, 1.0), decide(sums, 4.0, 1.0)
    _compare(runtime, "norm", result.factor, reference.factor, 1e-5 * reference.factor)
    sources[0][:1], sources[11][0, 0, :1] = 1e30, math.inf
    spoilt = kernels.decide(selection, 4.0, 1.0)
    flags = torch.stack([found_inf.bool(), result.skipped, spoilt.skipped, spoilt.first_bad == 11])
    _compare(runtime, "overflow flags", flags, torch.tensor([False, False, True, True], device=_CPU), 0)
    _check_codes_and_chunks(runtime)


def _check_codes_and_chunks(runtime: Runtime) -> None:
    """Gradient codes, and a tensor of many chunks."""
    codes, scales = CODED_GRADIENT.encode(_wave((2, 200), 1))
    long = _wave((100 * abi.BLOCK_SIZE,), 2)
    sums = torch.stack([square_sum(codes, scales), square_sum(long)])
    codes, scales, long = (tensor.to(runtime.device) for tensor in (codes, scales, long))
    kernels = ListKernels(runtime, 2, chunk_elements=abi.BLOCK_SIZE)
    kernels.bind(0, codes, scales=scales)
    kernels.bind(1, long)
    selection = SelectionTable(runtime, [0, 1], kernels.chunks)
    selection.point_at([codes, long])
    _compare(runtime, "sums of squares", kernels.square_sums(selection), sums, 1e-5 * sums)


def _list_of(runtime: Runtime, sources: list[Tensor], copies: list[Tensor]) -> tuple[ListKernels, SelectionTable]:
    kernels = ListKernels(runtime, len(sources))
    for index, pair in enumerate(zip(sources, copies, strict=True)):
        kernels.bind(index, *pair)
    selection = SelectionTable(runtime, range(len(sources)), kernels.chunks)
    selection.point_at(sources, copies)
    return kernels, selection


def check_update(runtime: Runtime, rule: Rule, storage: Storage, group: Mapping[str, Any]) -> None:
    """`group` only shows which hyperparameters are flags or counts."""
    hypers = [_hyper(rule, group, flags) for flags in (True, False)]
    ours, theirs = (_scratch_update(place, rule, storage, hypers) for place in (runtime, None))
    for (got, _), (expected, start) in zip(ours, theirs, strict=True):
        moved = (expected["weights"] - start).nan_to_num(0, 0, 0).abs().max()
        for what, value in expected.items():
            peak = value.nan_to_num(0, 0, 0).abs().max()
            if what == "weights":
                own = torch.finfo(storage.weight.dtype or torch.float32).eps * _share_of_an_ulp(storage.weight)
                bound = 2 * own * value.abs() + 1e-4 * moved + 1e-7
            elif what == "average":  # which follows the weight's rounding
                bound = 3e-3 * peak + 64 * bound if isinstance(storage.average, OffsetAverage) else 2 * bound.max()
            else:
                bound = _resolution(storage, what) * peak
            _compare(runtime, what, got[what], value, bound)


def _hyper(rule: Rule, group: Mapping[str, Any], flags: bool) -> Hyper:
    """No zeros and no two alike, so that neither a wrong term nor a swap can hide."""
    values = {"lr": 0.25, "ema_warmup": 3.0 * flags, **_HYPERPARAMETERS}
    for position, name in enumerate(rule.hyperparameters):
        given = group.get(name)
        if isinstance(given, bool):
            values[name] = float(flags)
        elif name not in values:
            values[name] = float(given) if isinstance(given, int) and given else 0.35 + 0.5 * (0.618 * position % 1)
    return Hyper(**values)


def _resolution(storage: Storage, key: str) -> float:
    """Of a state tensor, as a share of its peak: a last bit may decide a rounding the other way."""
    for form in storage.moments:
        if key in form.keys:
            step = torch.finfo(form.dtype).eps if form.dtype.is_floating_point else 2.0 ** (1 - form.bits)
            return 3 * step + 1e-5
    return 1e-5 if key == _CLIPPING else 0


def _share_of_an_ulp(form: WeightFormat) -> float:
    """By which a last bit may change a weight, low bits included."""
    return 2**-4 if isinstance(form, NibbleWeight) else 2**-7 if form.key else 1


def _scratch_update(
    runtime: Runtime | None, rule: Rule, storage: Storage, hypers: list[Hyper]
) -> list[tuple[dict[str, Tensor], Tensor]]:
    """For each case, the values after one update, and the weights before it."""
    device = _CPU if runtime is None else runtime.device
    cases = _UPDATE_CASES + (_FACTORED_CASES if storage.factored else ())
    backend = Portable(device, len(cases)) if runtime is None else Kernels(runtime, len(cases))
    plan = Plan(len(cases))
    sources = {}
    outputs = {}
    for index, (shape, how) in enumerate(cases):
        slot, sources[index] = _scratch_slot(index, shape, how, rule, storage, backend, device)
        plan.bind(slot, sources[index])
        outputs[index] = torch.zeros(shape, dtype=storage.weight.dtype or torch.float32, device=device)
    slots = list(plan.slots.values())
    starts = [_values(slot, outputs[slot.index])["weights"] for slot in slots]
    correction = Correction(
        torch.zeros((), dtype=torch.bool, device=device), torch.full((), 0.5, dtype=torch.float64, device=device)
    )
    selection = plan.select(sources)
    step = Step(hypers, sources=sources, destinations=outputs, correction=correction)
    phases.point(selection, step)
    phases.update(selection, step)
    clipped = zip(slots, _factors_by_shares(selection, step), strict=True)
    values = [{**_values(slot, outputs[slot.index]), _CLIPPING: factor} for slot, factor in clipped]
    return list(zip(values, starts, strict=True))


def _factors_by_shares(selection: Selection, step: Step) -> Tensor:
    """Each tensor is judged against a limit of its own, which the larger ones exceed."""
    count = len(step.sources)
    shares = Shares(count, selection.device, 4.0, 10.0, torch.arange(1.0, count + 1, device=selection.device))
    released = Step(step.hypers, shares=shares, counts=0, sources=step.sources, destinations=step.destinations)
    phases.point(selection, released)
    phases.measure_by_shares(selection, released, shares)
    selection.launches[0].prepare(released)
    correction = released.correction
    assert correction is not None and correction.factor is not None
    return correction.factor.cpu()


def _scratch_slot(
    index: int, shape: tuple[int, ...], how: str, rule: Rule, storage: Storage, backend: Backend, device: torch.device
) -> tuple[Slot, Tensor]:
    """A parameter in the middle of training, and its gradient."""
    grid = grid_of(shape, storage.by_rows or storage.gradient.scaled)
    weight, extra = (_wave(shape, 0), None) if storage.weight.dtype is None else storage.weight.encode(_wave(shape, 0))
    state: dict[str, Any] = {storage.weight.key: extra}
    if storage.average:
        state[storage.average.key] = _wave(shape, 5).clamp(max=0).to(storage.average.dtype)  # half have not started
    for phase, form in enumerate(storage.moments, start=2):
        if isinstance(form, FactoredMoment):
            for key, (lines, _) in form.tensors(shape).items():
                state[key] = 0.02 * (3 * _wave(lines, phase)).exp()  # so uneven that the root's floor is reached
            continue
        value = 0.1 * _wave(grid if form.scaled else shape, phase)
        state[form.key], state[form.scale_key] = form.encode(value * value + 1e-3 if form.squared else value)
        if storage.factored and rule.factoring and rule.factoring.floored and form in storage.relative:
            state[form.scale_key][::2] *= -1  # relative to the floor
    state.update({rows.name: torch.zeros(rows.shape(shape), device=_CPU) for rows in storage.row_state})
    own = "plain" if how == "strided" and storage.contiguous else how
    state = {key: _laid_out(tensor, own, device) for key, tensor in state.items() if tensor is not None}
    state["step"] = torch.full((), 6, dtype=torch.int64, device=device)
    coded = storage.gradient.scaled
    grad, scales = storage.gradient.encode(_wave(grid if coded else shape, 1))
    slot = Slot(index, index % 2, _laid_out(weight, how, device), rule, storage, backend, lambda: state, grid)
    slot.noise_seed, slot.gradient_scales = index, scales.to(device) if coded else None
    return slot, _laid_out(grad, "plain" if coded else how, device)


def _values(slot: Slot, output: Tensor) -> dict[str, Tensor]:
    storage, buffers = slot.storage, {key: tensor.cpu() for key, tensor in slot.buffers().items()}
    weight = output if slot.has_output else slot.weight
    values = {"step count": buffers["step"].double()}
    values["weights"] = storage.weight.decode(weight.cpu(), buffers.get(storage.weight.key)).double()
    if storage.average:
        values["average"] = buffers[storage.average.key].double()
    for form in storage.moments:
        if isinstance(form, FactoredMoment):
            values.update({key: buffers[key] for key in form.keys})
            continue
        value = form.decode(buffers[form.key], buffers.get(form.scale_key))
        values[form.key] = value[:, : slot.grid[1]] if form.scaled else value
    return values


def _laid_out(values: Tensor, how: str, device: torch.device) -> Tensor:
    """A copy that is "plain", starts at an "odd" address, or is "strided", with gaps and in the reverse order."""
    start, gap = int(how == "odd"), 1 + (how == "strided")
    memory = torch.zeros(start + gap * values.numel(), dtype=values.dtype, device=device)[start::gap]
    if how == "strided":
        return memory.view(values.shape[::-1]).permute(*reversed(range(values.dim()))).copy_(values)
    return memory.view(values.shape).copy_(values)


def _wave(shape: tuple[int, ...], phase: int) -> Tensor:
    """Varied values that leave torch's random generators alone."""
    return torch.arange(math.prod(shape), dtype=torch.float32, device=_CPU).mul(0.37 + phase).add(1).sin().view(shape)


def _compare(runtime: Runtime, what: str, actual: Tensor, expected: Tensor, bound: float | Tensor) -> None:
    actual, expected = actual.cpu().double(), expected.double()
    error = (actual - expected).abs()
    # A downstream rule may have no finite answer for these numbers.
    if not ((error <= bound) | ~(actual.isfinite() | expected.isfinite())).all():
        raise KernelError(
            f"A {runtime.name} kernel failed its self-check on {runtime.kind}: its {what} differed from the portable "
            f"backend's by {error.max():.3g}. Run halfstep-check, and report what it prints."
        )
