"""Each suite is a module whose `rows(bench)` lists its rows and whose docstring says what they cover."""

import importlib
from types import ModuleType

USUAL = (
    "grid",
    "queries",
    "single",
    "loads",
    "updates",
    "service",
    "family",
    "records",
    "spaces",
    "whole",
    "wide",
    "calls",
    "commands",
    "files",
    "startup",
    "big",
)
# These take many minutes each, so they run only when named.
LONG = ("window", "billion")
# What `compare` runs unless it is told otherwise, and what it can run.
COMPARED = ("queries", "single", "loads", "updates", "records", "calls", "commands", "files")
COMPARABLE = tuple(name for name in USUAL if name != "big")
ALL = USUAL + LONG


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
