"""The `gradients` option: where gradients wait between backward and the step, if they wait at all."""

from halfstep.optimizers.gradients.accumulate import Int8Gradients
from halfstep.optimizers.gradients.fp32 import Fp32Gradients
from halfstep.optimizers.gradients.mode import GradientMode
from halfstep.optimizers.gradients.release import ReleasedGradients

MODES: dict[str, type[GradientMode]] = {
    mode.name: mode for mode in (GradientMode, Fp32Gradients, Int8Gradients, ReleasedGradients)
}
