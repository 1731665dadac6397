"""Builds and installs projects as their users do, away from the checkout and from the running environment."""

import os
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
EXAMPLES = CHECKOUT / "examples"
TINY = ["task.layers=1", "task.dim=64", "task.context=16", "dataset.max_valid_samples=32", "optimization.max_update=20"]


def run(*command, cwd, code=0, **environment):
    """The output of the command. It finds halfstep only where its Python has it installed."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment = {**inherited, **{name: str(value) for name, value in environment.items()}}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def clean_copy(project, destination):
    """Building writes into the source tree, and what an earlier build left there would hide a missing file."""
    junk = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist", "multirun", "outputs", "*venv*")
    return shutil.copytree(project, destination, symlinks=True, ignore=junk)
