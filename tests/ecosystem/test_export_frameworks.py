"""halfstep-export reads the checkpoints of Lightning and Accelerate, and never gives a weight another's low bits."""

import argparse
from collections import defaultdict, deque

import pytest
import torch
from torch import nn

import halfstep
from halfstep.training.checkpoint.export import main

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]

OPTIMIZERS = {
    "nameless": lambda model: halfstep.AdamW(model.parameters(), lr=0.02, ema_decay=0.5),
    "reversed": lambda model: halfstep.AdamW([*model.parameters()][::-1], lr=0.02, weights="split4", ema_decay=0.5),
    "named": lambda model: halfstep.AdamW(halfstep.parameter_groups(model, 0.1), weights="kahan", ema_decay=0.5),
    "masters": lambda model: halfstep.MasterWeights(torch.optim.Adam(trainable(model), lr=0.02)),
}


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def build_model(seed=0):
    """Layers of one shape, in an order that is not their names', with a frozen weight and a batch norm."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(11)), nn.BatchNorm1d(8))
    model[1].weight.requires_grad_(False)
    return halfstep.cast_model(model)


def loss_of(model):
    return (model(torch.randn(4, 8).bfloat16() * 100).float() - torch.randn(4, 8)).square().mean()


def assert_exports(checkpoint, model, optimizer, tmp_path):
    frozen = {name: p.detach().float() for name, p in model.named_parameters() if not p.requires_grad}
    cases = {(): halfstep.full_precision_state_dict(model, optimizer) | frozen, ("--dtype=bf16",): model.state_dict()}
    if "ema_decay" in optimizer.defaults:
        cases["--averaged",] = halfstep.full_precision_state_dict(model, optimizer, averaged=True) | frozen
    for flags, expected in cases.items():
        main([str(checkpoint), str(tmp_path / "out.pt"), *flags])
        torch.testing.assert_close(dict(torch.load(tmp_path / "out.pt")), dict(expected), rtol=0, atol=0)


def save_state(models, optimizers, folder, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(*models, *optimizers)
    for model, optimizer in zip(models, optimizers, strict=True):
        for _ in range(3):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder, **options)
    return folder


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_accelerates_state_is_exported(kind, safe, tmp_path):
    model = build_model()
    optimizer = OPTIMIZERS[kind](model)
    folder = save_state([model], [optimizer], tmp_path / "state", safe_serialization=safe)
    assert_exports(folder, model, optimizer, tmp_path)


def test_several_models_get_a_file_each(tmp_path):
    from safetensors.torch import load_file

    models = [build_model(0), build_model(1)]
    optimizers = [OPTIMIZERS["named"](model) for model in models]
    folder = save_state(models, optimizers, tmp_path / "state")
    with pytest.raises(SystemExit, match="several models"):
        main([str(folder), str(tmp_path / "out.pt")])
    main([str(folder), str(tmp_path / "out")])
    for file, model, optimizer in zip(sorted((tmp_path / "out").iterdir()), models, optimizers, strict=True):
        assert torch.equal(load_file(file)["0.weight"], optimizer.full_precision(model[0].weight))


def test_state_that_cannot_be_told_apart_or_belongs_to_other_weights_is_refused(tmp_path):
    from safetensors.torch import load_file, save_file

    model = build_model()
    folder = save_state([model], [OPTIMIZERS["nameless"](model)], tmp_path / "state")
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"twin": weights["2.bias"].clone()}, folder / "model.safetensors")
    with pytest.raises(SystemExit, match=r"which optimizer state is that of .*named_parameters"):
        main([str(folder), str(tmp_path / "out.pt")])
    save_file(weights | {"2.bias": weights["2.bias"] * 2}, folder / "model.safetensors")
    with pytest.raises(SystemExit, match="not the weight that it was saved with"):
        main([str(folder), str(tmp_path / "out.pt")])


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_lightnings_checkpoint_is_exported(kind, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.net = build_model()
            self.net[3].weight = self.net[2].weight

        def training_step(self, batch):
            return loss_of(self.net)

        def configure_optimizers(self):
            return OPTIMIZERS[kind](self.net)

    module = Module(argparse.Namespace(folder=tmp_path, sizes=defaultdict(list, a=[1]), recent=deque([1])))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(range(3)))
    trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=False)
    assert_exports(tmp_path / "last.ckpt", module, trainer.optimizers[0], tmp_path)

    trainer.save_checkpoint(tmp_path / "bare.ckpt", weights_only=True)
    with pytest.raises(SystemExit, match="low bits would be in it"):
        main([str(tmp_path / "bare.ckpt"), str(tmp_path / "out.pt")])
