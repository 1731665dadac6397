"""`plan_memory`, and the rows that it returns."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfstep.errors import ConfigError
from halfstep.integrations.casting import cast_model
from halfstep.integrations.planning import tracing
from halfstep.integrations.planning.peaks import Layout, resident_parts, streamed_host_bytes, streamed_parts
from halfstep.integrations.planning.settings import Setting, settings_for
from halfstep.integrations.planning.sizes import format_size, parse_size
from halfstep.integrations.planning.tracing import Loss, Stretch
from halfstep.integrations.wrappers import plain_model
from halfstep.ops.offload.host_memory import total_host_bytes
from halfstep.ops.tensors.sharding import is_sharded

RESERVE = "1GB"
_MORE_RANKS = [2**power for power in range(1, 11)]
_ADVICE = {
    "weights": "Streaming them from the host would free that.",
    "state": "Narrower moments need less, and offloading moves it to the host.",
    "gradients": "Freeze the output layer, or let backward free each gradient.",
    "activations": "Checkpoint them, or take a smaller batch.",
    "logits": "A chunked loss, such as TRL's, needs a small share of that.",
    "gathered": "Those are the weights now on the GPU: the embeddings, the output layer and the layers in use.",
}


@dataclass(frozen=True)
class PlannedSetting:
    """One setting's peak memory. With several GPUs, the bytes are those of each."""

    options: dict[str, Any]  #: The optimizer's keywords.
    device_bytes: int
    host_bytes: int
    fits: bool
    gives_up: str
    parts: dict[str, int]  #: What `device_bytes` is made of.
    stream_weights: bool = False  #: Whether the model must go through `halfstep.stream_weights`.


class MemoryPlan(list[PlannedSetting]):
    """The settings from the most exact down, then those that offload, then those that stream. It prints as a table."""

    def __init__(self, rows: Iterable[PlannedSetting], notes: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self.notes = list(notes)

    @property
    def best(self) -> PlannedSetting | None:
        """The first that fits."""
        return next((row for row in self if row.fits), None)

    @property
    def closest(self) -> PlannedSetting:
        """The first that fits, or else the one that needs the least on the GPU."""
        return self.best or min(self, key=lambda row: (row.device_bytes, row.host_bytes))

    def breakdown(self, advice: Mapping[str, str] | None = None) -> str:
        """Says what the closest setting's memory is made of, and how to shrink the largest part."""
        row = self.closest
        parts = {name: size for name, size in row.parts.items() if size > row.device_bytes / 1e6}
        listed = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items())
        largest = max(_ADVICE, key=lambda name: parts.get(name, 0))
        title = "The first that fits" if self.best else "The least on the GPU"
        return f"{title}: {listed}.\nThe largest part is {largest!r}. {({**_ADVICE, **(advice or {})})[largest]}"

    def __str__(self) -> str:
        return "\n".join([self.table(), "", self.breakdown(), *self.notes])

    def table(self) -> str:
        names = dict.fromkeys(name for row in sorted(self, key=lambda row: -len(row.options)) for name in row.options)
        columns = [_column(name, [str(row.options.get(name, "-")) for row in self]) for name in names]
        if any(row.stream_weights for row in self):
            columns.append(_column("stream_weights", ["True" if row.stream_weights else "-" for row in self]))
        columns += [
            _column("GPU", [format_size(row.device_bytes) for row in self], ">"),
            _column("host", [format_size(row.host_bytes) if row.host_bytes else "-" for row in self], ">"),
            _column("fits", ["yes" if row.fits else "no" for row in self]),
            _column("you give up", [row.gives_up for row in self]),
        ]
        return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def _column(heading: str, cells: Sequence[str], side: str = "<") -> list[str]:
    width = max(map(len, [heading, *cells]))
    return [f"{text:{side}{width}}" for text in [heading, *cells]]


def plan_memory(
    model: nn.Module,
    loss: Loss | None = None,
    *,
    memory: str | int | None = None,
    accumulate: bool = False,
    ranks: int = 1,
    optimizer: str = "adamw",
    host_memory: str | int | None = None,
    reserve: str | int = RESERVE,
    **options: Any,
) -> MemoryPlan:
    """The peak memory of training `model` in each sensible setting, and whether that fits in `memory`.

    `model` is not changed, and may be on the meta device. An fp32 model is planned as `cast_model` would leave it.
    `loss(model)` runs one batch on a fake copy, so its float inputs must be in bf16 too. If it is missing or fails, the
    plan has no activations, and warns of that.

    `memory` is that of one GPU, such as "24GB", by default the current one's. `reserve` is added for CUDA's context.
    `accumulate` says that a step takes several batches, and `ranks` how many GPUs share the model under FSDP2.
    `host_memory` is what each of them may use on the host, by default its share of this machine's. `options`, such
    as `ema_decay`, go to the optimizer in every row.
    """
    planner = Planner(model, optimizer, accumulate, options, Limits.of(memory, host_memory, reserve))
    stretches, problem = planner.trace(loss)
    plan = planner.plan(stretches, ranks)
    if problem:
        warnings.warn(problem, stacklevel=2)
        plan.notes.append(problem)
    plan.notes += planner.notes(stretches, ranks)
    return plan


