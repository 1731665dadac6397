"""The recipes of docs/frameworks.md work as written, with the real libraries wherever they install."""

import ast
import importlib
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

import halfstep
from ecosystem import framework_runs as runs
from ecosystem import tiny_models as tiny
from ecosystem.installs import run
from ecosystem.recipes import PAGES, follow, recipe, recipes_of

# Their own requirements would replace torch, so they are installed apart and without them.
APART = ["timm==1.0.32", "axolotl==0.19.0", "addict", "colorama"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *APART, cwd=folder)
    return folder


@pytest.fixture
def installed_apart(libraries, monkeypatch):
    importlib.import_module("transformers.trainer")  # before it could take a stand-in for the real thing
    monkeypatch.syspath_prepend(libraries)
    monkeypatch.setenv("AXOLOTL_DO_NOT_TRACK", "1")
    yield libraries
    for name in list(sys.modules):
        if name.partition(".")[0] in ("timm", "torchvision", "axolotl"):
            del sys.modules[name]


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = runs.Regression()

        def training_step(self, batch, index):
            return self.model(**batch)["loss"]

        def train_dataloader(self):
            return runs.loader()

    return Module


def assert_moved_little(weights):
    """Less than rounding the starting weights to bf16 would have moved some of them."""
    moved = weights["model.layers.0.weight"] - runs.Regression().layers[0].weight
    assert moved.count_nonzero() > 0.99 * moved.numel() and moved.abs().max() < 1.2 * runs.STEPS * 1e-4


def assert_steps(optimizer, **options):
    assert type(optimizer) is halfstep.AdamW and options.items() <= optimizer.param_groups[-1].items()
    param = optimizer.param_groups[-1]["params"][0]
    expected = param.detach() - options["lr"]
    param.grad = torch.ones_like(param)
    optimizer.step()
    torch.testing.assert_close(param.detach(), expected, rtol=0, atol=options["lr"] / 50)


def test_every_recipe_has_a_test():
    tests = "".join(file.read_text(encoding="utf-8") for file in Path(__file__).parent.glob("test_*.py"))
    for heading in (heading for page in PAGES for heading in recipes_of(page)):
        assert f'follow("{heading}"' in tests or f'recipe("{heading}")' in tests


def test_importing_halfstep_imports_no_framework(tmp_path):
    names = {"accelerate", "axolotl", "bitsandbytes", "lightning", "peft", "timm", "torchao", "transformers", "trl"}
    code = f"import halfstep, sys; print(sorted({names} & sys.modules.keys()))"
    assert run(sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH=Path(halfstep.__file__).parents[1]).endswith("[]\n")


@pytest.mark.integration
def test_lightning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("Lightning", YourModule=lightning_module(), loader=runs.loader())
    module = names["module"]
    assert module.model.layers[0].weight.dtype == torch.bfloat16
    assert_moved_little(names["weights"])
    tiny.assert_same_weights(halfstep.full_precision_state_dict(module, module.optimizers()), names["weights"])


@pytest.mark.integration
@pytest.mark.parametrize("lr", [1e-4, 0])
def test_lightning_cli(lr, tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config=run.yaml", *["--optimizer.lr=0"] * (not lr)])
    Path("run.yaml").write_text(recipe("LightningCLI"))
    cli = LightningCLI(lightning_module(), trainer_defaults={"max_epochs": 1, "logger": False})
    (optimizer,) = cli.trainer.optimizers
    assert {"lr": lr, "moments": "int8", "max_grad_norm": 1.0}.items() <= optimizer.param_groups[0].items()
    assert optimizer.state[cli.model.model.layers[0].weight]["step"] == runs.STEPS
    if not lr:
        weights = halfstep.full_precision_state_dict(cli.model.model, optimizer, device="cpu")
        tiny.assert_same_weights(weights, runs.Regression().state_dict())


@pytest.mark.integration
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"gradient_clip_val": 1.0}, "Pass max_grad_norm"), ({"accumulate_grad_batches": 2}, "cannot accumulate")],
)
def test_lightning_settings_that_need_gradients_are_refused_under_release(settings, message, tmp_path):
    from lightning import Trainer

    from halfstep.integrations.lightning import HalfstepPrecision

    module = lightning_module()()
    module.configure_optimizers = lambda: halfstep.AdamW(module.parameters(), gradients="release")
    with pytest.raises(halfstep.ConfigError, match=message):
        Trainer(default_root_dir=tmp_path, max_epochs=1, plugins=[HalfstepPrecision()], **settings).fit(module)


@pytest.mark.integration
def test_fabric_wrappers_are_seen_through():
    from lightning import Fabric

    model, fabric = halfstep.cast_model(runs.Regression()), Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, halfstep.AdamW(model.parameters(), lr=0))
    fabric.backward(model(**next(iter(runs.loader())))["loss"])
    optimizer.step()
    tiny.assert_same_weights(halfstep.full_precision_state_dict(model, optimizer), runs.Regression().state_dict())


@pytest.mark.integration
def test_timm(installed_apart):
    # timm's data loaders and layers import torchvision, which has no build for every torch. Its optimizers do not.
    for name in "", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets":
        sys.modules[f"torchvision{name}"] = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
    sys.modules["timm.data"] = mock.MagicMock()
    names = follow("timm", model=runs.Regression())
    assert [group["weight_decay"] for group in names["optimizer"].param_groups] == [0, 0.05]
    assert_steps(names["optimizer"], lr=1e-4, moments="int8")
    for name in names["register_optimizers"]():
        eps = (1e-7, 1e-3) if name == "halfstep-adafactor" else 1e-7
        optimizer = names["timm"].optim.create_optimizer_v2(runs.Regression(), name, lr=0.5, eps=eps, betas=(0.8, 0.9))
        assert isinstance(optimizer, halfstep.FusedOptimizer) and optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.integration
def test_axolotl(installed_apart, tmp_path):
    from axolotl.integrations.base import PluginManager
    from axolotl.utils.dict import DictDefault
    from transformers import Trainer, TrainingArguments

    settings, manager = yaml.safe_load(recipe("axolotl")), PluginManager.get_instance()
    manager.register(*settings["plugins"])
    module, _, schema = manager.get_input_args()[0].rpartition(".")
    config = DictDefault(getattr(sys.modules[module], schema)(**settings).model_dump(), output_dir=str(tmp_path))
    model = tiny.load(tiny.save_language_model(tmp_path / "base"))
    trainer = Trainer(model, TrainingArguments(tmp_path, max_steps=2), train_dataset=tiny.token_samples())
    # In the order of axolotl.train.
    manager.post_trainer_create(config, trainer)
    trainer.train()
    manager.post_train(config, model)
    model.save_pretrained(tmp_path)
    manager.post_train(config, model)
    assert trainer.optimizer.param_groups[0]["weights"] == "split8"
    expected = halfstep.full_precision_state_dict(model, trainer.optimizer, device="cpu")
    tiny.assert_same_weights(tiny.load(tmp_path).state_dict(), expected)


def test_kohyas_flags():
    _, path, _, *pairs = shlex.split(recipe("kohya's scripts"))
    module, _, name = path.rpartition(".")
    options = {key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in pairs)}
    groups = [{"params": runs.Regression().parameters(), "lr": 1e-4}]
    optimizer = getattr(importlib.import_module(module), name)(groups, lr=1e-3, **options)
    assert_steps(optimizer, lr=1e-4, moments="bf16", betas=(0.9, 0.99))
