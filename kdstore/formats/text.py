"""Users' values as text that a terminal or a spreadsheet will not act on."""

import base64
import re
from typing import Any

import msgpack
import orjson

from kdstore.errors import InvalidInputError

# Control codes, and the marks that reorder a line.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")


def printable(text: str) -> str:
    """`text` with its control codes spelled out, the way JSON spells them."""
    return text if text.isprintable() else _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def inert(text: str) -> str:
    """`text` with an apostrophe in front if a spreadsheet would take it for a formula."""
    return "'" + text if _FORMULA.match(text) else text


def to_json(value: Any) -> str:
    """One line of JSON. Bytes become base64, keys become text, and NaN and infinity become null."""
    try:
        encoded = orjson.dumps(value)
    except TypeError:
        try:
            encoded = orjson.dumps(_plain(value))
        except (TypeError, RecursionError) as error:
            raise InvalidInputError(f"a payload cannot be written as JSON: {error}") from error
    return printable(encoded.decode())


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, msgpack.ExtType):
        return {"ext": value.code, "data": _plain(value.data)}
    if isinstance(value, msgpack.Timestamp):
        return {"seconds": value.seconds, "nanoseconds": value.nanoseconds}
    if isinstance(value, dict):
        return {_key(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _key(key: Any) -> str:
    plain = _plain(key)
    return plain if isinstance(plain, str) else orjson.dumps(plain).decode()
