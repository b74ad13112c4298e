"""Each suite is a module whose `rows(bench)` lists its rows and whose docstring says what they cover."""

import importlib
from types import ModuleType

USUAL = (
    "queries",
    "loads",
    "updates",
    "family",
    "wide",
    "calls",
    "commands",
    "admin",
    "files",
    "startup",
    "big",
)
# These take many minutes each, so they run only when named.
LONG = ("window", "billion")
ALL = USUAL + LONG


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
