"""New processes for tests. Forked from a server that has done the slow imports, they start in milliseconds."""

import multiprocessing
import os
import runpy
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["halfstep", "pytest", "torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.optim"]
)


def run_script(script, timeout):
    """Runs a Python file in its own folder. Returns the exit code, and what it wrote to stderr."""
    errors = script.with_suffix(".stderr")
    errors.touch()
    process = CONTEXT.Process(target=_script_main, args=(script, errors, dict(os.environ)))
    process.start()
    try:
        process.join(timeout)
        return process.exitcode, errors.read_text()
    finally:
        process.kill()
        process.join()


def _script_main(script, errors, environment):
    os.environ.update(environment)
    os.chdir(script.parent)
    os.dup2(os.open(errors, os.O_WRONLY), 2)
    sys.argv = [str(script)]
    runpy.run_path(str(script), run_name="__main__")