@dataclass(frozen=True)
class Limits:
    device: int
    host: int | None  # for each rank. With None, the ranks share this machine's
    reserve: int
    machine: float

    @staticmethod
    def of(memory: str | int | None, host: str | int | None, reserve: str | int) -> Limits:
        if memory is None and not torch.cuda.is_available():
            raise ConfigError("There is no GPU here to ask, so give the memory of yours, such as 24GB.")
        return Limits(
            torch.cuda.get_device_properties().total_memory if memory is None else parse_size(memory, "memory"),
            None if host is None else parse_size(host, "host memory"),
            parse_size(reserve, "reserve"),
            total_host_bytes(),
        )

    def host_for(self, ranks: int) -> float:
        return self.machine / ranks if self.host is None else self.host


class Planner:
    """Keeps what does not depend on the batch or the number of GPUs, so that others can be tried cheaply."""

    def __init__(
        self, model: nn.Module, optimizer: str, accumulate: bool, options: Mapping[str, Any], limits: Limits
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"plan_memory takes a model, not {type(model).__name__}. halfstep-plan takes a name.")
        params = list(model.parameters())
        if any(map(is_sharded, params)):
            raise ConfigError("Plan before sharding the model, and give the number of GPUs as `ranks`.")
        if any(map(nn.parameter.is_lazy, params)):
            raise ConfigError("The model's lazy parameters have no shape yet. Run one batch through it first.")
        if not any(param.requires_grad for param in params):
            raise ConfigError("The model has no parameter to train.")
        # Where the inputs of `loss` will be. Fake tensors on a real device take the same kernels as real ones.
        self._device = torch.device("cpu") if params[0].is_meta else params[0].device
        self._model = tracing.empty_copy(plain_model(model), "meta")
        if not any(param.dtype in (torch.bfloat16, torch.float16) for param in params):
            cast_model(self._model, torch.bfloat16, keep_low_bits=False)
        self._accumulate, self._limits = accumulate, limits
        self._layout = Layout(self._model)
        self._settings = settings_for(self._model, optimizer, accumulate, options)

    def trace(self, loss: Loss | None) -> tuple[list[Stretch], str | None]:
        """Also returns the reason, if the activations had to be left out."""
        cause = "no loss was given"
        if loss is not None:
            try:
                return tracing.trace(self._model, loss, self._device), None
            except tracing.RealParameterError:
                raise
            except Exception as error:  # the user's own code runs here
                first_line = str(error).strip().partition("\n")[0]
                cause = f"the model did not run on fake tensors ({type(error).__name__}: {first_line})"
        return tracing.without_activations(self._model), f"Activations are not counted, because {cause}."

    def plan(self, stretches: Sequence[Stretch], ranks: int) -> MemoryPlan:
        if not isinstance(ranks, int) or ranks < 1:
            raise ConfigError(f"ranks must be a positive whole number, not {ranks!r}.")
        return MemoryPlan(self._row(setting, stretches, ranks) for setting in self._settings)

    def room_for(self, stretches: Sequence[Stretch], ranks: int) -> float:
        """About what share of these activations there is room for: 1 if a setting fits, 0 if none ever would."""
        plan, bare = self.plan(stretches, ranks), self.plan(tracing.without_activations(self._model), ranks)
        if plan.best:
            return 1
        return max(
            (self._limits.device - least.device_bytes) / (row.device_bytes - least.device_bytes) if least.fits else 0
            for row, least in zip(plan, bare, strict=True)
        )

    def notes(self, stretches: Sequence[Stretch], ranks: int) -> list[str]:
        """What was assumed of the host, and what is missing if nothing fits."""
        limits = self._limits
        lines = []
        if limits.host is None and math.isinf(limits.machine):
            lines.append("The host's memory was not given, and this system does not tell it, so any amount fits.")
        elif limits.host is None:
            shared = f", shared by the {ranks} GPUs" if ranks > 1 else ""
            lines.append(f"The host's memory is assumed to be this machine's: {format_size(limits.machine)}{shared}.")
        return lines + self._shortfall(stretches, ranks)

    def _shortfall(self, stretches: Sequence[Stretch], ranks: int) -> list[str]:
        """If nothing fits: by how much, and on how many GPUs something would."""
        plan, limits = self.plan(stretches, ranks), self._limits
        if plan.best:
            return []
        allowed = [row for row in plan if row.host_bytes <= limits.host_for(ranks)]
        if allowed:
            least = min(row.device_bytes for row in allowed)
            excess = format_size(least - limits.device)
            lines = [f"Nothing fits. The least is {format_size(least)} on the GPU, {excess} too much."]
        else:
            lines = ["Nothing fits. Every setting needs more memory on the host."]
        if hosts := [row.host_bytes for row in plan if row.device_bytes <= limits.device]:
            lines.append(f"It would fit if each GPU had {math.ceil(min(hosts) / 1e9):,} GB on the host.")
        if count := self.ranks_that_fit(stretches, ranks):
            lines.append(f"It would fit on {count} such GPUs.")
        return lines

    def ranks_that_fit(self, stretches: Sequence[Stretch], ranks: int) -> int | None:
        """The first power of two above `ranks` on which a setting fits."""
        return next((count for count in _MORE_RANKS if count > ranks and self.plan(stretches, count).best), None)

    def _row(self, setting: Setting, stretches: Sequence[Stretch], ranks: int) -> PlannedSetting:
        if setting.streams:
            parts = streamed_parts(self._layout, stretches, ranks)
            host = streamed_host_bytes(self._layout, setting.use, ranks)
        else:
            parts = resident_parts(self._layout, setting.use, stretches, self._accumulate, ranks)
            host = setting.use.host // ranks
        parts["reserve"] = self._limits.reserve
        device = sum(parts.values())
        fits = device <= self._limits.device and host <= self._limits.host_for(ranks)
        return PlannedSetting(dict(setting.options), device, host, fits, setting.gives_up, parts, setting.streams)
