"""python -m virtual_gpu (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]"""

import os
import runpy
import sys

import virtual_gpu


def main(arguments):
    if len(arguments) < 1 + (arguments[:1] in (["-m"], ["-c"])) or arguments[0] in ("-h", "--help"):
        sys.exit(f"Usage: {__doc__}\n\n{virtual_gpu.__doc__}")
    virtual_gpu.install()
    first, *rest = arguments
    if first == "-m":
        if rest[0] == "pytest":  # as an option, so that xdist passes it on to its workers
            rest[1:1] = ["-p", "virtual_gpu.plugin"]
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


main(sys.argv[1:])
