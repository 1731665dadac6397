"""Lets the processes that torchrun started exchange values and errors. All of it works in one process too."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from halfstep.errors import ConfigError
from halfstep.ops.errors import KernelError

T = TypeVar("T")
ErrorT = TypeVar("ErrorT", bound=BaseException)

_SECONDS_FOR_GLOO = 0.25


@contextmanager
def process_group() -> Iterator[None]:
    """Joins torchrun's ranks, once for all the jobs of a sweep. Without torchrun it does nothing."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ or is_distributed():
        yield
        return
    # Host-side agreements always travel by gloo, so that they never wait for a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo")
    try:
        yield
        # Not after an error: under NCCL this waits for the other ranks, and the error would never be printed.
        dist.destroy_process_group()
    finally:
        # A thread of gloo frees the last collective's tensors, and nothing can wait for it. If it asks for the GIL
        # only once Python is exiting, the process aborts.
        time.sleep(_SECONDS_FOR_GLOO)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def gather_on_first(value: T) -> list[T]:
    """Every rank's value on rank 0, and nothing on the others."""
    values = [value] * count() if rank() == 0 else []
    if count() > 1:
        dist.gather_object(value, values or None)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Raises on all ranks a refusal or file error that any one met, so that none is left waiting for it.

    The block must hold no collective.
    """
    failure: Exception | None = None
    try:
        yield
    except (ConfigError, KernelError, OSError) as error:
        failure = error
    failures = gather(failure)
    for number, reported in enumerate(failures):
        if reported is not None:
            if None in failures and not isinstance(reported, OSError):
                reported = ConfigError(f"On rank {number}: {reported}")
            raise on_every_rank(reported)


def on_every_rank(error: ErrorT) -> ErrorT:
    """Marks an error that all ranks raise at the same point, after which they can go on together."""
    vars(error)["_on_every_rank"] = True
    return error


def is_alone_with(error: BaseException) -> bool:
    """Whether other ranks may be waiting for this one, unaware of the error."""
    return count() > 1 and "_on_every_rank" not in vars(error)


def say(message: str) -> None:
    """Prints an error at once from this rank, which may be the only one that knows of it."""
    own = os.environ.get("RANK", "0")
    print(message if own == "0" else f"[rank {own}] {message}", file=sys.stderr, flush=True)
