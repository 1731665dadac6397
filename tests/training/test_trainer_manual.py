import dataclasses
import re

import pytest
from trainer_runs import TRAIN_PY

from halfstep.optimizers import FusedConfig
from halfstep.training.config import RunConfig
from halfstep.training.schedules import SCHEDULES
from halfstep.training.strategies import STRATEGIES
from halfstep.training.tasks.byte_lm import ByteLMConfig

PAGE = (TRAIN_PY.parent / "docs/configuration.md").read_text(encoding="utf-8")


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_reference_has_every_key():
    sections = [(name, value) for name, value in vars(RunConfig()).items() if dataclasses.is_dataclass(value)]
    sections += [("task", ByteLMConfig), ("optimizer", FusedConfig)]
    sections += [(each.group, each[name].dataclass) for each in (SCHEDULES, STRATEGIES) for name in each.names()]
    keys = {f"{name}.{field.name}" for name, schema in sections for field in dataclasses.fields(schema)}
    assert [key for key in keys if "._" not in key and f"`{key}`" not in PAGE] == []


def test_the_yaml_example_trains(train, tmp_path):
    (tmp_path / "mine.yaml").write_text(block("yaml"))
    settings = train("--config-dir=.", "--config-name=mine").checkpoint["settings"]
    chosen = [settings[key] for key in ("optimizer._name", "optimizer.moments", "precision.weights", "optimization.lr")]
    assert chosen == ["adamw", "int8", "bfloat16", "0.0003"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_task_example_learns(train, tmp_path, precision):
    # Under another name, in case the page's blocks have already run in this process.
    (tmp_path / "my_task.py").write_text(block("python").replace('"fit_line"', '"example"'))
    settings = ("common.user_dir=my_task.py", "task=example", "optimization.lr=0.2", "optimization.max_update=100")
    assert train(*settings, f"precision={precision}", base=()).summary["valid_loss"] < 1e-3
