import subprocess
import sys

import pytest
import torch
from trainer_runs import USER_DIR, child_environment

import halfstep
from halfstep.training.checkpoint.export import weights_of
from halfstep.training.checkpoint.store import Checkpoint

SGD = """
import halfstep, torch
halfstep.register_optimizer({name!r})(torch.optim.SGD)
"""


def install(tmp_path, source):
    """A distribution as pip would leave it."""
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[halfstep.plugins]\nacme = acme_optimizers\n")
    (tmp_path / "acme_optimizers.py").write_text(source)
    sys.path.insert(0, str(tmp_path))


def test_an_entry_point_registers_for_python_and_for_the_trainer(train, tmp_path):
    install(tmp_path, SGD.format(name="acme"))
    halfstep.load_plugins()
    halfstep.load_plugins()
    assert isinstance(halfstep.build_optimizer("acme", [torch.ones(1)], lr=0.1), torch.optim.SGD)
    assert train("optimizer=acme").checkpoint["requires"]["optimizer"] == "SGD with master weights"


@pytest.mark.parametrize("layout", ["package", "file", "folder"])
def test_user_dir_takes_a_package_a_file_or_a_folder(train, tmp_path, layout):
    folder = tmp_path / "mes modèles" / "my-code"
    folder.mkdir(parents=True)
    (folder / "my_rules.py").write_text(SGD.format(name="mine"))
    (folder / "setup.py").write_text("raise SystemExit('not a plugin')")
    if layout == "package":
        (folder / "__init__.py").write_text("from . import my_rules")
    path = folder / "my_rules.py" if layout == "file" else folder
    assert train(f"common.user_dir={path.relative_to(tmp_path)}", "optimizer=mine").summary["updates"] == 6


def test_plugins_show_in_help(train):
    groups = dict(
        line.split(": ", 1)
        for line in train("--help", USER_DIR).out.split("== Config ==")[0].splitlines()
        if ": " in line
    )
    assert "stock_adamw" in groups["optimizer"] and "counting" in groups["scaler"] and "line" in groups["task"]


def test_a_downstream_task_optimizer_and_scaler_compose_and_sweep(train):
    settings = ("task=line", "task.slope=2,-3", "optimizer=bare_sgd", "scaler=counting", "scaler.init_scale=8")
    sweep = train("-m", USER_DIR, *settings, "optimization.lr=1", "optimization.max_update=40", base=())
    for number, slope in enumerate([2, -3]):
        job = sweep.job(number)
        assert job.column("loss_scale")[:3] == [8, 9, 10]
        assert job.checkpoint["model"]["weight"].item() == pytest.approx(slope, abs=1e-3)
        assert job.checkpoint["model"]["bias"].item() == 0


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        ("\nimport no_such_module", ["acme_optimizers.py:2", "no_such_module"]),
        ("def broken(:", ["SyntaxError"]),
        (SGD.format(name="twice") * 2, ["'twice'", "already has that name"]),
        ("import halfstep\nhalfstep.register_task('t')(dict)", ["must extend halfstep.Task"]),
    ],
    ids=["import", "syntax", "duplicate", "not a task"],
)
def test_a_broken_plugin_is_named(train, tmp_path, source, causes):
    install(tmp_path, source)
    message = train(code=1).err
    for words in ["The plugin 'acme' (acme_optimizers) failed to load", *causes]:
        assert words in message


def test_a_user_dir_cannot_hide_behind_another_module(train, tmp_path):
    (tmp_path / "json.py").write_text(SGD.format(name="mine"))
    assert "has the name of another module" in train("common.user_dir=json.py", code=1).err


def test_a_plugins_own_lr_field_is_not_silently_ignored(train, tmp_path):
    (tmp_path / "with_lr.py").write_text(
        "import dataclasses, halfstep, torch\n"
        "@dataclasses.dataclass\n"
        "class Config(halfstep.OptimizerConfig):\n"
        "    lr: float = 7.0\n"
        "halfstep.register_optimizer('sgd', Config)(torch.optim.SGD)\n"
    )
    settings = ("common.user_dir=with_lr.py", "optimizer=sgd")
    assert train(*settings, "optimization.lr=0.25").rows[1]["lr"] == 0.25
    assert "optimization.lr" in train(*settings, "optimizer.lr=0.5", code=1).err


APP = """
import sys, hydra, torch, halfstep

assert "halfstep.training.loop" not in sys.modules

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    optimizer = halfstep.build_optimizer(config.optimizer, [torch.ones(1, requires_grad=True)], lr=config.lr)
    scaler = halfstep.build_scaler(config.scaler)
    print(type(optimizer).__name__, optimizer.defaults["eps"], scaler.get_scale(), config.precision.weights)

main()
"""
APP_CONFIG = """
defaults: [{optimizer: adam}, {scaler: none}, {lr_scheduler: cosine}, {precision: fp32}, _self_]
hydra: {searchpath: ["pkg://halfstep.conf"]}
lr: 0.1
"""


def test_a_downstream_hydra_app_reuses_the_config_groups(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "app.yaml").write_text(APP_CONFIG)
    command = [sys.executable, "app.py", "optimizer=lamb", "optimizer.adam_eps=0.5", "precision=fp16"]
    done = subprocess.run(command, cwd=tmp_path, env=child_environment(), capture_output=True, text=True)
    assert done.stdout.split() == ["LAMB", "0.5", "32768.0", "float16"], done.stderr


def test_importing_halfstep_stores_nothing_in_hydra():
    program = (
        "from hydra.core.config_store import ConfigStore; import halfstep, halfstep.training.report;"
        "halfstep.load_plugins(); print(*ConfigStore.instance().repo.keys() - {'hydra', '_dummy_empty_config_.yaml'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env=child_environment(), text=True) == "\n"


SCHEDULE_FREE = """
import halfstep, schedulefree
halfstep.register_optimizer("free")(schedulefree.AdamWScheduleFree)
"""


@pytest.mark.integration
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_schedule_free_optimizer_is_validated_and_saved_at_its_average(train, tmp_path, precision):
    (tmp_path / "free.py").write_text(SCHEDULE_FREE)
    settings = ("common.user_dir=free.py", "optimizer=free", f"precision={precision}", "lr_scheduler=constant")
    settings += ("lr_scheduler.warmup_updates=0", "optimization.lr=0.02", "checkpoint.save_interval_updates=1")

    # At a constant rate, the weights to be validated are the plain mean of the iterates z.
    iterates = []
    for update in 1, 2, 3:
        run = train(*settings, f"optimization.max_update={update}", into=tmp_path / "resumed")
        iterates.append(run.checkpoint["optimizer"]["state"][0]["z"])
    first = run.checkpoint["optimizer_names"][0][0]
    weights = weights_of(Checkpoint(run.checkpoint_path))
    torch.testing.assert_close(weights[first], torch.stack(iterates).mean(0), rtol=0, atol=1e-6)
    assert torch.equal(run.checkpoint["model"][first], weights[first].to(run.checkpoint["model"][first].dtype))

    untrained = ("optimization.lr=0", "optimization.max_update=1", f"precision={precision}")
    reloaded = train(*untrained, f"checkpoint.finetune_from_model={run.folder}")
    assert reloaded.summary["valid_loss"] == pytest.approx(run.summary["valid_loss"], abs=1e-5)

    regrouped = ("optimization.decay_biases_and_norms=false", "optimization.max_update=4")
    groups = train(*settings, *regrouped, into=run.folder).checkpoint["optimizer"]["param_groups"]
    assert [group["k"] for group in groups] == [4, 4]
