"""fp16 training in a plain PyTorch loop, with 8-bit moments, a loss scaler and a checkpoint to resume from.

python examples/plain_loop.py --steps 300 --checkpoint plain_loop.pt
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import nn

import halfstep


def batch_for(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Points in a cube, labelled by the quadrant of their first two coordinates."""
    points = torch.rand(64, 8, generator=torch.Generator().manual_seed(step)) * 2 - 1
    quadrants = (points[:, 0] > 0) * 2 + (points[:, 1] > 0)
    return points.to(device, torch.float16), quadrants.to(device)


def train(steps: int, checkpoint: Path | None) -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 4))
    model.to(device, torch.float16)
    optimizer = halfstep.AdamW(model.parameters(), lr=3e-3, moments="int8", max_grad_norm=1.0)
    scaler = halfstep.build_scaler("dynamic")
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}
    print(f"{optimizer.backend} backend, {optimizer.bytes_per_param():.1f} bytes per parameter")

    done = 0
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["step"]

    for step in range(done + 1, steps + 1):
        points, quadrants = batch_for(step, device)
        loss = nn.functional.cross_entropy(model(points).float(), quadrants)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # unscales, clips, and updates unless a gradient overflowed
        scaler.update()

        if step % 50 == 0 or step == steps:  # reading a number waits for the device, so do it seldom
            norm = optimizer.last_step.grad_norm
            print(f"step {step}: loss {loss.item():.4f}, gradient norm {norm:.3f}, scale {scaler.get_scale():g}")
            if checkpoint:
                partial = checkpoint.with_name(checkpoint.name + ".partial")
                torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, partial)
                partial.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="fp16 training in a plain PyTorch loop.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from if it exists")
    train(**vars(parser.parse_args()))
