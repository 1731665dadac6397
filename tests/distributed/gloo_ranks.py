"""Runs a test's body in real gloo processes on loopback, with a time-out."""

import functools
import gc
import importlib
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from forking import CONTEXT

TIMEOUT_SECONDS = 240


def on_ranks(*counts):
    """Decorates a test, which then runs on every rank, once for each number of ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            for count in counts:
                run_ranks(count, body, **arguments)

        return test

    return decorate


def run_ranks(count, body, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        job = (count, Path(folder), dict(os.environ), body.__module__, body.__name__, arguments)
        processes = [CONTEXT.Process(target=_rank_main, args=(rank, *job)) for rank in range(count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while time.monotonic() < deadline and not any(process.exitcode for process in processes):
                if not (running := [process.sentinel for process in processes if process.exitcode is None]):
                    break
                wait(running, timeout=1)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        if codes != [0] * count:
            errors = "\n".join({path.read_text(): None for path in sorted(Path(folder).glob("error*"))})
            pytest.fail(f"{count} ranks ended with {codes}, where None is still running.\n{errors}", pytrace=False)


def _rank_main(rank, count, folder, environment, module, name, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    gc.freeze()  # or each search for DDP would walk through all that torch has imported
    try:
        store, timeout = (folder / "store").as_uri(), timedelta(seconds=TIMEOUT_SECONDS)
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count, timeout=timeout)
        body = getattr(importlib.import_module(module), name)
        getattr(body, "__wrapped__", body)(**arguments)
        dist.barrier()
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
        os._exit(1)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_same_on_all_ranks(value):
    first, *others = from_all_ranks(value)
    for other in others:
        assert_same(other, first)
