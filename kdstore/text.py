"""Turns users' values into text that a terminal or a spreadsheet will not act on."""

import base64
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import orjson

from kdstore.errors import InvalidInputError

# Control codes, and the marks that reorder a line.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NOTHING = object()


def printable(text: str) -> str:
    """Spell out the control codes in `text`, the way JSON spells them."""
    return text if text.isprintable() else _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def inert(text: str) -> str:
    """Put an apostrophe before `text` if a spreadsheet would take it for a formula."""
    return "'" + text if _FORMULA.match(text) else text


def looks_made_inert(text: str) -> bool:
    """Tell whether `inert` may have put the apostrophe before `text`."""
    return text.startswith("'") and bool(_FORMULA.match(text, 1))


def to_json(value: Any) -> str:
    """Return one line of JSON. Bytes become base64, keys become text, and NaN and infinity become null."""
    return printable(json_bytes(value).decode())


def json_bytes(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """Encode a value of any depth. `default` converts the types that neither JSON nor msgpack has."""
    try:
        return orjson.dumps(value, default)
    except TypeError:
        return b"".join(_pieces(value, default))


def _pieces(value: Any, default: Callable[[Any], Any] | None = None) -> Iterator[bytes]:
    """Write what orjson refuses. There is no recursion, since a payload may be nested deeper than Python allows."""
    # Each entry is some punctuation, and the value that follows it.
    stack: list[tuple[bytes, Any]] = [(b"", value)]
    while stack:
        before, item = stack.pop()
        yield before
        item = _plain(item)
        if isinstance(item, dict):
            brackets, members = b"{}", [(orjson.dumps(_key(key)) + b":", each) for key, each in item.items()]
        elif isinstance(item, list | tuple):
            brackets, members = b"[]", [(b"", each) for each in item]
        else:
            yield b"" if item is _NOTHING else _scalar(item, default)
            continue
        yield brackets[:1]
        stack.append((brackets[1:], _NOTHING))
        stack += reversed([(b"," * (place > 0) + key, each) for place, (key, each) in enumerate(members)])


def _scalar(value: Any, default: Callable[[Any], Any] | None) -> bytes:
    try:
        return orjson.dumps(value, default)
    except TypeError as error:
        raise InvalidInputError(f"{value!r:.60} cannot be written as JSON: {error}") from error


def _plain(value: Any) -> Any:
    """Replace a value of a type that only msgpack has."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, msgpack.ExtType):
        return {"ext": value.code, "data": value.data}
    if isinstance(value, msgpack.Timestamp):
        return {"seconds": value.seconds, "nanoseconds": value.nanoseconds}
    return value


def _key(key: Any) -> str:
    plain = _plain(key)
    return plain if isinstance(plain, str) else b"".join(_pieces(plain)).decode()
