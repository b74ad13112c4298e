"""Makes a filter that a caller gave once fit to serve many calls."""

from collections.abc import Iterator, KeysView, ValuesView
from typing import Any

from kdstore.inputs.arrays import as_list

_NESTED = (list, tuple, Iterator, KeysView, ValuesView)


def reusable(value: Any, what: str) -> Any:
    """Copy lists and tuples, at any depth, with a list in place of each iterator or view of a dict.

    An iterator would be used up by its first call, and a view cannot be pickled.
    """
    if not isinstance(value, _NESTED):
        return value
    items = as_list(value, what)
    if any(issubclass(kind, _NESTED) for kind in {*map(type, items)}):
        items = [reusable(item, what) for item in items]
    return tuple(items) if isinstance(value, tuple) else items
