"""Importing Numba takes longer than all of `kdstore info`, so modules that need it load on first use."""

import importlib
from collections.abc import Callable
from types import ModuleType

from kdstore import forking


def import_module(name: str) -> ModuleType:
    """Import a module while no thread can fork, since a child would wait for ever on a half-made import."""
    with forking.postponed():
        return importlib.import_module(name)


def submodules_on_demand(package: str) -> Callable[[str], ModuleType]:
    """A module-level `__getattr__` by which `package.name` imports that submodule."""

    def load(name: str) -> ModuleType:
        try:
            return import_module(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{package}.{name}":
                raise
            raise AttributeError(f"module {package!r} has no attribute {name!r}") from None

    return load
