"""Two writing and four reading processes, with two threads each, while an admin compacts and takes backups."""

import shutil
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import kdstore
from soaking.children import Child
from soaking.ledger import LANES, Ledger

_READERS = 4
_SAMPLES = 120
_SECONDS_TO_LEVEL_OFF = 60


def run(folder: Path, seconds: float, seed: int) -> dict[str, Any]:
    ledger, db = Ledger(seed), kdstore.open(folder / "store", dim=2)
    ledger.begin(db)
    end = time.monotonic() + seconds

    def write(lane: int) -> Counter[str]:
        return _repeat(end, "commits", lambda: ledger.step(db, lane))

    def read(thread: int) -> Counter[str]:
        random = np.random.default_rng([seed, thread])
        if thread % 2:
            return _repeat(end, "pairs of single calls verified", lambda: ledger.verify_calls(db, random))
        return _repeat(end, "snapshots verified in full", lambda: ledger.verify_state(db, random))

    def administer(thread: int) -> Counter[str]:
        if thread:
            return _repeat(end, "backups verified", lambda: _back_up(db, ledger, folder / "backup"), seconds / 100)
        return _repeat(end, "compactions", db.compact, seconds / 50)

    with ExitStack() as stack:
        jobs = [(write, lane) for lane in range(0, LANES, 2)] + [(read, 2 * i) for i in range(_READERS)]
        children = [stack.enter_context(Child(_in_two_threads, *job)) for job in [*jobs, (administer, 0)]]
        samples = []
        while time.monotonic() < end - seconds / _SAMPLES:
            samples.append((db.info()["bytes"], sum(_private_bytes(child.pid) for child in children)))
            time.sleep(seconds / _SAMPLES)
        totals = sum((child.result() for child in children), Counter[str]())
    assert ledger.verify_state(db, np.random.default_rng(seed)) == ledger.acknowledged.tolist()
    assert db.check() == []
    db.close()
    return {**totals, **(_require_level(np.array(samples)) if seconds >= _SECONDS_TO_LEVEL_OFF else {})}


def _repeat(end: float, name: str, action: Callable[[], object], pause: float = 0) -> Counter[str]:
    done = Counter[str]()
    while not done or time.monotonic() < end:
        action()
        done[name] += 1
        time.sleep(pause)
    return done


def _in_two_threads(work: Callable[[int], Counter[str]], first: int) -> Counter[str]:
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(work, (first, first + 1)), Counter[str]())


def _back_up(db: kdstore.Store, ledger: Ledger, path: Path) -> None:
    before = ledger.acknowledged.copy()
    db.backup(path)
    with kdstore.open(path, readonly=True) as backup:
        assert backup.check() == []
        ledger.verify_state(backup, np.random.default_rng(0), before)
    shutil.rmtree(path)


def _private_bytes(pid: int) -> int:
    """0 where there is no /proc."""
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))


def _require_level(samples: Any) -> dict[str, str]:
    """The file's size swings with compactions and with how long readers are kept off the processor."""
    figures = {}
    for name, values, allowed in zip(("file", "private memory of all processes"), samples.T, (1.5, 1.05), strict=True):
        thirds = [np.median(part) / 1e6 for part in np.array_split(values, 3)]
        medians = " / ".join(f"{third:.1f}" for third in thirds)
        figures[name] = f"{medians} MB (the median of each third of the run), at most {values.max() / 1e6:.1f} MB"
        assert thirds[2] <= allowed * max(thirds[:2]), f"{name} did not level off: {medians} MB"
    return figures
