"""How far each moment format's updates lie from float64 Adam's: python benchmarks/accuracy.py"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import halfstep

STEPS = 4000
MOMENTS = ("bf16", "fp16", "int8", "int4")
SETTINGS = {moments: {"moments": moments} for moments in MOMENTS}
FACTORED = {"int4, factored": {"moments": "int4", "second_moment": "factored"}}
GRADIENTS = ("constant", "noisy", "tiny", "falling")
MEASURES = ("mean", "single")
_BLOCKS = 8  # of each kind of gradient
_FACTORED_BLOCKS = 32  # a matrix with fewer rows is not factored


def gradients(outliers: Sequence[float], steps: int, blocks: int) -> Iterator[Tensor]:
    """Shaped [outlier, kind, block, element]. The first element of each block is the outlier."""
    generator = torch.Generator().manual_seed(0)
    sizes = (0.5 + torch.rand(blocks, 128, generator=generator)).repeat(len(outliers), 1, 1)
    sizes[:, :, 0] = torch.tensor(outliers).unsqueeze(1)
    for step in range(steps):
        noisy = sizes * (1 + torch.randn(sizes.shape, generator=generator))
        yield torch.stack([sizes, noisy, 1e-7 * sizes, sizes * (1 if step < steps // 4 else 0.01)], dim=1)


def update_errors(
    outliers: Sequence[float],
    amsgrad: bool,
    steps: int = STEPS,
    backend: str = "fused",
    device: str = "cpu",
    factored: bool = False,
) -> dict[str, Tensor]:
    """For each format and [measure, outlier, kind], the worst relative error of the others' movement in any quarter.

    The measures are the error of their mean, and the root mean square of their single errors.
    """
    settings = FACTORED if factored else SETTINGS
    blocks = _FACTORED_BLOCKS if factored else _BLOCKS
    shape = (len(outliers), len(GRADIENTS), blocks, 128)
    stacked = (-1, blocks, 128) if factored else (-1, 128)  # each case is factored by itself
    params = {name: torch.zeros(shape, device=device).view(stacked) for name in settings}
    exact = torch.zeros(shape, dtype=torch.float64)
    groups = [{"params": [param], **settings[name]} for name, param in params.items()]
    ours = halfstep.AdamW(groups, weight_decay=0, amsgrad=amsgrad, backend=backend)
    reference = torch.optim.Adam([exact], amsgrad=amsgrad, foreach=False)
    errors = {moments: torch.zeros(2, *shape[:2], dtype=torch.float64) for moments in settings}
    for step, grad in enumerate(gradients(outliers, steps, blocks), start=1):
        exact.grad = grad.double()
        for param in params.values():
            param.grad = grad.view(stacked).to(device)
        ours.step()
        reference.step()
        if step % (steps // 4) == 0:
            for moments, param in params.items():
                gaps, mean = (param.cpu().view(shape) - exact)[..., 1:], exact[..., 1:].mean((2, 3))
                error = torch.stack([gaps.mean((2, 3)) / mean, gaps.square().mean((2, 3)).sqrt() / mean.abs()])
                errors[moments] = torch.where(error.abs() <= errors[moments].abs(), errors[moments], error)
                param.zero_()
            exact.zero_()
    return errors


def main() -> None:
    outliers = [1, 1e2, 1e3, 1e4, 1e5, 1e6]
    print(f"{'outlier':<24}" + "".join(f"{outlier:>10.0e}" for outlier in outliers))
    for amsgrad, factored in (False, False), (False, True), (True, False):
        errors = update_errors(outliers, amsgrad, factored=factored)
        for (number, measure), moments in itertools.product(enumerate(MEASURES), errors):
            worst = (max(kinds, key=abs) for kinds in errors[moments][number].tolist())
            label = f"{measure} {moments}{' amsgrad' * amsgrad}"
            print(f"{label:<24}" + "".join(f"{error:>+10.1%}" for error in worst))


if __name__ == "__main__":
    main()
