"""transformers' Trainer with `use_halfstep(offload=True)`, on a GPU."""

import pytest

from ecosystem import tiny_models as tiny
from ecosystem.trainers import THREE_BYTES, full_weights, logged, make_trainer, use

pytest.importorskip("transformers")


def trained(pretrained, folder, resume=None, **options):
    arguments = {"use_cpu": False, "learning_rate": 1e-2, "dataloader_pin_memory": False}
    trainer = make_trainer(tiny.load(pretrained), folder, **arguments)
    trainer.args._n_gpu = 1  # or the Trainer would spread the model over all GPUs, with DataParallel
    use(trainer, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize(
    "options", [{"moments": "int8", "weights": "split8"}, THREE_BYTES], ids=["int8", "three bytes"]
)
def test_offloading_changes_no_bit_of_a_run_or_of_a_resumed_one(options, first_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # a real GPU may have no network
    pretrained = tiny.save_language_model(tmp_path / "pretrained", width=128, dropout=0.0)  # small tensors stay
    resident = trained(pretrained, tmp_path / "resident", **options)
    offloaded = trained(pretrained, tmp_path / "offloaded", offload=True, **options)
    resumed = trained(pretrained, tmp_path / "resumed", tmp_path / "offloaded/checkpoint-2", offload=True, **options)

    losses = logged(resident, "loss")
    assert losses[-1] < losses[0]
    for trainer in offloaded, resumed:
        optimizer = trainer.optimizer.optimizer
        embedding = trainer.model.get_input_embeddings().weight
        assert optimizer.backend == "cuda" and embedding.device == first_gpu
        assert optimizer.state[embedding]["exp_avg"].is_pinned()
        tiny.assert_same_weights(full_weights(trainer), full_weights(resident))
