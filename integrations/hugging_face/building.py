"""Builds the optimizer from the groups that the trainer, or its subclass, makes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer
from transformers.training_args import OptimizerNames

from halfstep.errors import ConfigError
from halfstep.integrations.casting import Cast
from halfstep.integrations.hugging_face import checks, replicas
from halfstep.integrations.hugging_face.parameters import Parameters
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.temporary import temporarily
from halfstep.integrations.wrappers import unwrap_optimizer
from halfstep.optimizers import Adafactor, FusedOptimizer, Muon
from halfstep.optimizers.common.options import Group
from halfstep.optimizers.common.parameters import parameters_of

_GROUPS_KEYS = ("params", "model", "optimizer_dict")  # under which the Trainer looks for a subclass's groups
_MEMBER_KEYS = ("params", "param_names")


class BuildsOptimizer(Trainer):
    lr_scheduler: Any
    halfstep_setup: Setup

    def get_optimizer_cls_and_kwargs(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:  # type: ignore[override]
        with _asking_for_stock_class(self):
            cls, asked = super().get_optimizer_cls_and_kwargs(*arguments, **keywords)
        trainer = self

        class Fused(torch.optim.Optimizer):  # the Trainer gives its groups only to a subclass of this
            def __new__(cls, params: Any, **asked: Any) -> Any:
                return _build(trainer, params, asked)

        choice = self.halfstep_setup.choice
        if cls is choice.stock_class:
            return Fused, asked
        if not choice.is_named:
            raise ConfigError(
                f"{type(self).__name__}.get_optimizer_cls_and_kwargs asks for {getattr(cls, '__name__', cls)}, and not "
                "for the rule that optim names. To replace it, name one of halfstep's, as with optimizer='adamw'."
            )
        # The arguments of another class may mean something else.
        return Fused, {key: asked[key] for key in _GROUPS_KEYS if key in asked}

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        checks.check_arguments(self, self.halfstep_setup, Cast({}))
        is_new = self.optimizer is None
        with _asking_for_stock_class(self):
            super().create_optimizer(*arguments, **keywords)
        if not isinstance(unwrap_optimizer(self.optimizer), FusedOptimizer):
            self.optimizer = _in_place_of(self, self.optimizer)
        if is_new:
            replicas.share_first_weights(self)
        return self.optimizer

    def create_scheduler(self, *arguments: Any, **keywords: Any) -> Any:
        optimizer = unwrap_optimizer(self.optimizer)
        if self.lr_scheduler is None and isinstance(optimizer, Adafactor) and optimizer.defaults["relative_step"]:
            self.lr_scheduler = _OwnRate(optimizer)
            self._created_lr_scheduler = True  # as the Trainer marks a schedule that the next `train()` makes anew
        return super().create_scheduler(*arguments, **keywords)


class _OwnRate(LRScheduler):
    """Shows the rate that Adafactor has chosen to the Trainer's log."""

    optimizer: Any

    def get_lr(self) -> list[Any]:
        return [self.optimizer.last_rate(group) for group in self.optimizer.param_groups]


def _asking_for_stock_class(trainer: Any) -> AbstractContextManager[None]:
    """So that `optim="adamw_8bit"` needs no bitsandbytes."""
    return temporarily(trainer.args, "optim", OptimizerNames(trainer.halfstep_setup.choice.stock_optim))


def _in_place_of(trainer: Any, stock: Any) -> FusedOptimizer:
    """For a subclass that builds the stock class without asking `self.get_optimizer_cls_and_kwargs`."""
    trainer.optimizer = None
    is_scheduled = getattr(trainer.lr_scheduler, "optimizer", None) is stock
    if type(stock) is not trainer.halfstep_setup.choice.stock_class or is_scheduled:
        raise ConfigError(
            f"{type(trainer).__name__}.create_optimizer builds a {type(stock).__name__} that halfstep cannot replace. "
            "Have it take the class and its arguments from self.get_optimizer_cls_and_kwargs(self.args, self.model)."
        )
    groups = [
        {key: value for key, value in group.items() if key not in stock.defaults or value != stock.defaults[key]}
        for group in stock.param_groups
    ]
    return _build(trainer, groups, stock.defaults)


