import runpy

import pytest
from trainer_runs import DOCS, block


def test_the_tables_of_keys_are_current():
    page = runpy.run_path(str(DOCS / "update_keys.py"))["updated_page"]()
    assert page == (DOCS / "keys.md").read_text(encoding="utf-8"), "Run: python docs/update_keys.py"
    assert "| `task.dim` | `128` | The model's width. At most 65,536 |" in page


def test_the_recipe_trains_with_the_groups_that_it_shows(train, tmp_path):
    (tmp_path / "pretrain.yaml").write_text(block("recipes.md", "yaml"))
    short = ("optimization.max_update=1", "dataset.batch_size=1", "dataset.max_valid_samples=1", "common.device=cpu")
    assert block("recipes.md", "text") in train("--config-dir=.", "--config-name=pretrain", base=short).out


def test_the_yaml_example_trains(train, tmp_path):
    (tmp_path / "mine.yaml").write_text(block("configuration.md", "yaml"))
    settings = train("--config-dir=.", "--config-name=mine").checkpoint["settings"]
    chosen = [settings[key] for key in ("optimizer._name", "optimizer.moments", "precision.weights", "optimization.lr")]
    assert chosen == ["adamw", "int8", "bfloat16", "0.0003"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_task_example_learns(train, tmp_path, precision):
    # Under another name, in case the page's blocks have already run in this process.
    (tmp_path / "my_task.py").write_text(block("tasks.md", "python").replace('"fit_line"', '"example"'))
    settings = ("common.user_dir=my_task.py", "task=example", "optimization.lr=0.2", "optimization.max_update=100")
    assert train(*settings, f"precision={precision}", base=()).summary["valid_loss"] < 1e-3
