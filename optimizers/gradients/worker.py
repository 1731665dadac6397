"""A thread that updates weights on the host while backward goes on, for FSDP2's CPU offload."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Worker:
    """Runs jobs in order. After one has failed it drops the rest."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "halfstep")  # which starts its thread with the first job
        self._jobs: deque[tuple[Future[None], int]] = deque()  # each with its size
        self._errors: list[Exception] = []

    def submit(self, job: Callable[[], None], size: int, room: int) -> None:
        """First waits until the earlier jobs that may be unfinished fit in `room`."""
        self._wait_until(room)
        self._jobs.append((self._pool.submit(self._run, job), size))

    def finish(self) -> Exception | None:
        """Waits for all jobs, and returns the error of the one that failed."""
        self._wait_until(-1)
        return self._errors.pop() if self._errors else None

    def _wait_until(self, room: int) -> None:
        while self._jobs and sum(size for _, size in self._jobs) > room:
            self._jobs[0][0].result()
            self._jobs.popleft()

    def _run(self, job: Callable[[], None]) -> None:
        try:
            if not self._errors:
                job()
        except Exception as error:
            self._errors.append(error)
