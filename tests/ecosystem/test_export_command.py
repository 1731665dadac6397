"""halfstep-export reads the checkpoints of Hugging Face's Trainer, and fails in plain words."""

import json
import os
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ecosystem import framework_runs as runs
from ecosystem import tiny_models as tiny
from ecosystem.installs import CHECKOUT
from ecosystem.trainers import full_weights, make_trainer, use
from halfstep.integrations.saving.trainer_checkpoint import NAMES_FILE
from halfstep.optimizers.common.options import CHOICES
from halfstep.training.checkpoint.export import main

pytestmark = pytest.mark.integration


def export(*arguments):
    main(list(map(str, arguments)))
    return arguments[1]


@pytest.fixture(scope="module")
def finished(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    use(make_trainer(tiny.load(pretrained), folder), dtype="bf16").train()
    return folder


WITH_FORMAT = {
    "split8": {"moments": "int8", "keep_fp32": "*norm"},
    "kahan": {"ema_storage": "offset"},
    "master": {"optimizer": "muon"},
}


@pytest.mark.parametrize("weights", sorted({*CHOICES["weights"]} - {"auto"}))
def test_every_format_is_exported_with_its_average(weights, pretrained, tmp_path):
    from safetensors.torch import load_file

    options = {"weights": weights, **WITH_FORMAT.get(weights, {})}
    trainer = use(make_trainer(tiny.load(pretrained), tmp_path), dtype="bf16", ema_decay=0.5, **options)
    trainer.train()
    tiny.assert_same_weights(torch.load(export(tmp_path, tmp_path / "last.pt")), full_weights(trainer))
    tiny.assert_same_weights(load_file(export(tmp_path, tmp_path / "last.safetensors")), full_weights(trainer))
    folder = export(tmp_path / "checkpoint-4", tmp_path / "average", "--averaged")
    tiny.assert_same_weights(tiny.load(folder).state_dict(), full_weights(trainer, averaged=True))
    assert {file.stem for file in folder.iterdir()} == {"config", "generation_config", "model", "training_args"}


@pytest.mark.parametrize("names", ["recorded", "unrecorded"])
def test_weights_that_transformers_saves_in_another_layout_find_their_low_bits(names, tmp_path):
    trainer = use(make_trainer(tiny.mixture_of_experts(), tmp_path), dtype="bf16", keep_fp32="*norm")
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    if names == "unrecorded":  # as in earlier releases
        (tmp_path / "checkpoint-4" / NAMES_FILE).unlink()
    export(tmp_path, tmp_path / "exported")
    tiny.assert_same_files(tmp_path / "exported", tmp_path / "saved")


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_tied_weights_are_found_without_the_file_of_names(optimizer, pretrained, tmp_path):
    trainer = use(make_trainer(tiny.load(pretrained), tmp_path), optimizer, dtype="bf16")
    trainer.train()
    (tmp_path / "checkpoint-4" / NAMES_FILE).unlink()
    tiny.assert_same_weights(torch.load(export(tmp_path, tmp_path / "last.pt")), full_weights(trainer))


def test_adapters_are_exported(pretrained, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    settings = LoraConfig(target_modules="all-linear", modules_to_save=["norm"], use_dora=True)
    trainer = use(make_trainer(get_peft_model(tiny.load(pretrained), settings), tmp_path), dtype="bf16")
    trainer.train()
    loaded = PeftModel.from_pretrained(tiny.load(pretrained), export(tmp_path, tmp_path / "exported"))
    tiny.assert_same_weights(loaded.state_dict(), full_weights(trainer))


@pytest.mark.parametrize("kind", ["tied", "experts"])
def test_export_and_save_model_agree_on_frozen_weights_and_in_bf16(kind, pretrained, tmp_path):
    model = tiny.load(pretrained) if kind == "tied" else tiny.mixture_of_experts()
    frozen = model.model.layers[0].self_attn.q_proj.weight.requires_grad_(False)
    trainer = use(make_trainer(model, tmp_path), dtype="bf16", keep_fp32="*norm")
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    tiny.assert_same_files(export(tmp_path, tmp_path / "exported"), tmp_path / "saved")
    assert torch.equal(tiny.load(tmp_path / "saved").model.layers[0].self_attn.q_proj.weight, frozen.float())

    narrow = torch.load(export(tmp_path, tmp_path / "narrow.pt", "--dtype", "bf16"))
    torch.testing.assert_close(narrow, dict(model.state_dict()), rtol=0, atol=0)
    assert {value.dtype for value in narrow.values()} == {torch.bfloat16, torch.float32}
    config = export(tmp_path, tmp_path / "narrow", "--dtype", "bf16") / "config.json"
    assert json.loads(config.read_text())["dtype"] == "bfloat16"


def test_a_model_that_was_trained_in_fp32_is_narrowed(pretrained, tmp_path):
    trainer = use(make_trainer(tiny.load(pretrained), tmp_path))
    trainer.train()
    narrow = torch.load(export(tmp_path, tmp_path / "narrow.pt", "--dtype", "bf16"))
    torch.testing.assert_close(narrow, dict(trainer.model.bfloat16().state_dict()), rtol=0, atol=0)


def test_a_plain_module_is_exported(tmp_path):
    trainer = use(make_trainer(runs.Regression(), tmp_path, runs.samples()), dtype="bf16", weights="master")
    trainer.train()
    tiny.assert_same_weights(torch.load(export(tmp_path, tmp_path / "weights.pt")), full_weights(trainer))


@pytest.mark.parametrize(
    ("cut", "arguments", "message"),
    [
        (None, ["out", "--averaged"], "holds no moving average"),
        (None, ["run/checkpoint-4/model.safetensors"], "would change the checkpoint"),
        (None, ["run"], "Choose a new or empty folder"),
        ("optimizer.pt", ["out"], "optimizer.pt is damaged"),
        ("model.safetensors", ["out"], "model.safetensors is damaged"),
        ("trainer_state.json", ["out"], "trainer_state.json is damaged"),
    ],
)
def test_what_cannot_be_exported_is_named(cut, arguments, message, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = shutil.copytree(finished, tmp_path / "run") / "checkpoint-4"
    if cut:
        (checkpoint / cut).write_bytes((checkpoint / cut).read_bytes()[:300])
    with pytest.raises(SystemExit, match=message):
        export("run", *arguments)
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def test_a_checkpoint_without_its_optimizer_is_refused(finished, tmp_path):
    checkpoint = shutil.copytree(finished / "checkpoint-4", tmp_path / "copy")
    (checkpoint / "optimizer.pt").unlink()
    with pytest.raises(SystemExit, match="low bits are in it"):
        export(checkpoint, tmp_path / "out")


@pytest.mark.parametrize(
    ("source", "output"), [("ours", "w.pt"), ("ours", "w.safetensors"), ("theirs", "w.safetensors"), ("theirs", "w")]
)
def test_a_full_disk_gives_a_plain_message_and_leaves_no_file(source, output, finished, tmp_path, small_disk):
    checkpoint = finished if source == "theirs" else CHECKOUT / "tests" / "training" / "checkpoint_v1.pt"
    with small_disk(), pytest.raises(SystemExit, match=re.escape(f"File too large: '{tmp_path / output}'")):
        export(checkpoint, tmp_path / output)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("lost", ["tensor", "tensor of an earlier release", "file", "index", "state"])
def test_nothing_that_is_lost_is_made_up(lost, finished, tmp_path):
    from safetensors.torch import load_file, save_file

    checkpoint = shutil.copytree(finished / "checkpoint-4", tmp_path / "copy")
    weights = checkpoint / "model.safetensors"
    if lost.startswith("tensor"):
        kept = {key: value.clone() for key, value in load_file(weights).items() if key != "model.norm.weight"}
        save_file(kept, weights)
        if lost != "tensor":
            (checkpoint / NAMES_FILE).unlink()
    elif lost == "state":
        saved = torch.load(checkpoint / "optimizer.pt")
        del saved["state"][1]
        torch.save(saved, checkpoint / "optimizer.pt")
    else:
        tiny.load(checkpoint).save_pretrained(checkpoint, max_shard_size=5000)
        weights.unlink(missing_ok=True)
        min(checkpoint.glob("model-*" if lost == "file" else "*.index.json")).unlink()
    with pytest.raises(SystemExit, match=r"lacks the weight model\.norm|is missing"):
        export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("config.json", "lacks config.json"),
        ("generation_config.json", "is damaged"),
        ("model.safetensors", "another run"),
    ],
)
def test_a_mixed_or_incomplete_copy_is_refused(file, message, finished, pretrained, tmp_path):
    checkpoint = shutil.copytree(finished / "checkpoint-4", tmp_path / "copy")
    (checkpoint / file).unlink()
    if file == "generation_config.json":
        (checkpoint / file).write_text("{")
    elif file == "model.safetensors":
        tiny.load(pretrained).bfloat16().save_pretrained(checkpoint)
    with pytest.raises(SystemExit, match=message):
        export(checkpoint, tmp_path / "out")


ABSURD = {"a list": "[1]", "deep": "[" * 100_000, "long": f'{{"global_step": {"9" * 400}}}', "null": "null"}


@pytest.mark.parametrize("text", ABSURD)
@pytest.mark.parametrize("file", ["trainer_state.json", "config.json", NAMES_FILE, "optimizer.pt", "model.safetensors"])
def test_an_absurd_file_is_named_in_one_line(file, text, finished, tmp_path):
    checkpoint = shutil.copytree(finished / "checkpoint-4", tmp_path / "copy")
    (checkpoint / file).write_text(ABSURD[text])
    with pytest.raises(SystemExit, match=rf"^.*{file} is damaged .{{0,220}}$"):
        export(checkpoint, tmp_path / "out")


def test_a_link_out_of_the_checkpoint_is_not_copied(finished, tmp_path):
    checkpoint = shutil.copytree(finished / "checkpoint-4", tmp_path / "copy")
    (tmp_path / "private").write_text("not for the Hub")
    (checkpoint / "notes.txt").symlink_to(tmp_path / "private")
    with pytest.raises(SystemExit, match="outside the checkpoint"):
        export(checkpoint, tmp_path / "out")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("place", ["index", "value"])
def test_no_code_in_a_sharded_checkpoint_runs(place, tmp_path):
    shards, payload = tmp_path / "checkpoint" / "pytorch_model_fsdp_0", MakesFolder(tmp_path / "proof")
    dcp.save({"model": {"weight": torch.ones(2), "note": payload}}, checkpoint_id=shards, no_dist=True)
    (shards.parent / "trainer_state.json").write_text('{"global_step": 1}')
    if place == "index":
        (shards / ".metadata").write_bytes(pickle.dumps(payload))
    with pytest.raises(SystemExit, match="unsafe to load"):
        export(shards.parent, tmp_path / "out.pt")
    assert not (tmp_path / "proof").exists()
