"""Parses `--where`. Nothing is ever evaluated.

filter    = both {"or" both}
both      = part {"and" part}
part      = "(" filter ")" | name comparison value | name ["not"] "in" "(" values ")" | name "is" ["not"] "null"
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from difflib import get_close_matches
from functools import reduce
from typing import Any, NamedTuple, NoReturn

import click
import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.fields import as_declared, place_of
from kdstore.inputs.values import from_text, is_missing
from kdstore.storage.fields import CATEGORY, Field, field_row

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<quoted>"(?:[^"]|"")*" | '(?:[^']|'')*' | `(?:[^`]|``)*`)
      | (?P<sign>[=!<>]=|<>|[=<>(),\[\]])
      | (?P<word>\d{4}-\d\d-\d\d\ \d\d:[\d:.Z+-]+ | [^\s=!<>(),\[\]"'`&|;][^\s=!<>(),\[\]"`&|;]*)
    )""",
    re.VERBOSE,
)
_COMPARISONS = {"=": "==", "<>": "!=", **{sign: sign for sign in ("==", "!=", "<", "<=", ">", ">=")}}
_AXIS = re.compile(r"lat|latitude|lon|lng|long|longitude|[xyz]|x[0-9]+")
_NULLS = ("null", "none", "missing")
_MOST_CLAUSES = 1024
_DEEPEST = 50


class _Token(NamedTuple):
    kind: str
    text: str


class _Term(NamedTuple):
    name: str
    op: str
    values: list[_Token]


Clauses = list[list[_Term]]
"""A record passes if it passes all the terms of any one clause."""


def parse(texts: Sequence[str]) -> Clauses | None:
    """Parse filters that must all hold."""
    return reduce(_both, (_Parser(text).whole() for text in texts)) if texts else None


def typed(clauses: Clauses | None, fields: Mapping[str, str]) -> Any:
    """Make the API's `where`, by reading each value as its field's type."""

    def term(name: str, op: str, tokens: list[_Token]) -> tuple[str, str, Any]:
        _require_field(name, fields)
        values = [_value(Field(name, fields[name]), op, each) for each in tokens]
        return name, op, values if op.endswith("in") else values[0] if values else None

    return clauses and [[term(*each) for each in clause] for clause in clauses]


def _require_field(name: str, fields: Mapping[str, str]) -> None:
    try:
        place_of(field_row(as_declared(fields)), name)
    except InvalidInputError as error:
        if hint := _hint(name.casefold(), fields):
            cause, stop, advice = str(error).rpartition(". To add it")
            raise InvalidInputError(f"{cause}. {hint}{stop.lstrip('.')}{advice}") from error
        raise


def _hint(name: str, fields: Mapping[str, str]) -> str | None:
    folded = {field.casefold(): field for field in fields}
    if name not in folded:
        if name in ("id", "label"):
            return f"To choose records by {name}, use {'--among' if name == 'id' else '--label'}."
        if _AXIS.fullmatch(name):
            return "To limit a coordinate, use the box command or --box."
    close = get_close_matches(name, folded, 1)
    return f"Did you mean {folded[close[0]]!r}?" if close else None


def _value(field: Field, op: str, token: _Token) -> Any:
    if field.type == CATEGORY:
        # Numbers and dates in an unusual form are imported as categories, and do not sort as text does.
        if token.kind == "word" and op[0] in "<>" and re.match(r"[+-]?\.?[0-9]", token.text):
            _refuse(f"{field.name!r} is a category, so {op} compares text; if that is meant, quote '{token.text}'")
        return token.text
    if op.endswith("in") and field.dtype.kind in "iuf" and re.match(r"[+-]?0[0-9]", token.text):
        _refuse(f"{token.text!r} has zeros in front; commas part a list's values, so write 1000 and not 1,000")
    try:
        value = from_text(field, token.text)
    except ValueError as reason:
        _refuse(f"{field.name!r} is {field.type}, and cannot be compared with {token.text!r}: {reason}")
    if (isinstance(value, Decimal) and value.is_nan()) or is_missing(value):
        _refuse(f"{token.text!r} is no value; to find missing ones, write: {field.name} is null")
    if field.dtype.kind in "iuf" and re.fullmatch(r"[+-]?[0-9]{1,400}", token.text):
        return int(token.text)
    if field.dtype.kind == "f":
        # A float32 that prints as 1.6 is what 1.6 means, though the two differ as float64.
        with np.errstate(over="ignore"):
            narrow = field.dtype.type(value)
        return float(narrow) if float(str(narrow)) == value else value
    return value


def _both(left: Clauses, right: Clauses) -> Clauses:
    if len(left) * len(right) > _MOST_CLAUSES:
        _refuse(f"it has over {_MOST_CLAUSES} alternatives; write 'in (...)' in place of 'or'")
    return [one + other for one in left for other in right]


def _refuse(reason: str) -> NoReturn:
    raise click.BadParameter(reason, param_hint="'--where'")


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text.strip(), 0

    def whole(self) -> Clauses:
        clauses = self._either(0)
        if self._at < len(self._text):
            self._expected("'and', 'or' or the end (text with spaces needs quotes)")
        return clauses

    def _either(self, depth: int) -> Clauses:
        clauses: Clauses = []
        while not clauses or self._skip("or"):
            both = self._part(depth)
            while self._skip("and"):
                both = _both(both, self._part(depth))
            clauses += both
        return clauses

    def _part(self, depth: int) -> Clauses:
        if depth > _DEEPEST:
            _refuse(f"its brackets are over {_DEEPEST} deep")
        if self._skip("("):
            clauses = self._either(depth + 1)
            self._require(")")
            return clauses
        name = self._operand("a field's name").text
        if self._skip("is"):
            op = "is not" if self._skip("not") else "is"
            self._require(*_NULLS)
            return [[_Term(name, op, [])]]
        if sign := self._skip(*_COMPARISONS):
            return [[_Term(name, _COMPARISONS[sign], [self._value()])]]
        op = "not in" if self._skip("not") else "in"
        if not self._skip("in"):
            self._expected("==, !=, <, <=, >, >=, in, not in, is or is not")
        closing = ")" if self._require("(", "[") == "(" else "]"
        values = []
        while not self._skip(closing):
            values.append(self._value())
            if self._require(",", closing) == closing:
                break
        return [[_Term(name, op, values)]]

    def _value(self) -> _Token:
        token = self._operand("a value")
        if token.kind == "word" and token.text.lower() in ("null", "none"):
            _refuse(f"write 'is null' or 'is not null' for missing values, or quote '{token.text}' to mean that text")
        return token

    def _operand(self, what: str) -> _Token:
        match = _TOKEN.match(self._text, self._at)
        if not match or match["sign"]:
            self._expected(what)
        self._at = match.end()
        if quoted := match["quoted"]:
            return _Token("quoted", quoted[1:-1].replace(quoted[0] * 2, quoted[0]))
        return _Token("word", match["word"])

    def _skip(self, *wanted: str) -> str | None:
        """Pass the next sign or keyword and return it, if it is one of these."""
        match = _TOKEN.match(self._text, self._at)
        if not match or (text := match[0].strip().lower()) not in wanted:
            return None
        self._at = match.end()
        return text

    def _require(self, *wanted: str) -> str:
        return self._skip(*wanted) or self._expected(" or ".join(map(repr, wanted)))

    def _expected(self, what: str) -> NoReturn:
        rest = self._text[self._at :].strip()
        place = f"at {rest[:40]!r}" if rest else f"after {self._text[-40:]!r}"
        _refuse(f'expected {what} {place}; a filter looks like "population >= 100000"')
