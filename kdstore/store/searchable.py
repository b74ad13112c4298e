"""What all reads of a store, a snapshot and a transaction stand on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from kdstore import query
from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import FEW_IDS, as_flag, small_batch
from kdstore.results import Batch
from kdstore.storage.layout import Layout

if TYPE_CHECKING:
    from kdstore.pages.reader import Reader
    from kdstore.query.scope import Filters, Scope
    from kdstore.storage.header import Header

Item = TypeVar("Item")

_NUMBERS = float, int, np.number


class Searchable(ABC):
    """A query of shape `(dim,)` gets one answer, and one of shape `(n, dim)` gets n.

    Searches share these options. `labels` (one or several), `among` and `exclude` (ids), and `where` (conditions on
    fields) say which records count. `workers` is the most threads to use, or -1 for every core.
    """

    _layout: Layout  # its fields may be out of date, since another handle can alter them
    _memory: int  # the working budget

    @abstractmethod
    def _read(self) -> "Reader":
        """Return a reader for one call."""

    @abstractmethod
    def _header(self) -> "Header": ...

    def _read_for_long(self) -> "Reader":
        """Return a reader whose state outlasts this handle's."""
        return self._read()

    @property
    def dim(self) -> int:
        return self._layout.dim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def metric(self) -> str | float:
        return self._layout.metric

    @property
    def crs(self) -> str | None:
        return self._layout.crs

    @property
    def boxsize(self) -> tuple[float, ...] | None:
        return self._layout.boxsize or None

    @property
    def scale(self) -> tuple[float, ...] | None:
        return self._layout.scale or None

    @property
    def offset(self) -> tuple[float, ...] | None:
        return self._layout.offset or None

    def _single(self, kind: str, arguments: tuple[Any, ...]) -> Any:
        """Answer one query with plain arguments, in one kernel. None means that the general path must answer."""
        first, most = arguments[0], FEW_IDS if kind == "get" else self._layout.dim
        is_small = kind == "nearest" and type(first) in (np.ndarray, list, tuple) and getattr(first, "ndim", 2) == 2
        if not (_may_be_single(first, most) or (is_small and 0 < len(first) <= small_batch(self._layout))):
            return None
        with self._read() as reader:
            return query.single.answer(reader, kind, arguments)

    @staticmethod
    def _scope(
        reader: "Reader", filters: "Filters | None" = None, workers: int = -1, labelled_only: bool = False
    ) -> "Scope":
        """Return what a call searches. It takes over the reader."""
        scope = query.scope.Scope(reader, workers)
        if filters is None or (filters[0] is filters[1] is filters[2] is filters[3] is None and not labelled_only):
            return scope
        try:
            scope.narrow(filters, labelled_only)
            return scope
        except BaseException:
            with scope:
                raise

    def _iter_in(self, region: Any, payloads: bool, filters: "Filters") -> Iterator[Batch]:
        payloads, scope = as_flag(payloads, "payloads"), self._scope(self._read_for_long(), filters)
        chunks = query.in_region.stream_in(scope, region)
        return items_of(scope, zip(query.retrieval.as_batches(scope.reader, chunks, payloads)))


def _may_be_single(first: Any, most: int) -> bool:
    """Tell whether a call's first argument may be one point or a few ids. A batch should compile nothing for those."""
    if type(first) is np.ndarray:
        return first.ndim == 1 and len(first) <= most
    if type(first) is list or type(first) is tuple:
        return 0 < len(first) <= most and isinstance(first[0], _NUMBERS)
    return isinstance(first, _NUMBERS)


def items_of(scope: "Scope", chunks: Iterator[Iterable[Item]]) -> Iterator[Item]:
    """Yield the items of each chunk. It keeps the reader, and so its snapshot, until it ends or is dropped."""
    with scope:
        handle, items = scope.reader.environment.handle, iter(list[Item]())
        while True:
            if handle.is_open and (item := next(items, None)) is not None:
                yield item
                continue
            require_usable(scope.reader)
            if (chunk := next(chunks, None)) is None:
                return
            items = iter(chunk)


def require_usable(reader: "Reader") -> None:
    """Make sure that an iterator can go on."""
    if not reader.environment.handle.is_open:
        raise InvalidInputError("an iterator does not survive fork: make a new one in the child")
    reader.environment.require_uncut(reader.snapshot)
