"""Finds run directories, and reads what the trainer and Hydra left in them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from halfstep.errors import ConfigError
from halfstep.integrations.saving.reading import parse_json, reading, regular_file
from halfstep.training.records.metrics_file import METRICS, read_rows
from halfstep.training.settings.dotted import BOOKKEEPING, defaults_for, flatten
from halfstep.training.settings.limits import check_yaml

Settings = dict[str, Any]

#: Stands among the settings for those that a resumed run changed on its way.
CHANGED = "changed"
_PRECISIONS = {
    ("float32", None): "fp32",
    ("bfloat16", None): "bf16",
    ("float16", None): "fp16",
    ("float32", "bfloat16"): "amp_bf16",
    ("float32", "float16"): "amp_fp16",
}


class ReportError(Exception):
    """A request that cannot be met. The message is for the user."""


@dataclass(frozen=True)
class RecordedRun:
    folder: Path
    name: str
    settings: Settings  # by dotted key, without the seed; empty if Hydra's record is lost
    overridden: tuple[str, ...]  # the keys that its command line gave
    seed: str
    summary: Mapping[str, Any]

    @property
    def status(self) -> str:
        return str(self.summary["status"])

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    def number(self, key: str) -> float | None:
        return finite(self.summary.get(key))

    def steps(self) -> list[dict[str, Any]]:
        return self._metrics()[0]

    def unreadable_lines(self) -> list[int]:
        return self._metrics()[1]

    def _metrics(self) -> tuple[list[dict[str, Any]], list[int]]:
        try:
            return read_rows(regular_file(self.folder / METRICS))
        except (OSError, ConfigError):
            return [], []


def finite(value: Any) -> float | None:
    """None also for a number that is far beyond fp32, whose statistics would overflow."""
    return float(value) if isinstance(value, (int, float)) and abs(value) < 1e100 else None


def find_runs(roots: Sequence[Path]) -> list[RecordedRun]:
    runs: dict[Path, RecordedRun] = {}
    for root in roots:
        if not root.is_dir():
            raise ReportError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}.")
        found = []
        for folder in _folders(root):
            name = folder if len(roots) > 1 or folder == root else folder.relative_to(root)
            if run := _read_run(folder, str(name)):
                found.append(runs.setdefault(folder.resolve(), run))
        if not found:
            raise ReportError(f"{root} holds no run. Give a folder that halfstep-train wrote, or one above it.")
    return list(runs.values())


def _folders(root: Path) -> Iterator[Path]:
    """In the order of their numbers, which is that of a sweep's jobs."""
    seen = set()
    for folder, children, _ in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        visible = [child for child in children if not child.startswith(".")]
        children[:] = sorted(visible, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        yield Path(folder)


def _read_run(folder: Path, name: str) -> RecordedRun | None:
    config = _read_yaml(folder / ".hydra" / "config.yaml")
    ours = isinstance(config, dict) and {"precision", "optimizer", "scaler", "optimization"} <= config.keys()
    try:
        summary = parse_json(regular_file(folder / "summary.json").read_bytes())
        if not {"status", "valid_loss", "bytes_per_param"} <= summary.keys():
            raise ValueError("it lacks status, valid_loss or bytes_per_param")
        if summary["status"] == "finished" and finite(summary["valid_loss"]) is None:
            raise ValueError("it has no validation loss")
    except (OSError, ValueError) as error:
        if not ours:
            return None
        cause = error.strerror if isinstance(error, OSError) else error
        summary = {"status": "unreadable", "reason": f"Cannot read summary.json: {cause}."}
    settings = _settings_of(config) if ours else {}
    if settings and isinstance(summary.get(CHANGED), list):
        settings[CHANGED] = "; ".join(map(str, summary[CHANGED]))
    seed = str(settings.pop("common.seed", ""))
    overrides = _read_yaml(folder / ".hydra" / "overrides.yaml")
    overrides = overrides if isinstance(overrides, list) else []
    keys = tuple(str(override).partition("=")[0].lstrip("+~") for override in overrides)
    return RecordedRun(folder, name, settings, keys, seed, summary)


def _read_yaml(path: Path) -> Any:
    try:
        with reading(path):
            text = regular_file(path).read_text(encoding="utf-8-sig")
            check_yaml(text)
            return OmegaConf.to_container(OmegaConf.create(text), resolve=False)
    except ConfigError:
        return None


def _settings_of(config: dict[str, Any]) -> Settings:
    """Spelt as on the command line: `optimizer` for `optimizer._name`, and `precision` for the two dtypes."""
    values = dict(flatten(config))
    values.update({key: value for key, value in defaults_for(values).items() if key not in values})
    settings = {key.removesuffix("._name"): _plain(value) for key, value in values.items() if key not in BOOKKEEPING}
    dtypes = settings.get("precision.weights"), settings.get("precision.autocast")
    if dtypes in _PRECISIONS:
        settings = {key: value for key, value in settings.items() if not key.startswith("precision.")}
        return {"precision": _PRECISIONS[dtypes], **settings}
    return settings


def _plain(value: Any) -> Any:
    return value if value is None or isinstance(value, (bool, int)) or finite(value) is not None else str(value)
