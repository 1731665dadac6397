"""The optimizer: its arguments, its groups and its state."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from typing_extensions import Unpack

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.rule import Rule
from halfstep.ops.step.phases import Stages
from halfstep.ops.step.slot import Slot
from halfstep.optimizers.adamw import adamw_rule
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.cautious import cautious_defaults, is_cautious
from halfstep.optimizers.common.keywords import Betas, FusedOptions, describe_options
from halfstep.optimizers.common.options import Group, parse_flag, parse_in_range, parse_option
from halfstep.optimizers.muon import batches, grouping, saved_split, torch_state
from halfstep.optimizers.muon.matrices import Split, parse_options, treatment_of
from halfstep.optimizers.muon.rule import muon_rule
from halfstep.optimizers.registration import FusedConfig, register_optimizer
from halfstep.torch_compat import is_flat_shard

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
    adamw_lr: float | None = None
    see_through: bool = True
    cautious_decay: bool = False
    row_beta: float | None = None


@register_optimizer("muon", dataclass=MuonConfig)
@describe_options
class Muon(FusedOptimizer):
    """One optimizer for a whole model: Muon for its hidden matrices, and AdamW for everything else.

        B <- momentum B + (1 - momentum) g        p <- p (1 - lr wd) - lr s orthogonalised(B)

    `params` is best the model itself; `describe()` shows what goes where. Parameters, named or not, and groups work
    too. A group can choose with "algorithm", which is "muon" or "adamw", or with "use_muon". The arguments up to
    `adjust_lr_fn` are those of `torch.optim.Muon`. `adjust_lr_fn` sets s, and defaults to "match_rms_adamw" if the
    parameters had to be divided.

    `ns_coefficients="polar_express"` orthogonalises more closely in the same five steps. `row_beta` makes it NorMuon,
    which evens out each matrix's rows by a running mean of their squares. `cautious_decay` decays only the weights
    that the update moves toward zero, under both algorithms.

    `adamw_lr`, `betas` and `adam_eps` are AdamW's. Without `adamw_lr`, or in a group with its own "lr", both algorithms
    have one rate. `adamw` names more parameters for AdamW, with patterns such as "*.router".
    `see_through=False` ignores which layer a parametrization or an adapter belongs to, as earlier releases did.
    `split` cuts fused weights into their matrices: `{"*.qkv": 3}`, or `{"*.qkv": (4096, 1024, 1024)}` by rows.
    `matmul_dtype` is "bf16", "fp32", or "auto" for bf16 where that is fast. `replicas` is a process group whose
    ranks have equal weights and gradients, as under DDP, and may therefore share the matrix products.
    """

    built_options = (*FusedOptimizer.built_options, "matmul_dtype")
    # Defaults on the class, for the pickles of releases that lack them.
    replicas: dist.ProcessGroup | None = None
    _adamw_lr: float | Tensor | None = None
    _see_through = True
    _split_is_new = False

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Literal["polar_express"] = _COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        *,
        cautious_decay: bool = False,
        row_beta: float | None = None,
        adamw_lr: float | Tensor | None = None,
        betas: Betas = (0.9, 0.999),
        adam_eps: float = 1e-8,
        adamw: str | Iterable[str] = (),
        split: Split | Mapping[str, Split] | None = None,
        see_through: bool = True,
        matmul_dtype: Literal["auto", "bf16", "fp32"] | torch.dtype = "auto",
        replicas: dist.ProcessGroup | None = None,
        **options: Unpack[FusedOptions],
    ) -> None:
        self._adam_eps, self.replicas = parse_in_range("adam_eps", adam_eps, limit=math.inf), replicas
        self._adamw_lr, self._see_through = adamw_lr, parse_flag("see_through", see_through)
        splits = split if isinstance(split, Mapping) else {}
        groups, divided, self._split_is_new = grouping.divide(params, adamw, splits, self._see_through)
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
            "split": 1 if split is None or isinstance(split, Mapping) else split,
            "split_dim": 0,
            "flatten": False,
            "matmul_dtype": matmul_dtype,
            **cautious_defaults(cautious_decay),
            **({} if row_beta is None else {"row_beta": row_beta}),
        }
        super().__init__(groups, {**defaults, **parse_options(defaults)}, **options)

    def add_param_group(self, param_group: Group) -> None:
        """A group without an "algorithm" is divided, and so may become several."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        count = len(self.param_groups)
        try:
            division = grouping.divide([param_group], see_through=self._see_through)
            self._split_is_new |= division.is_new
            for group in division.groups:
                self._complete(group)
                super().add_param_group(group)
        except ValueError:
            del self.param_groups[count:]
            raise

    def rule(self, group: Group) -> Rule:
        if group["algorithm"] == "adamw":
            return adamw_rule(group.get("amsgrad", False), group.get("maximize", False), is_cautious(group))
        if group["algorithm"] != "muon":
            raise ConfigError(describe_unknown("algorithm", group["algorithm"], ("muon", "adamw")))
        row_state = treatment_of(group).row_state if "row_beta" in group else ()
        return muon_rule(group["matmul_dtype"], is_cautious(group), row_state)

    def describe(self) -> str:
        """A table of the parameters: which algorithm each gets, and which matrices Muon sees in it."""
        return grouping.describe(self.param_groups)

    def adopt_saved_split(self, state_dict: Mapping[str, Any]) -> None:
        """Regroups the parameters as in a state dict of an earlier release. `load_state_dict` calls this.

        Those releases gave some parametrized and adapted layers another algorithm, and ignored "use_muon".
        """
        if self._split_is_new and (groups := saved_split.regrouped(self.param_groups, state_dict)):
            warnings.warn(
                "This state divides the parameters between Muon and AdamW in another way than this optimizer, so "
                f"its {len(groups)} groups replace the {len(self.param_groups)} that were built; see describe(). Build "
                "any scheduler after loading, or pass see_through=False for the split of earlier releases.",
                stacklevel=2,
            )
            self._replace_groups(groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        built = list(self.param_groups)
        try:
            self.adopt_saved_split(state_dict)
            super().load_state_dict(state_dict)
        except Exception:
            if list(map(id, built)) != list(map(id, self.param_groups)):
                self._replace_groups(built)
            raise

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

    def scratch_bytes(self) -> int:
        """The most that a step allocates for its matrix products, and frees again, besides the buffers of ranks."""
        return max(
            (batches.scratch_bytes(group) for group in self.param_groups if group["algorithm"] == "muon"), default=0
        )

    def _replace_groups(self, groups: list[Group]) -> None:
        self.param_groups[:] = groups  # in place, because wrappers hold on to the list
        self.gradients = self.gradients  # its hooks and buckets were made for the old groups

    def _complete(self, group: Group) -> None:
        adam_eps = group.pop("adam_eps", self._adam_eps)
        if (adamw_lr := group.pop("adamw_lr", None if "lr" in group else self._adamw_lr)) is not None:
            adamw_lr = _parse_rate("adamw_lr", adamw_lr)
        if group["algorithm"] == "adamw":
            group.setdefault("eps", adam_eps)
            if adamw_lr is not None:
                group["lr"] = adamw_lr
        group.update(parse_options({**self.defaults, **group}))
        for name, param in grouping.members_of(group):
            if is_flat_shard(param):
                raise ConfigError(
                    "FullyShardedDataParallel flattens the matrices that Muon needs. Use FSDP2 "
                    "(torch.distributed.fsdp.fully_shard)."
                )
            if group["algorithm"] == "muon" and isinstance(param, Tensor) and not is_lazy(param):
                treatment_of({**self.defaults, **group}).check(param.shape, name)


def _parse_rate(name: str, value: Any) -> float | Tensor:
    return value if isinstance(value, Tensor) else parse_in_range(name, value, limit=math.inf)
