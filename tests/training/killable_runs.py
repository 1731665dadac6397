"""The child's side of the tests that kill the trainer."""

import os
import resource
import signal
import sys

import torch
from trainer_runs import run_main


def train_in_child(arguments, cache, file_size_limit=None):
    os.environ["HALFSTEP_CACHE"] = str(cache)
    torch.set_num_threads(1)
    if file_size_limit is not None:
        sys.dont_write_bytecode = True  # an import would leave a truncated cache behind
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    sys.exit(run_main(arguments))
