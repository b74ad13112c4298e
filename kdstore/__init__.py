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
from kdstore.results import Batch, Cells, Groups, Neighbors, Progress

__all__ = [
    "Batch",
    "BusyError",
    "Cells",
    "CorruptStoreError",
    "DuplicateIdError",
    "Error",
    "Groups",
    "InvalidInputError",
    "MissingIdError",
    "Neighbors",
    "Progress",
    "ReadOnlyError",
    "StorageError",
    "StoreNotFoundError",
]
