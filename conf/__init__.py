"""The trainer's configs. Hydra imports this package to open `pkg://halfstep.conf`, which puts them in its store."""

from hydra.core.config_store import ConfigStore

from halfstep.training.settings.config import RunConfig
from halfstep.training.settings.dotted import REGISTRIES
from halfstep.training.tasks import byte_lm, token_lm  # noqa: F401  (they register themselves)

ConfigStore.instance().store(name="halfstep_run", node=RunConfig)
for _registry in REGISTRIES:
    _registry.offer_to_hydra()
