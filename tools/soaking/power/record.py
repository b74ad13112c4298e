"""Records the workload's system calls with strace, since LMDB writes from C, and turns them into events."""

import itertools
import os
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from soaking.children import run_module
from soaking.power import workload
from soaking.power.disk import ROOT
from soaking.power.events import Called, Event, Killed, Link, Resize, Sync, Write

# A change made by any other call is missed, and then the replayed files differ from the real ones.
_CALLS = (
    "open openat dup dup2 dup3 fcntl lseek write writev pwrite64 pwritev ftruncate fsync fdatasync "
    "mkdir mkdirat rename renameat renameat2 unlink unlinkat rmdir"
)
_LONGEST_WRITE = 1 << 26
_CALL = re.compile(r"(\w+)\((.*)\) += (\d+)(?:<(.*)>(?:\(deleted\))?| .*)?")
_DESCRIPTOR = re.compile(r"(\d+)<([^>]*)>")
_STRING = re.compile(r'"([^"]*)"')
_PATH = re.compile(r'(?:<([^>]*)>, )?"([^"]*)"')


def record(root: Path, seed: int) -> dict[str, list[Event]]:
    """Run the workload in a new folder, and return the events on each of its disks."""
    root = root.resolve()
    for disk in workload.DISKS:
        (root / disk).mkdir(parents=True)
    trace = root / "trace"
    # A question mark lets a call be missing on this architecture. -y adds each descriptor's path, and -xx writes hex.
    calls = ",".join(f"?{call}" for call in _CALLS.split())
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-y", "-xx", f"-s{_LONGEST_WRITE}", f"-etrace={calls}"]
    run_module(workload.__name__, root, seed, under=[*strace, f"-o{trace}"])
    interpreter = _Interpreter(root)
    with trace.open() as lines:
        for call in _successful_calls(lines):
            interpreter.take(*call)
    return interpreter.events


def _successful_calls(lines: Iterable[str]) -> Iterator[tuple[str, str, int, str]]:
    """Yield each call's name, arguments, result and the path that it opened, in the order in which they ended."""
    unfinished = {}
    for line in lines:
        thread, text = line.rstrip().split(maxsplit=1)
        if text.endswith("<unfinished ...>"):
            unfinished[thread] = text.removesuffix(" <unfinished ...>")
            continue
        if text.startswith("<..."):
            text = unfinished.pop(thread) + text.partition("resumed>")[2]
        if call := _CALL.fullmatch(text):
            yield call[1], call[2], int(call[3]), _text(call[4] or "")


def _bytes(escaped: str) -> bytes:
    return bytes.fromhex(escaped.replace("\\x", ""))


def _text(escaped: str) -> str:
    return os.fsdecode(_bytes(escaped)) if escaped.startswith("\\x") else escaped


@dataclass
class _OpenFile:
    events: list[Event]
    node: int
    syncs_each_write: bool
    offset: int = 0


class _Interpreter:
    """Follows names and descriptors as the kernel does. Processes take turns, so they need no telling apart."""

    def __init__(self, root: Path) -> None:
        self.events: dict[str, list[Event]] = {disk: [] for disk in workload.DISKS}
        self._root = root
        self._nodes = {root / disk: ROOT for disk in workload.DISKS}
        self._numbers = itertools.count(ROOT + 1)
        self._open: dict[int, _OpenFile | None] = {}
        self._open_before_call = self._open

    def take(self, call: str, arguments: str, result: int, opened: str) -> None:
        if call.startswith("open"):
            self._open[result] = self._opened(Path(opened), arguments)
        elif call.startswith(("mkdir", "rename", "unlink", "rmdir")):
            self._change_names(call, [Path(_text(folder), _text(name)) for folder, name in _PATH.findall(arguments)])
        elif descriptor := _DESCRIPTOR.match(arguments):
            path = Path(_text(descriptor[2]))
            file = self._open.get(int(descriptor[1])) if path.is_relative_to(self._root) else None
            if opened:  # the descriptor was duplicated
                self._open[result] = file
            elif path == self._root / workload.NOTES:
                self._note(*pickle.loads(_bytes(_STRING.search(arguments)[1])))
            elif file is not None:
                self._use(file, path.name, call, arguments, result)

    def _note(self, disk: str, note: Event) -> None:
        self.events[disk].append(note)
        if isinstance(note, Called):
            self._open_before_call = self._open.copy()
        elif isinstance(note, Killed):  # back to the parent's descriptors
            self._open = self._open_before_call

    def _opened(self, path: Path, arguments: str) -> _OpenFile | None:
        # A spill file has no name, so nothing of it outlives a power loss.
        if (events := self._events_at(path)) is None or "O_TMPFILE" in arguments:
            return None
        if path not in self._nodes:
            self._create(path, makes_folder=False)
        elif "O_TRUNC" in arguments:
            events.append(Resize(self._nodes[path], 0))
        return _OpenFile(events, self._nodes[path], "O_DSYNC" in arguments or "O_SYNC" in arguments)

    def _use(self, file: _OpenFile, name: str, call: str, arguments: str, result: int) -> None:
        last_argument = arguments.rpartition(" ")[2]
        if call == "lseek":
            file.offset = result
        elif call == "ftruncate":
            file.events.append(Resize(file.node, int(last_argument)))
        elif call in ("fsync", "fdatasync"):
            file.events.append(Sync(file.node, name))
        elif "write" in call:
            content = b"".join(map(_bytes, _STRING.findall(arguments)))[:result]
            if call.startswith("pwrite"):
                file.events.append(Write(file.node, int(last_argument), content))
            else:
                file.events.append(Write(file.node, file.offset, content))
                file.offset += result
            if file.syncs_each_write:
                file.events.append(Sync(file.node, name, last_write_only=True))

    def _change_names(self, call: str, paths: list[Path]) -> None:
        path = paths[0]
        if (events := self._events_at(path)) is None:
            return
        if call.startswith("mkdir"):
            self._create(path, makes_folder=True)
        elif call.startswith("rename"):
            target = paths[1]
            assert target.parent == path.parent, "a rename between folders is not modelled"
            events.append(Link(self._nodes[path.parent], {path.name: None, target.name: self._nodes[path]}))
            for moved in [known for known in self._nodes if known.is_relative_to(path)]:
                self._nodes[target / moved.relative_to(path)] = self._nodes.pop(moved)
        else:
            del self._nodes[path]
            events.append(Link(self._nodes[path.parent], {path.name: None}))

    def _create(self, path: Path, makes_folder: bool) -> None:
        self._nodes[path] = node = next(self._numbers)
        self._events_at(path).append(Link(self._nodes[path.parent], {path.name: node}, makes_folder))

    def _events_at(self, path: Path) -> list[Event] | None:
        return self.events.get(path.relative_to(self._root).parts[0]) if self._root in path.parents else None
