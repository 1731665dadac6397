"""Looks for the smallest change to a job with which some setting fits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from halfstep.integrations.planning.plan import Planner
from halfstep.integrations.planning.pretrained import Job, takes_text
from halfstep.integrations.planning.tracing import Stretch

_SHORTEST = 64


def flags_that_fit(planner: Planner, model: Any, job: Job, stretches: Sequence[Stretch], ranks: int) -> str | None:
    """A smaller batch on these GPUs, or else the leanest batch on more, if that takes fewer than this batch would."""
    if smaller := _job_that_fits(planner, model, job, stretches, ranks):
        return _flags(smaller, job)
    lean = job._replace(size=1, checkpointing=bool(model.supports_gradient_checkpointing))
    if lean == job:
        return None
    lean_stretches, problem = planner.trace(lean.loss)
    count = None if problem else planner.ranks_that_fit(lean_stretches, ranks)
    if count in (None, planner.ranks_that_fit(stretches, ranks)):
        return None
    return f"--gpus {count} {_flags(lean, job)}"


def _job_that_fits(planner: Planner, model: Any, job: Job, stretches: Sequence[Stretch], ranks: int) -> Job | None:
    """Tries what costs only time first. A trace takes seconds, so sizes that are bound to fail are passed over."""
    share = planner.room_for(stretches, ranks)
    while 0 < share < 1:
        if model.supports_gradient_checkpointing and not job.checkpointing:
            job = job._replace(checkpointing=True)
        elif job.size > 1:
            job = job._replace(size=max(int(job.size * share), 1))
        elif takes_text(model) and job.length * share >= _SHORTEST:
            job = job._replace(length=int(job.length * share) // _SHORTEST * _SHORTEST)
        else:
            return None
        stretches, problem = planner.trace(job.loss)
        share = 0 if problem else planner.room_for(stretches, ranks)
    return job if share > 0 else None


def _flags(job: Job, given: Job) -> str:
    flags = {"size": "--batch-size {}", "length": "--sequence-length {}", "checkpointing": "--checkpointing"}
    changed = {name: getattr(job, name) for name in flags if getattr(job, name) != getattr(given, name)}
    return " ".join(flags[name].format(value) for name, value in changed.items())
