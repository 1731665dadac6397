"""The trainer's configs. Hydra imports this package to open `pkg://halfstep.conf`, which registers the groups."""

from halfstep.training import byte_lm, config, schedules, strategies  # noqa: F401
