"""Keeps a run directory's summary and settings true to what ran there, when the directory is used again."""

from __future__ import annotations

import itertools
import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from halfstep.errors import ConfigError
from halfstep.integrations.saving.reading import read_json
from halfstep.training import ranks
from halfstep.training.checkpoint.file import write_atomically
from halfstep.training.records.logs import json_safe
from halfstep.training.records.metrics_file import METRICS

log = logging.getLogger("halfstep")

_SUMMARY = "summary.json"
_SETTINGS = ".hydra"
_EARLIER = ".earlier"  # hidden, so that a report does not count the run twice
_SUMMARY_VERSION = 1


class RunDirectory:
    """An earlier run's records stay as they are until `take_over`. Only rank 0 reads and writes.

    Hydra would write the settings before a job can object, so conf/config.yaml leaves that to this class.
    """

    def __init__(self, path: Path, composed: DictConfig) -> None:
        self.path = path
        self._composed = composed
        self._wrote_settings = False
        earlier = None
        if ranks.rank() == 0:
            with suppress(ConfigError):
                earlier = read_json(path / _SUMMARY).get("status")
        #: How the run that was here before ended, if it trained.
        self.earlier_status: str | None = ranks.gather(None if earlier in ("refused", "validated") else earlier)[0]

    def take_over(self) -> None:
        """Called once this job is sure to train. The result of an earlier one is copied aside first."""
        if ranks.rank() == 0 and self.earlier_status in ("finished", "diverged"):
            folder = next(path for n in itertools.count(1) if not (path := self.path / _EARLIER / str(n)).exists())
            folder.mkdir(parents=True)
            for name in (_SUMMARY, METRICS, _SETTINGS):
                if (source := self.path / name).exists():
                    (shutil.copytree if source.is_dir() else shutil.copy2)(source, folder / name)
            log.info("The records of the run that %s here before are now in %s", self.earlier_status, folder)
        self.earlier_status = None

    def write_summary(self, summary: dict[str, Any]) -> None:
        if ranks.rank() > 0 or self.earlier_status is not None:
            return
        # In this order, a failure between the two cannot leave an old result beside new settings.
        text = json.dumps({"format_version": _SUMMARY_VERSION, **json_safe(summary)}, indent=2)
        _write(self.path / _SUMMARY, text + "\n")
        if not self._wrote_settings:
            (self.path / _SETTINGS).mkdir(exist_ok=True)
            hydra = HydraConfig.instance().cfg
            files = {"config": self._composed, "hydra": hydra, "overrides": HydraConfig.get().overrides.task}
            for name, config in files.items():
                _write(self.path / _SETTINGS / f"{name}.yaml", OmegaConf.to_yaml(config))
            self._wrote_settings = True


def _write(path: Path, text: str) -> None:
    write_atomically(path, lambda stream: stream.write(text.encode()))
