"""The optimizer: its arguments, its groups and its state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.rule import Rule
from halfstep.ops.step.phases import Stages
from halfstep.ops.step.slot import Slot
from halfstep.optimizers.adamw import adamw_rule
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.keywords import Backend, Betas, Gradients, Moments, Rounding, Weights, describe_options
from halfstep.optimizers.common.options import Group, parse_flag, parse_in_range, parse_option
from halfstep.optimizers.muon import batches, grouping, torch_state
from halfstep.optimizers.muon.matrices import Split, parse_options, treatment_of
from halfstep.optimizers.muon.rule import muon_rule
from halfstep.optimizers.registration import FusedConfig, register_optimizer

Algorithm = Literal["muon", "adamw"]
_COEFFICIENTS = (3.4445, -4.775, 2.0315)


@dataclass
class MuonConfig(FusedConfig):
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: Any = _COEFFICIENTS
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    betas: Any = (0.9, 0.999)
    adam_eps: float = 1e-8
    adamw: list[str] = field(default_factory=list)
    split: Any = None
    matmul_dtype: str = "auto"


@register_optimizer("muon", dataclass=MuonConfig)
@describe_options
class Muon(FusedOptimizer):
    """One optimizer for a whole model: Muon for its hidden matrices, and AdamW for everything else.

        B <- momentum B + (1 - momentum) g        p <- p (1 - lr wd) - lr s orthogonalised(B)

    `params` is best the model itself; `describe()` shows what goes where. Parameters, named or not, and groups work
    too, and a group's "algorithm", "muon" or "adamw", settles the matter. The arguments up to `adjust_lr_fn` are those
    of `torch.optim.Muon`. That one sets s, and defaults to "match_rms_adamw" if the parameters had to be divided.

    `betas` and `adam_eps` are AdamW's. `adamw` names more parameters for it, with patterns such as "*.router".
    `split` cuts fused weights into their matrices: `{"*.qkv": 3}`, or `{"*.qkv": (4096, 1024, 1024)}` by rows.
    `matmul_dtype` is "bf16", "fp32", or "auto" for bf16 where that is fast. `replicas` is a process group whose
    ranks have equal weights and gradients, as under DDP, and may therefore share the matrix products.
    """

    built_options = (*FusedOptimizer.built_options, "matmul_dtype")
    replicas: dist.ProcessGroup | None = None

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = _COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        *,
        betas: Betas = (0.9, 0.999),
        adam_eps: float = 1e-8,
        adamw: str | Iterable[str] = (),
        split: Split | Mapping[str, Split] | None = None,
        matmul_dtype: Literal["auto", "bf16", "fp32"] | torch.dtype = "auto",
        replicas: dist.ProcessGroup | None = None,
        moments: Moments = "fp32",
        weights: Weights = "auto",
        rounding: Rounding = "stochastic",
        backend: Backend = "auto",
        max_grad_norm: float | None = None,
        seed: int = 0,
        gradients: Gradients = "native",
        ema_decay: float | None = None,
        **unknown: Any,
    ) -> None:
        self._adam_eps, self.replicas = parse_in_range("adam_eps", adam_eps, limit=float("inf")), replicas
        by_name = isinstance(split, Mapping)
        groups, divided = grouping.divide(params, adamw, split if isinstance(split, Mapping) else {})
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": parse_flag("nesterov", nesterov),
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn or ("match_rms_adamw" if divided else "original"),
            "betas": parse_option("betas", betas, (0.9, 0.999)),
            "algorithm": "muon",
            "split": 1 if by_name or split is None else split,
            "split_dim": 0,
            "flatten": False,
            "matmul_dtype": matmul_dtype,
        }
        if divided and callers.inside_zero():
            raise ConfigError("Under ZeroRedundancyOptimizer, give each of Muon's groups its 'algorithm'.")
        super().__init__(
            groups,
            {**defaults, **parse_options(defaults)},
            moments=moments,
            weights=weights,
            rounding=rounding,
            backend=backend,
            max_grad_norm=max_grad_norm,
            seed=seed,
            gradients=gradients,
            ema_decay=ema_decay,
            **unknown,
        )

    def add_param_group(self, param_group: Group) -> None:
        """A group without an "algorithm" is divided, and so may become several."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        count = len(self.param_groups)
        try:
            for group in grouping.divide([param_group])[0]:
                self._complete(group)
                super().add_param_group(group)
        except ValueError:
            del self.param_groups[count:]
            raise

    def rule(self, group: Group) -> Rule:
        if group["algorithm"] == "adamw":
            return adamw_rule(group.get("amsgrad", False), group.get("maximize", False))
        if group["algorithm"] != "muon":
            raise ConfigError(describe_unknown("algorithm", group["algorithm"], ("muon", "adamw")))
        return muon_rule(group["matmul_dtype"])

    def describe(self) -> str:
        """A table of the parameters: which algorithm each gets, and which matrices Muon sees in it."""
        return grouping.describe(self.param_groups)

    def export_state_dict(self, algorithm: Algorithm | None = None) -> dict[str, Any]:
        """The state in fp32: that of one `algorithm`'s groups, as `torch.optim.Muon` or `AdamW` loads it, or all."""
        exported = super().export_state_dict()
        return exported if algorithm is None else torch_state.part_of(exported, algorithm)

    def load_torch_states(self, muon: Mapping[str, Any], adamw: Mapping[str, Any]) -> None:
        """Takes over from a `torch.optim.Muon` and a `torch.optim.AdamW` that trained the model together."""
        self.load_state_dict(torch_state.joined(self.param_groups, {"muon": muon, "adamw": adamw}))

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied. Without it each replica does all the work, with the same result.
        return {**super().__getstate__(), "replicas": None}

    def check_group(self, group: Group) -> None:
        if group["algorithm"] == "muon":
            treatment = treatment_of(group)
            for shape in {param.shape for param in group["params"] if not is_lazy(param)}:
                treatment.check(shape)

    def transform_directions(self, slots: list[Slot], stages: Stages) -> None:
        batches.orthogonalise_all(slots, stages, self.param_groups, self.replicas)

    def _complete(self, group: Group) -> None:
        adam_eps = group.pop("adam_eps", self._adam_eps)
        if group["algorithm"] == "adamw":
            group.setdefault("eps", adam_eps)
        group.update(parse_options({**self.defaults, **group}))
        for name, param in grouping.members_of(group):
            if hasattr(param, "_fsdp_flattened"):
                raise ConfigError(
                    "FullyShardedDataParallel flattens the matrices that Muon needs. Use FSDP2 "
                    "(torch.distributed.fsdp.fully_shard)."
                )
            if group["algorithm"] == "muon" and isinstance(param, Tensor) and not is_lazy(param):
                treatment_of({**self.defaults, **group}).check(param.shape, name)
