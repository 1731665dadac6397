"""Which samples each rank sees at each step."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from halfstep.errors import ConfigError
from halfstep.torch_compat import tree_map_only
from halfstep.training.loop.shuffling import ComputedOrder
from halfstep.training.settings.config import DatasetConfig
from halfstep.training.tasks import Samples, Task


class Batches:
    """Training samples form one endless stream, shuffled anew each epoch, that depends on the seed alone.

    A position in that stream is therefore all there is to save, and any number of ranks can share it.
    """

    def __init__(self, task: Task, config: DatasetConfig, seed: int, device: torch.device) -> None:
        self.train_samples, self.valid_samples = task.load_data()
        for name, samples in (("training", self.train_samples), ("held-out", self.valid_samples)):
            if isinstance(samples, IterableDataset) or not (
                isinstance(samples, Sized) and hasattr(samples, "__getitem__")
            ):
                raise ConfigError(
                    f"The {name} samples of the task {type(task).__name__} are a {type(samples).__name__}, which "
                    "cannot be indexed. The trainer shuffles, splits between ranks and resumes by index, so it needs "
                    "__len__ and __getitem__, not an IterableDataset. For a corpus larger than memory, write its "
                    "tokens to files and use task=token_lm."
                )
            if len(samples) == 0:
                raise ConfigError(f"The task {type(task).__name__} has no {name} samples.")
        self._task = task
        self._config = config
        self._seed = seed
        self._device = device
        self._epoch = -1
        self._order: np.ndarray | ComputedOrder = np.empty(0, dtype=np.int64)

    def train(self, position: int) -> Any:
        """The batch that starts at `position` in the stream."""
        positions = range(position, position + self._config.batch_size)
        return self._load(self.train_samples, [self._index_at(each) for each in positions])

    def valid(self, rank: int, ranks: int) -> Iterator[tuple[Any, int]]:
        """This rank's held-out batches, each with its weight. Every rank gets as many, as sharded models require."""
        total, size = len(self.valid_samples), self._config.batch_size
        count = min(total, self._config.max_valid_samples)
        spread = [index * total // count for index in range(count)]
        for start in range(0, count, size * ranks):
            indices = spread[start + rank * size : start + (rank + 1) * size]
            yield self._load(self.valid_samples, indices or spread[:1]), len(indices)

    def _index_at(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.train_samples))
        if epoch != self._epoch:
            self._epoch = epoch
            if self._task.shuffles_without_memory:
                self._order = ComputedOrder(len(self.train_samples), self._seed, epoch)
            else:
                self._order = np.random.default_rng([self._seed, epoch]).permutation(len(self.train_samples))
        return int(self._order[offset])

    def _load(self, samples: Samples, indices: list[int]) -> Any:
        batch = self._task.collate([samples[index] for index in indices])
        # CUDA stages the batch before it returns. MPS would read it later, when its memory has been reused.
        non_blocking = self._device.type == "cuda"
        if hasattr(batch, "to"):  # a tensor, or a tokenizer's BatchEncoding
            return batch.to(self._device, non_blocking=non_blocking)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device, non_blocking=non_blocking), batch)
