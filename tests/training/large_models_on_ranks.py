"""Runs a JSON file's command lines, alone or under torchrun, and saves how far each raised the peak memory.

The `tiny` run loads all the code, so what the process holds after it is the interpreter's own.
The `fatal` run, if there is one, loses a rank in the middle of its save.
"""

import dataclasses
import gc
import json
import os
import re
import signal
import sys
from pathlib import Path

from trainer_runs import run_main

from halfstep.training import ranks
from halfstep.training.checkpoint import shards


def memory(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def die_half_way(write_data):
    def write(writer, plan, planner):
        plan = dataclasses.replace(plan, items=plan.items[: len(plan.items) // 2])
        write_data(writer, plan, planner)
        os.kill(os.getpid(), signal.SIGKILL)

    return write


if __name__ == "__main__":
    path = Path(sys.argv[1])
    plan = json.loads(path.read_text())
    with ranks.process_group():
        assert run_main(plan["tiny"]) == 0
        own = memory("VmRSS")
        for arguments in plan["measured"]:
            gc.collect()
            assert run_main(arguments) == 0
        peaks = ranks.gather(memory("VmHWM") - own)
        if ranks.rank() == 0:
            path.with_suffix(".peaks").write_text(json.dumps(peaks))
        if "fatal" in plan:
            if ranks.rank() == 1:
                shards._Writer.write_data = die_half_way(shards._Writer.write_data)
            run_main(plan["fatal"])
