"""Writes what the third release (75a3fb4) saves. Never write these files again.

With that release installed, and not the working tree:

    python tests/released/make_third_fixtures.py tests/data/third_release
    tests/virtual_gpu/python tests/released/make_third_fixtures.py tests/data/third_release offloaded
"""

import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from released_runs import plain_objects
from second_release_runs import AFTER, BEFORE
from third_release_runs import SAVES, SETTINGS, SHARDED, Run, offloaded_optimizer, train_offloaded

import halfstep

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "distributed")]


def save(name, layouts, sharded=False):
    """Into the current folder, because a distributed checkpoint records its own path."""
    run = Run(name, sharded=sharded)
    stem = f"{name}-sharded" if sharded else name
    run.train(() if name.startswith("unstepped") else BEFORE)
    for layout in layouts:
        if layout == "pickle":
            Path(f"{stem}-pickle").write_bytes(pickle.dumps(run))
        elif layout == "state_dict":
            torch.save(run.checkpoint(layout), f"{stem}-state_dict")
        else:
            dcp.save(run.checkpoint(layout), checkpoint_id=f"{stem}-{layout}")
    saved = run.contents()
    exact = Run(name, sharded=sharded, moments="fp32")
    exact.restore(run.checkpoint("state_dict"), "state_dict")
    for each in run, exact:
        each.train(AFTER)
    # Where the run goes with fp32 moments, and how far the release's own moments took it from there.
    expected = {"saved": saved, "scale": run.scaler.get_scale()}
    for key, averaged in ("weights", False), ("averages", True):
        expected[key] = exact.weights(averaged), (run.weights(averaged) - exact.weights(averaged)).abs().sum()
    if not sharded or dist.get_rank() == 0:
        torch.save(expected, f"{stem}.expected")


def save_on_two_ranks(folder):
    os.chdir(folder)
    for name in SHARDED:
        save(name, ["named"], sharded=True)


def save_trainers_model():
    """`use_halfstep` leaves hooks and a method on the model, which its pickle names."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from ecosystem.trainers import make_trainer, use

    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=40, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = LlamaForCausalLM(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        use(make_trainer(model, folder), dtype="bf16", keep_fp32="*.post_attention_layernorm")
    embeddings = torch.randn(1, 3, 8)
    logits = model(inputs_embeds=embeddings).logits.detach()
    torch.save({"model": model, "embeddings": embeddings, "logits": logits}, "trainers_model")


def save_master_weights():
    run = Run("unstepped")
    run.optimizer = halfstep.MasterWeights(torch.optim.AdamW(run.model.parameters(), lr=0.01), max_grad_norm=5.0)
    run.optimizer.gradients = "native"  # which `train` asks for
    run.train(BEFORE)
    Path("masters-pickle").write_bytes(pickle.dumps(run))
    run.train(AFTER)
    torch.save(halfstep.full_precision_state_dict(run.model, run.optimizer), "masters.expected")


def save_on_the_cpu(folder):
    from gloo_ranks import run_ranks

    for name in SETTINGS:
        save(name, [layout for each, layout in SAVES if each == name])
    run_ranks(2, save_on_two_ranks, folder=folder)
    Path("plain_objects").write_bytes(pickle.dumps(plain_objects()))
    save_master_weights()
    save_trainers_model()


def save_offloaded(folder):
    optimizer = offloaded_optimizer("cuda")
    weight = train_offloaded(optimizer, BEFORE)
    torch.save(optimizer, "pickle")
    torch.save({"weight": optimizer.param_groups[0]["params"][0].detach(), **optimizer.state_dict()}, "state_dict")
    torch.save({"saved": weight, "later": train_offloaded(optimizer, AFTER)}, "expected")


def main(target, part="saved"):
    target = Path(target).resolve()
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        {"saved": save_on_the_cpu, "offloaded": save_offloaded}[part](folder)
        os.chdir(target)
        shutil.make_archive(part, "xztar", folder, owner="root", group="root")


if __name__ == "__main__":
    main(*sys.argv[1:])
