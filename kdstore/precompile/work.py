"""The kinds of work that can be prepared for."""

from enum import IntEnum, auto


class Work(IntEnum):
    BUILD = auto()  # writing a new generation, or filling an empty store
    EDIT = auto()  # that, and changing a tree in place
    DELETE = auto()  # those, and finding what to delete
    SALVAGE = auto()
    ANY = auto()
