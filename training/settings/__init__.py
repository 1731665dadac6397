"""A run's settings: their schema, the command line and YAML files that give them, and their changes."""

from halfstep.training.settings.dotted import (
    BOOKKEEPING,
    EXECUTION,
    GROUPS_PREFIX,
    REGISTRIES,
    as_text,
    changes_between,
    defaults_for,
    flatten,
    plain_sections,
)

__all__ = [
    "BOOKKEEPING",
    "EXECUTION",
    "GROUPS_PREFIX",
    "REGISTRIES",
    "as_text",
    "changes_between",
    "defaults_for",
    "flatten",
    "plain_sections",
]
