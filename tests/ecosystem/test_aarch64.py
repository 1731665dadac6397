"""The plain CPU path gives the right results on aarch64, where char is unsigned and the compiler fuses multiplies."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from halfstep.ops.runtimes.cache import cache_folder

FOLDER = Path(__file__).with_name("aarch64")
TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64")


@pytest.mark.integration
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run this path natively")
@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason="needs g++-aarch64-linux-gnu and qemu-user")
def test_the_plain_path_keeps_the_contract_under_qemu(tmp_path):
    subprocess.run([TOOLS[0], "-O1", FOLDER / "guest.cpp", "-o", tmp_path / "guest", "-ldl"], check=True)
    environment = {**os.environ, "HALFSTEP_CACHE": str(cache_folder().resolve() / "aarch64")}
    calls = subprocess.check_output([sys.executable, FOLDER / "host.py", tmp_path / "guest"], env=environment)
    assert int(calls) > 100
