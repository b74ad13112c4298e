"""What Linux knows: hardware, I/O counters, the file cache, and other processes' time and memory."""

import mmap
import os
import platform
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite.binding import get_host_cpu_name

PAGE = mmap.PAGESIZE
CORES = len(os.sched_getaffinity(0))
KDSTORE = (sys.executable, "-m", "kdstore")
# The name alone would keep the host's features.
FOR_AVX2 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": ""}
# Each with the flag that shows it in /proc/cpuinfo, widest first.
INSTRUCTION_SETS = {"AVX-512": "avx512f", "AVX2": "avx2", "NEON": "asimd"}
LIBRARIES = "numpy numba lmdb scipy pykdtree flannrust napf rtree opencv-python-headless faiss-cpu scikit-learn"


class Finished(NamedTuple):
    """A process that succeeded."""

    seconds: float
    stdout: str
    stderr: str
    peak_private_mib: float


def widest_instructions() -> str:
    processor = _fields("/proc/cpuinfo")
    flags = processor.get("flags", processor.get("Features", "")).split()
    return next((name for name, flag in INSTRUCTION_SETS.items() if flag in flags), platform.machine())


def choose_instructions(native: bool) -> str:
    """Set what kernels will be compiled for, here and in child processes, and return its name."""
    for name in FOR_AVX2:
        os.environ.pop(name, None)
    if widest_instructions() != "AVX-512":
        return widest_instructions()
    # Unless a processor is named, kdstore would take the AVX2 kernels that an earlier run left in the cache.
    os.environ.update({"NUMBA_CPU_NAME": get_host_cpu_name()} if native else FOR_AVX2)
    return "AVX-512" if native else "AVX2"


def describe(instructions: str) -> dict[str, str]:
    memory = int(_fields("/proc/meminfo")["MemTotal"].split()[0]) / 2**20
    processor = _fields("/proc/cpuinfo")
    # A virtual machine may give many generations of processor one name.
    details = [f"{name} {processor[name]}" for name in ("cpu family", "model") if name in processor]
    model = f"{processor.get('model name', platform.machine())} ({', '.join([*details, widest_instructions()])})"
    versions = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
    return {
        "hardware": f"{model}, {CORES} cores, {memory:.0f} GiB of RAM, {platform.system()}",
        "instructions": instructions,
        "versions": ", ".join(versions + [f"{name} {version(name)}" for name in LIBRARIES.split()]),
    }


@contextmanager
def one_core() -> Iterator[None]:
    """Pin every thread of this process, and so those it starts, to one core: `load` has no `workers`."""

    def pin(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    allowed = os.sched_getaffinity(0)
    pin({min(allowed)})
    try:
        yield
    finally:
        pin(allowed)


def io_bytes(counter: str) -> int:
    """`read_bytes` counts what came from the disk, and `wchar` what went to write calls."""
    return int(_fields("/proc/self/io")[counter])


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder))


def make_warm(folder: Path) -> None:
    """Read the files into the page cache, which some virtual machines empty of whatever lies idle."""
    for path in files_in(folder):
        if path.name not in ("lock.mdb", "write.lock") and not path.name.endswith("-shm"):  # closing one drops locks
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass


def make_cold(folder: Path) -> None:
    """Drop the files from the page cache. Close them first: mapped pages stay."""
    for path in files_in(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(command: Sequence[Any], env: dict[str, str] | None = None, cap: int | None = None) -> Finished:
    """Run a process to its end. Under a `cap` in bytes on its private memory, also watch that memory."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        with subprocess.Popen(words, stdout=stdout, stderr=stderr, env=os.environ | (env or {})) as process:
            peak = _watch(process, cap) if cap else 0.0
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(words)} exited with {process.returncode}:\n{stderr.read()[-3000:]}")
        return Finished(seconds, stdout.read(), stderr.read(), peak)


def _watch(process: subprocess.Popen[bytes], cap: int) -> float:
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
    peak = 0
    while process.poll() is None:
        # A process that has just ended has no memory lines.
        peak = max(peak, int(_fields(f"/proc/{process.pid}/status").get("RssAnon", "0").split()[0]))
        time.sleep(0.01)
    return peak / 1024


def _fields(path: str) -> dict[str, str]:
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}
