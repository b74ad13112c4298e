"""Defines every exception that kdstore raises."""


class Error(Exception):
    """This is the base of all kdstore errors."""


class InvalidInputError(Error, ValueError):
    """An argument or a row cannot be used. Nothing was changed."""


class DuplicateIdError(Error):
    """An inserted id is already in the store, or is repeated."""


class MissingIdError(Error, KeyError):
    """An id is not in the store."""

    # KeyError would put the message in quotes.
    __str__ = Exception.__str__


class StoreNotFoundError(Error):
    """There is no store at the path."""


class ReadOnlyError(Error):
    """A write was tried on a store that is open for reading only."""


class BusyError(Error):
    """Another writer holds the store."""


class CorruptStoreError(Error):
    """Stored bytes are damaged."""


class StorageError(Error, OSError):
    """The file system refused an operation, or the format is one that this release cannot read."""


# A write that raises one of these has changed nothing.
REFUSALS = InvalidInputError, DuplicateIdError, MissingIdError
