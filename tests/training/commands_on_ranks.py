"""Started by torchrun: runs the command lines of a JSON file in one process group, and saves the exit codes."""

import json
import sys
from pathlib import Path

from trainer_runs import run_main

from halfstep.training import ranks

if __name__ == "__main__":
    plan = Path(sys.argv[1])
    with ranks.process_group():
        codes = {name: ranks.gather(run_main(arguments)) for name, arguments in json.loads(plan.read_text()).items()}
        if ranks.rank() == 0:
            plan.with_name("codes.json").write_text(json.dumps(codes))
