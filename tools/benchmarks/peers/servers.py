"""Runs a peer's server, which listens only on a socket in a private folder."""

import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO, Any

START_SECONDS = 60


class Server:
    """`options` are those of every process that it starts."""

    def __init__(self, name: str, folder: str, log: IO[str]) -> None:
        self._name, self.folder, self._log = name, folder, log
        self.options: dict[str, Any] = {"cwd": folder, "env": {}, "stdout": log, "stderr": log}

    def prepare(self, command: Sequence[Any]) -> None:
        if subprocess.run(command, **self.options).returncode:
            raise self._failure()

    @contextmanager
    def running(self, command: Sequence[Any], connect: Callable[[], Any], not_yet: type[Exception]) -> Iterator[Any]:
        """Start the server, and yield the first connection that does not raise `not_yet`. Afterwards it is stopped."""
        with subprocess.Popen(command, **self.options) as process:
            try:
                with closing(self._connect(process, connect, not_yet)) as connection:
                    yield connection
            finally:
                process.send_signal(signal.SIGINT)  # a fast shutdown, for PostgreSQL and for Redis

    def _connect(self, process: subprocess.Popen[bytes], connect: Callable[[], Any], not_yet: type[Exception]) -> Any:
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            try:
                return connect()
            except not_yet:
                time.sleep(0.05)
        raise self._failure()

    def _failure(self) -> RuntimeError:
        self._log.seek(0)
        return RuntimeError(f"{self._name} did not start:\n{self._log.read()[-3000:]}")


@contextmanager
def private_server(name: str) -> Iterator[Server]:
    """Yield a server that is yet to be started. Afterwards its folder is removed."""
    # The scratch folder may be closed to other users, or have too long a path for a socket.
    with tempfile.TemporaryDirectory(prefix=f"{name.lower()}-") as folder, tempfile.TemporaryFile("w+") as log:
        yield Server(name, folder, log)