def _build(trainer: Any, params: Iterable[Any], asked: Mapping[str, Any]) -> FusedOptimizer:
    setup, names = trainer.halfstep_setup, Parameters(trainer, trainer.model)
    cls: Any = setup.optimizer_class
    given = list(params)
    groups = [_listed(group) for group in (given if given and isinstance(given[0], dict) else [{"params": given}])]
    named: dict[int, Group] = {}
    for pattern, own in setup.groups.items():
        matches = names.matching(pattern, "groups") & set(map(id, parameters_of(groups)))
        if not matches:
            raise ConfigError(f"groups has {pattern!r}, which names only parameters that are not trained.")
        named |= {key: {**named.get(key, {}), **own} for key in matches}
    # `train()` turns the gradients mode on, once FSDP2 has replaced the parameters.
    if issubclass(cls, Muon):
        keywords = {**setup.keywords(trainer.args, asked), "gradients": "native"}
        return _build_muon(trainer, groups, named, names, keywords)
    keywords = setup.keywords(trainer.args, {"weight_decay": setup.choice.weight_decay, **asked})
    return cls(_divided(groups, lambda param: named.get(id(param), {})), **{**keywords, "gradients": "native"})


def _build_muon(
    trainer: Any, groups: list[Group], named: dict[int, Group], names: Parameters, keywords: dict[str, Any]
) -> FusedOptimizer:
    """Muon must see the layers to make its own groups. They are then divided by whatever else was asked for."""
    cls, args = trainer.halfstep_setup.optimizer_class, trainer.args
    decays = set(Trainer.get_decay_parameter_names(trainer, trainer.model))
    model_names = {id(param): name for name, param in trainer.model.named_parameters()}
    own: dict[int, Group] = {}
    for group in groups:
        for param in group["params"]:
            usual = {"lr": keywords["lr"]}
            if id(param) in model_names:  # Muon's rule for the decay replaces the Trainer's, but not a subclass's
                usual["weight_decay"] = args.weight_decay if model_names[id(param)] in decays else 0
            unusual = {
                key: value for key, value in group.items() if key not in _MEMBER_KEYS and value != usual.get(key)
            }
            own[id(param)] = {**unusual, **named.get(id(param), {})}
    muon = cls(trainer.model, **keywords)
    if own.keys() == set(map(id, parameters_of(muon.param_groups))) and not any(own.values()):
        return muon
    outside = [param for param in parameters_of(groups) if not names.in_model(param)]
    outside_names = [[*names.names_of(param), f"extra.{index}"][0] for index, param in enumerate(outside)]
    ours = [
        *muon.param_groups,
        *[{"params": outside, "param_names": outside_names, "algorithm": "adamw"}] * bool(outside),
    ]
    keywords = {name: value for name, value in keywords.items() if name not in ("adamw", "split")}
    divided = _divided(ours, lambda param: own.get(id(param)))
    return cls(divided, **{**keywords, "adjust_lr_fn": muon.defaults["adjust_lr_fn"]})


def _listed(group: Group) -> Group:
    members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    if members and isinstance(members[0], tuple):
        return {**group, "params": [param for _, param in members], "param_names": [name for name, _ in members]}
    return {**group, "params": members}


def _divided(groups: list[Group], options_of: Callable[[nn.Parameter], Group | None]) -> list[Group]:
    """Each group cut into parts whose parameters have equal options. One whose options are None is left out."""
    divided = []
    for group in groups:
        wanted = list(map(options_of, group["params"]))
        kinds: list[Group] = [] if wanted else [{}]  # an empty group stays, because checkpoints count them
        for options in wanted:
            if options is not None and options not in kinds:
                kinds.append(options)
        for kind in kinds:
            members = {
                key: [member for member, options in zip(group[key], wanted, strict=True) if options == kind]
                for key in _MEMBER_KEYS
                if key in group
            }
            divided.append({**group, **kind, **members})
    return divided
