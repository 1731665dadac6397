"""Parameters of the `backend` and `kernels` fixtures, with their marks."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
EMULATED = pytest.param("emulated", marks=pytest.mark.cuda_emulated)
ON_GPU = pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])
