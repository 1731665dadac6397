"""The processes of a run, and how they share its work."""

from halfstep.training.ranks.group import (
    count,
    failing_together,
    gather,
    gather_on_first,
    is_alone_with,
    is_distributed,
    on_every_rank,
    process_group,
    rank,
    say,
)

__all__ = [
    "count",
    "failing_together",
    "gather",
    "gather_on_first",
    "is_alone_with",
    "is_distributed",
    "on_every_rank",
    "process_group",
    "rank",
    "say",
]
