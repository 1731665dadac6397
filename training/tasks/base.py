"""What the trainer needs to know about a model and its data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch.utils.data import default_collate

from halfstep.errors import ConfigError
from halfstep.integrations.streaming.units import members_of
from halfstep.registry import ClassT, Config, Registry


class Samples(Protocol):
    """A list, a tensor or a map-style torch Dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass
class TaskConfig(Config):
    """Base of a task's config. Its fields become the keywords of the task's constructor."""


class Task(ABC):
    """A model, its data and its loss. The trainer shuffles, batches, splits between ranks, casts and moves."""

    #: Config keys that change the model but none of its shapes. A checkpoint with other values is refused.
    model_keys: ClassVar[tuple[str, ...]] = ()
    #: Patterns such as "*.router.weight" for the parameters that stay in fp32 in a 16-bit model, as batch norms do.
    keep_in_fp32: tuple[str, ...] = ()
    #: Shuffles with a formula, which takes no memory, in place of a list that takes 8 bytes for each sample.
    shuffles_without_memory: ClassVar[bool] = False

    @abstractmethod
    def build_model(self) -> torch.nn.Module:
        """The model in fp32. torch's generator has just been seeded."""

    @abstractmethod
    def load_data(self) -> tuple[Samples, Samples]:
        """The training samples and the held-out ones."""

    @abstractmethod
    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        """The mean loss of a batch. `model` may be wrapped, so call it rather than its parts."""

    def collate(self, samples: list[Any]) -> Any:
        """One batch: a tensor, or lists, tuples and dicts of tensors."""
        return default_collate(samples)

    def layers(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        """The units of sharding and of activation checkpointing: by default, those in the outermost ModuleLists."""
        return list(dict.fromkeys(members_of(model, (torch.nn.ModuleList,))))

    def initial_weights(self, model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        """Define this beside `build_model` for a model that is too large for a rank's host memory.

        `build_model` then runs on the meta device, and this yields the name and the whole fp32 value of each
        parameter and buffer, one at a time. `model` gives their names and shapes.
        """
        raise NotImplementedError


def has_initial_weights(task: Task) -> bool:
    """Whether the task has `initial_weights`, and no subclass has replaced the model that it was written for."""
    definer = next(cls for cls in type(task).__mro__ if {"build_model", "initial_weights"} & vars(cls).keys())
    return "initial_weights" in vars(definer)


TASKS: Registry[TaskConfig] = Registry("task", TaskConfig)


def register_task(name: str, dataclass: type[TaskConfig] | None = None) -> Callable[[ClassT], ClassT]:
    """A class decorator that offers a `Task` to the trainer as `task=name`."""

    def decorate(cls: ClassT) -> ClassT:
        if not issubclass(cls, Task):
            raise ConfigError(f"{cls.__qualname__}, registered as task {name!r}, must extend halfstep.Task.")
        TASKS.register(name, dataclass)(cls)
        return cls

    return decorate
