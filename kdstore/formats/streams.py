"""Opens input, and creates output so that it appears whole or not at all."""

import codecs
import gzip
import io
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, BinaryIO, TextIO, cast

from kdstore.errors import InvalidInputError, StorageError
from kdstore.formats.access import widest_mode

FilePath = str | os.PathLike[str]
FractionRead = Callable[[], float | None]

LONGEST_LINE = 16 << 20
_NEW_FILE_MODE = 0o666
_CONTROL_CODES = re.compile(rb"[\0-\x08\x0e-\x1a]")


def suffix(path: FilePath) -> str:
    """Return the extension that names a file's format: `csv` for `Points.CSV.gz`."""
    return Path(os.fspath(path).lower().removesuffix(".gz")).suffix[1:]


def open_text_input(path: str, encoding: str, stack: ExitStack) -> tuple[TextIO, FractionRead]:
    """Open a file or `-` as text, unzipped. Also return a gauge of how much has been read."""
    raw = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115 - the stack closes it
    size = os.path.getsize(path) if path != "-" and os.path.isfile(path) else 0
    stream = stack.enter_context(gzip.GzipFile(fileobj=raw)) if path.lower().endswith(".gz") else raw
    head = stream.peek(1024)[:1024] if hasattr(stream, "peek") and encoding == "utf-8-sig" else b""
    if len(_CONTROL_CODES.findall(head)) > 1 and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidInputError(
            "it is a binary file of an unknown kind; see --type for the kinds that can be read, "
            "unpack an archive, and save an old workbook as .xlsx or CSV"
        )
    text = io.TextIOWrapper(cast(BinaryIO, stream), encoding, newline="")
    stack.callback(text.detach)  # or it would close standard input
    return text, lambda: raw.tell() / size if size else None


def lines_of(text: IO[str], first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), first):
        if len(line) > LONGEST_LINE:
            raise InvalidInputError(f"line {number} is longer than the limit of {LONGEST_LINE:,} characters")
        yield line


def first_of(texts: Iterator[str], count: int, size: int, least: int) -> list[str]:
    """Take so many texts, or fewer that have this size together, but no fewer than `least`."""
    taken = []
    for text in islice(texts, count):
        taken.append(text)
        if (size := size - len(text)) <= 0 and len(taken) >= least:
            break
    return taken


@contextmanager
def new_file(path: FilePath, force: bool, store: str) -> Iterator[IO[bytes]]:
    """Write `path`, no more readable than `store`, and gzipped if it ends in `.gz`. `-` is standard output."""
    if path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with _whole_file(Path(path), force, store) as raw:
        if os.fspath(path).lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=raw) as zipped:
                yield cast(BinaryIO, zipped)
        else:
            yield raw


@contextmanager
def _whole_file(path: Path, force: bool, store: str) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        # A pipe or a device must be written to, not replaced.
        with path.open("wb") as out:
            yield out
        return
    if path.exists() and not force:
        raise InvalidInputError(f"{path} exists; pass --force to overwrite it")
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        replaces = target.exists()
        mode = widest_mode(store, target) & (target.stat().st_mode if replaces else _NEW_FILE_MODE)
        # Narrowing the mode later would not shut out a reader who had opened the file by then.
        out = open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115 - closed below
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
    try:
        with out:
            if replaces:
                partial.chmod(mode)  # the umask is for new files only
            yield out
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
