"""halfstep leaves the process as it found it, and needs no torch.distributed."""

import subprocess
import sys
import textwrap

COMPARE = """
import gc, signal, sys, threading
import torch, torch._dynamo
from hydra.core.config_store import ConfigStore
from torch.nn.modules import module
from torch.optim import optimizer as optimizers

model = torch.nn.Linear(8, 8).bfloat16()
torch.optim.SGD(model.parameters())  # which wraps its own class's methods
CLASSES = torch.Tensor, torch.nn.Parameter, torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler

def process():
    hooks = {name: dict(table) for place in (module, optimizers) for name, table in vars(place).items()
             if name.startswith("_global") and isinstance(table, dict)}
    return {
        "hooks": hooks,
        "classes": [dict(vars(kind)) for kind in CLASSES],
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "hydra": sorted(ConfigStore.instance().repo),
        "finders": list(sys.meta_path),
        "threads": threading.active_count(),
        "parameters": [(type(param), param.grad) for param in model.parameters()],
    }

before = process()
signal.signal = None  # a handler that is put back afterwards has still displaced one of C code's
import halfstep

for mode in "native", "int8", "release", *["fp32"] * hasattr(torch.Tensor, "grad_dtype"):
    optimizer = halfstep.AdamW(model.parameters(), gradients=mode, max_grad_norm=1.0, ema_decay=0.9, backend="portable")
    scaler = halfstep.build_scaler("dynamic")
    scaler.scale(model(torch.ones(8).bfloat16()).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.load_state_dict(optimizer.state_dict())
    with optimizer.averaged_weights():
        assert process()["hooks"] == before["hooks"]
    optimizer.zero_grad()
    if mode in ("int8", "release"):
        model(torch.ones(8).bfloat16()).sum().backward()  # a step that stays open
    del optimizer, scaler
    gc.collect()
    after = process()
    assert after == before, (mode, [key for key in before if after[key] != before[key]])
    assert mode == "fp32" or not any(param._post_accumulate_grad_hooks for param in model.parameters())
"""

WITHOUT_DISTRIBUTED = """
import sys

class WithoutC10d:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":
            for missing in "_c10d_init", "_rpc_init", "_dist_autograd_init":
                vars(sys.modules["torch._C"]).pop(missing, None)

sys.meta_path.insert(0, WithoutC10d())
import torch, halfstep

assert not torch.distributed.is_available()
for mode in "native", "int8", "release":
    model = halfstep.cast_model(torch.nn.Linear(8, 8))
    optimizer = halfstep.AdamW(model.parameters(), gradients=mode, max_grad_norm=1.0, backend="portable")
    model(torch.ones(8).bfloat16()).sum().backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[model.weight]["step"] == 1
"""


def run(program):
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_importing_stepping_and_deleting_leave_no_trace():
    run(COMPARE)


def test_it_steps_on_a_torch_without_distributed():
    run(WITHOUT_DISTRIBUTED)
