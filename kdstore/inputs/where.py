"""Checks a `where` filter, and turns each of its comparisons into the ranges of keys that pass."""

import operator
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs import arrays, sequences
from kdstore.inputs.arguments import show
from kdstore.inputs.fields import place_of
from kdstore.inputs.values import is_missing, keys_around
from kdstore.results import Label
from kdstore.storage.fields import CATEGORY, Field, FieldRow

Ranges = list[tuple[int, int]]  # sorted and apart; both ends are included

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERATORS = ("==", "!=", *_ORDERS, "in", "not in", "is", "is not")
_PLAIN_VALUES = frozenset({int, float, bool})
_FORMS = "one (field, op, value), a list of them that must all hold, or a list of such lists of which one must"


class Term(NamedTuple):
    place: int  # of its field
    ranges: Ranges | None  # None if just the missing values pass


Where = list[list[Term]]  # a record passes if it passes all the terms of any one clause


class Categories(Protocol):
    """A category's dictionary."""

    def find(self, values: Iterable[Label]) -> list[int]: ...
    def all_values(self) -> list[Any]: ...


def as_where(where: Any, row: FieldRow, category_of: Callable[[int], Categories]) -> Where:
    return [[_as_term(term, row, category_of) for term in clause] for clause in _as_clauses(where)]


def as_key(where: Any) -> tuple[Any, ...] | None:
    """Return a key by which to remember a filter, if it is one or more terms on plain numbers that must all hold."""
    terms = (where,) if type(where) is tuple else tuple(where) if type(where) is list else (None,)
    types = [type(term[2]) if type(term) is tuple and len(term) == 3 else None for term in terms]
    is_plain = _PLAIN_VALUES.issuperset(types) and all(type(term[0]) is type(term[1]) is str for term in terms)
    return (*terms, *types) if is_plain else None


def has_iterator(where: Any) -> bool:
    """Tell whether checking the filter would use up some of its values."""
    return any(hasattr(term[-1], "__next__") for clause in _as_clauses(where) for term in clause)


def require_condition(where: Any) -> None:
    """Refuse a filter that is empty, and so would match everything."""
    if where is None or not all(_as_clauses(where)):
        raise InvalidInputError(f"where is {show(where)}, which sets no condition: to delete everything, use a box")


def _is_term(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) > 0 and isinstance(value[0], str)


def _as_clauses(where: Any) -> Any:
    if _is_term(where):
        return [[where]]
    if isinstance(where, (tuple, list)):
        if all(map(_is_term, where)):
            return [where]
        if all(isinstance(clause, (tuple, list)) and all(map(_is_term, clause)) for clause in where):
            return where
    raise InvalidInputError(f"where must be {_FORMS}; not {show(where)}")


def _as_term(term: Any, row: FieldRow, category_of: Callable[[int], Categories]) -> Term:
    if len(term) != 3:
        raise InvalidInputError(f"where must be {_FORMS}; but it has {show(term)}")
    name, op, value = term
    field = row.fields[place := place_of(row, name)]
    try:
        if not isinstance(op, str) or (op := "==" if op == "=" else op) not in OPERATORS:
            raise ValueError(f"the op must be one of {', '.join(OPERATORS)}")
        if (value is None) != (op in ("is", "is not")):
            raise ValueError("None goes only with 'is' and 'is not', and they go only with None")
        if value is None:
            return Term(place, None if op == "is" else [(field.least, field.greatest)])
        if field.type == CATEGORY:
            return Term(place, _ranges(field, op, value, category_of(place)))
        return Term(place, (_known_ranges if type(value) in _PLAIN_VALUES else _ranges)(field, op, value, None))
    except ValueError as reason:
        raise InvalidInputError(f"where has {show(tuple(term))}: {reason}") from None


def _ranges(field: Field, op: str, value: Any, categories: Categories | None) -> Ranges:
    least, greatest = field.least, field.greatest
    values = [each for each in (_as_list(value) if op.endswith("in") else [value]) if not is_missing(each)]
    if categories is not None:
        if not all(isinstance(each, str) for each in values):
            raise ValueError("the field is a category, and its values are text")
        if op in _ORDERS and values:
            values = [each for each in categories.all_values() if _ORDERS[op](each, value)]
        ranges = [(code, code) for code in categories.find(values) if code]
    else:
        ranges = [keys_around(field, each) for each in values]
        if op in _ORDERS and ranges:
            above, below = ranges[0]
            ends = {"<": (least, above - 1), "<=": (least, below), ">": (below + 1, greatest), ">=": (above, greatest)}
            ranges = [ends[op]]
    ranges = _merged(ranges, least, greatest)
    if op in ("!=", "not in"):
        starts, stops = [least, *(last + 1 for _, last in ranges)], [*(first - 1 for first, _ in ranges), greatest]
        return _merged(list(zip(starts, stops, strict=True)), least, greatest)
    return ranges


# A service asks much the same again and again.
_known_ranges = lru_cache(maxsize=1024, typed=True)(_ranges)


def _as_list(values: Any) -> Any:
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes)) or getattr(values, "ndim", 1) != 1:
        raise ValueError("'in' and 'not in' take a collection of values")
    is_column = isinstance(values, np.ndarray) or sequences.is_arrow(values)
    return sequences.as_items(values) if is_column else arrays.as_list(values, "values")


def _merged(ranges: Ranges, least: int, greatest: int) -> Ranges:
    merged: Ranges = []
    for first, last in sorted(ranges):
        first, last = max(first, least), min(last, greatest)
        if first <= last and merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        elif first <= last:
            merged.append((first, last))
    return merged
