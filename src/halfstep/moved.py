"""Lets released pickles open: they name these classes by the modules that they were in."""

import sys

from halfstep.ops.step import result
from halfstep.optimizers.master_weights import copies, optimizer

sys.modules["halfstep.ops.verdict"] = result
sys.modules["halfstep.scalers.master_copies"] = copies
sys.modules["halfstep.scalers.master_weights"] = optimizer
