"""Lightning trains, clips, saves and resumes with halfstep's optimizers."""

import pytest
import torch

import halfstep
from ecosystem import framework_runs as runs

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")]


def fit(setting, clipper, folder, resume=False, plugins=None):
    """Two epochs of half the samples each, because Lightning resumes only at the start of an epoch."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = runs.Regression(seed=5 if resume else 0)

        def training_step(self, batch, index):
            with torch.autocast("cpu", enabled=False):  # keeps a run with a GradScaler comparable to the reference
                return self.model(**batch)["loss"]

        def train_dataloader(self):
            half = len(runs.samples()) // 2
            return torch.utils.data.DataLoader(runs.samples()[self.current_epoch * half :][:half], runs.BATCH)

        def configure_optimizers(self):
            clip = runs.CLIP if clipper == "optimizer" else None
            optimizer = halfstep.AdamW(
                self.parameters(), lr=runs.LR, max_grad_norm=clip, **setting.options, **runs.CPU_KERNELS
            )
            return [optimizer], [{"scheduler": runs.linear_decay(optimizer), "interval": "step"}]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, filename="{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=None if plugins else {torch.float32: "32-true", torch.bfloat16: "bf16-true"}[setting.dtype],
        plugins=plugins,
        max_epochs=2,
        reload_dataloaders_every_n_epochs=1,
        gradient_clip_val=runs.CLIP if clipper == "framework" else None,
        callbacks=[] if resume else [saver],
        enable_checkpointing=not resume,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    trainer.fit(module, ckpt_path=folder / "epoch=0.ckpt" if resume else None, weights_only=True)
    return module.model, trainer.optimizers[0]


@pytest.mark.parametrize("setting", runs.SETTINGS, ids=str)
@pytest.mark.parametrize("clipper", ["framework", "optimizer"])
def test_lightning_resumes_to_the_unbroken_run(setting, clipper, tmp_path):
    unbroken = fit(setting, clipper, tmp_path)
    runs.assert_trained(*unbroken, setting)
    runs.assert_same_run(*unbroken, *fit(setting, clipper, tmp_path, resume=True))


@pytest.mark.parametrize("clipper", ["framework", "optimizer"])
def test_lightning_unscales_once_before_clipping(clipper, tmp_path):
    from lightning.pytorch.plugins import MixedPrecision

    def scaled():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=3))]

    plugins = scaled()
    unbroken = fit(runs.FP32, clipper, tmp_path, plugins=plugins)
    runs.assert_trained(*unbroken, runs.FP32)
    assert plugins[0].scaler.get_scale() == 4096
    runs.assert_same_run(*unbroken, *fit(runs.FP32, clipper, tmp_path, resume=True, plugins=scaled()))


def test_the_plugin_sums_many_batches_in_fp32(tmp_path):
    import lightning

    from halfstep.integrations.lightning import HalfstepPrecision

    class Slope(lightning.LightningModule):
        def training_step(self, batch, index):
            return (self.weight * batch).sum()

        def configure_optimizers(self):
            return halfstep.SGD(self.parameters(), lr=1)

    module = Slope()
    module.weight = torch.nn.Parameter(torch.zeros(4))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=384, plugins=[HalfstepPrecision()], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.full((768, 4), 0.75)))
    assert module.weight.tolist() == pytest.approx([-1.5] * 4, rel=0.01)  # bf16 sums stop at 0.5 each
