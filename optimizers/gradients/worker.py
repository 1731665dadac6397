"""A thread that updates weights on the host while backward goes on, for FSDP2's CPU offload."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait


class Worker:
    """Runs jobs in order. After one has failed it drops the rest, and `join` raises the error."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "halfstep")  # which starts its thread with the first job
        self._jobs: deque[tuple[Future[None], int]] = deque()  # each with its size
        self._error: BaseException | None = None

    def submit(self, job: Callable[[], None], size: int, room: int) -> None:
        """Waits while the unfinished jobs are larger than `room` together."""
        while sum(size for _, size in self._jobs) > room:
            wait([self._jobs[0][0]])
            self._jobs.popleft()
        self._jobs.append((self._pool.submit(self._run, job), size))

    def wait(self) -> None:
        if self._jobs:
            wait([self._jobs[-1][0]])
            self._jobs.clear()

    def join(self) -> None:
        self.wait()
        error = self._error
        self._error = None
        if error is not None:
            raise error

    def cancel(self) -> None:
        """Drops the jobs that have not begun, and any error."""
        wait([future for future, _ in self._jobs if not future.cancel()])
        self._jobs.clear()
        self._error = None

    def _run(self, job: Callable[[], None]) -> None:
        try:
            if self._error is None:
                job()
        except Exception as error:
            self._error = error
