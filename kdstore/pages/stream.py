"""The writer for more pages than memory holds."""

import os
from collections import deque
from functools import partial

from kdstore import budget
from kdstore.pages.writer import PageWriter, Puts
from kdstore.results import Array, Ints
from kdstore.storage.commit import new_serial
from kdstore.storage.environment import Environment
from kdstore.storage.header import Header
from kdstore.storage.memory import MemoryEnvironment
from kdstore.storage.readers import Pin
from kdstore.threads import Job, cancel_all

_MOST_WAITING_COMMITS = 3  # enough to keep the disk busy while pages come in bursts


class Stream(PageWriter):
    """Commits pages as they come, on another thread. They must be ones that no reader can reach yet.

    Its own readers see what was written before the last `flush`. It must be closed.
    """

    def __init__(self, environment: Environment, header: Header, memory: int) -> None:
        self._pin = Pin()
        super().__init__(environment, environment.pin(self._pin), header, memory)
        self._puts = Puts(header.layout)
        self._dropped: list[Ints] = []
        self.commit_bytes = budget.COMMIT.of(memory)
        self._jobs: deque[Job] = deque()
        self._committed = self.snapshot
        self._failure: BaseException | None = None
        self._is_closed, self._process = False, os.getpid()

    def close(self) -> None:
        """Drop the commits that have not begun, and wait for the one that has."""
        self._is_closed = True
        if self._process == os.getpid():
            cancel_all(self._jobs)
        self._jobs.clear()
        self._failure = None
        self._pin.clear()

    def put_pages(self, page_keys: Ints, pages: Array) -> None:
        step = max(1, self.commit_bytes // pages.shape[1])
        for start in range(0, len(pages), step):
            self._puts.add_pages(page_keys[start : start + step], pages[start : start + step])
            self._hand_over(self.commit_bytes)

    def put_document(self, key: int, content: bytes) -> None:
        self._puts.add_document(key, content)
        self._hand_over(self.commit_bytes)

    def drop(self, sorted_keys: Ints) -> None:
        self._dropped.append(sorted_keys)

    def flush(self) -> None:
        self._hand_over()
        self._wait_for_commits(leaving=0)
        self._pin.clear()
        self.snapshot, self.serial = self.environment.pin(self._pin), new_serial()

    def _hand_over(self, least_bytes: int = 0) -> None:
        if self._puts.nbytes >= least_bytes and (self._puts.nbytes or self._dropped):
            self._wait_for_commits(leaving=_MOST_WAITING_COMMITS - 1)
            commit = partial(self._commit_after, self._jobs[-1] if self._jobs else None, self._puts, self._dropped)
            self._puts, self._dropped = Puts(self.header.layout), []
            if isinstance(self.environment, MemoryEnvironment):  # there is no disk to wait for
                return commit()
            self._jobs.append(job := Job(commit))
            job.start()

    def _wait_for_commits(self, leaving: int) -> None:
        self.environment.require_unforked()
        while len(self._jobs) > leaving:
            self._jobs[0].finish()
            self._jobs.popleft()
        if self._failure is not None:
            raise self._failure

    def _commit_after(self, previous: Job | None, puts: Puts, dropped: list[Ints]) -> None:
        try:
            if previous is not None:
                previous.finish()
            if self._failure is None and not self._is_closed:
                self._committed = puts.commit(self.environment, self._committed, dropped)
        except BaseException as failure:
            self._failure = failure
