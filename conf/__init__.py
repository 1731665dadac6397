"""The trainer's configs. Hydra imports this package to open `pkg://halfstep.conf`, which registers the groups."""

from halfstep.training import schedules  # noqa: F401
from halfstep.training.ranks import strategies  # noqa: F401
from halfstep.training.settings import config  # noqa: F401
from halfstep.training.tasks import byte_lm, token_lm  # noqa: F401
