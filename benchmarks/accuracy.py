"""How far each moment format's updates lie from float64 Adam's: python benchmarks/accuracy.py"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import halfstep

STEPS = 4000
MOMENTS = ("bf16", "fp16", "int8", "int4")
GRADIENTS = ("constant", "noisy", "tiny", "falling")
MEASURES = ("mean", "single")
_BLOCKS = 8  # of each kind of gradient


def gradients(outliers: Sequence[float], steps: int) -> Iterator[Tensor]:
    """Shaped [outlier, kind, block, element]. The first element of each block is the outlier."""
    generator = torch.Generator().manual_seed(0)
    sizes = (0.5 + torch.rand(_BLOCKS, 128, generator=generator)).repeat(len(outliers), 1, 1)
    sizes[:, :, 0] = torch.tensor(outliers).unsqueeze(1)
    for step in range(steps):
        noisy = sizes * (1 + torch.randn(sizes.shape, generator=generator))
        yield torch.stack([sizes, noisy, 1e-7 * sizes, sizes * (1 if step < steps // 4 else 0.01)], dim=1)


def update_errors(
    outliers: Sequence[float], amsgrad: bool, steps: int = STEPS, backend: str = "fused", device: str = "cpu"
) -> dict[str, Tensor]:
    """For each format and [measure, outlier, kind], the worst relative error of the others' movement in any quarter.

    The measures are the error of their mean, and the root mean square of their single errors.
    """
    shape = (len(outliers), len(GRADIENTS), _BLOCKS, 128)
    params = {moments: torch.zeros(shape, device=device).flatten(0, 2) for moments in MOMENTS}
    exact = torch.zeros(shape, dtype=torch.float64)
    groups = [{"params": [param], "moments": moments} for moments, param in params.items()]
    ours = halfstep.AdamW(groups, weight_decay=0, amsgrad=amsgrad, backend=backend)
    reference = torch.optim.Adam([exact], amsgrad=amsgrad, foreach=False)
    errors = {moments: torch.zeros(2, *shape[:2], dtype=torch.float64) for moments in MOMENTS}
    for step, grad in enumerate(gradients(outliers, steps), start=1):
        exact.grad = grad.double()
        for param in params.values():
            param.grad = grad.flatten(0, 2).to(device)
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
    for amsgrad in False, True:
        errors = update_errors(outliers, amsgrad)
        for (number, measure), moments in itertools.product(enumerate(MEASURES), MOMENTS):
            worst = (max(kinds, key=abs) for kinds in errors[moments][number].tolist())
            label = f"{measure} {moments}{' amsgrad' * amsgrad}"
            print(f"{label:<24}" + "".join(f"{error:>+10.1%}" for error in worst))


if __name__ == "__main__":
    main()
