"""Work that waits for its first use. Importing Numba, for one, takes longer than all of `kdstore info`."""

import importlib
from collections.abc import Callable
from dataclasses import field
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kdstore import forking

Value = TypeVar("Value")


def import_module(name: str) -> ModuleType:
    """Import a module while no thread can fork, since a child would wait for ever on a half-made import."""
    with forking.postponed():
        return importlib.import_module(name)


def submodules_on_demand(package: str) -> Callable[[str], ModuleType]:
    """Return a module-level `__getattr__` by which `package.name` imports that submodule."""

    def load(name: str) -> ModuleType:
        try:
            return import_module(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{package}.{name}":
                raise
            raise AttributeError(f"module {package!r} has no attribute {name!r}") from None

    return load


class computed_once(Generic[Value]):
    """Like `functools.cached_property`, whose lock on Python 3.11 a forked child can inherit, held."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        value = self._compute(instance)
        setattr(instance, self._compute.__name__, value)
        return value

    if TYPE_CHECKING:

        def __set__(self, instance: Any, value: Value) -> None: ...


def derived() -> Any:
    """Mark an attribute of a dataclass that follows from the others."""
    return field(init=False, repr=False, compare=False)


class DeferredModule(ModuleType):
    """Stands in for the module of that name, which it imports when something in it is first used."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self.__name__), name)
