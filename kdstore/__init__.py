"""SQLite for points: a durable, updatable kd-tree on LMDB."""

from kdstore.errors import (
    BusyError,
    CorruptStoreError,
    DuplicateIdError,
    Error,
    InvalidInputError,
    MissingIdError,
    ReadOnlyError,
    StorageError,
    StoreNotFoundError,
)
from kdstore.jit import sources  # noqa: F401  It notes the files before any that kernels bake in is imported.
from kdstore.results import Batch, Cells, Clusters, Fault, Grid, Groups, Neighborhoods, Neighbors, Pairs, Progress
from kdstore.store.opening import open, restore, salvage
from kdstore.store.store import Store
from kdstore.store.views import Snapshot, Transaction
from kdstore.store.writer import Writer

__all__ = [
    "Batch",
    "BusyError",
    "Cells",
    "Clusters",
    "CorruptStoreError",
    "DuplicateIdError",
    "Error",
    "Fault",
    "Grid",
    "Groups",
    "InvalidInputError",
    "MissingIdError",
    "Neighborhoods",
    "Neighbors",
    "Pairs",
    "Progress",
    "ReadOnlyError",
    "Snapshot",
    "StorageError",
    "Store",
    "StoreNotFoundError",
    "Transaction",
    "Writer",
    "open",
    "restore",
    "salvage",
]
