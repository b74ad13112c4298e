"""Checks the fields that a caller declares, names or fills."""

import datetime
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs import arrays, sequences
from kdstore.inputs.arguments import as_text, is_bare, show
from kdstore.inputs.labels import MAX_LABEL_BYTES, distinct_values
from kdstore.inputs.values import ATTOSECONDS, NO_TIME, is_missing, key_of
from kdstore.results import Array
from kdstore.storage.fields import CATEGORY, MAX_FIELDS, TYPES, Field, FieldRow, GivenFields, Keys

_FEW_VALUES = 8  # are quicker one by one than as an array


def as_declared(fields: Any, what: str = "fields") -> tuple[Field, ...]:
    """Check a mapping from names to types."""
    if not isinstance(fields, Mapping):
        raise InvalidInputError(f"{what} must map names to types, such as {{'seats': 'int32'}}, not {show(fields)}")
    require_few(len(fields))
    for name in fields:
        if not as_text(name, MAX_LABEL_BYTES):
            raise InvalidInputError(f"a field's name is text of 1 to {MAX_LABEL_BYTES} bytes, not {show(name)}")
    return tuple(Field(str(name), _as_type(name, kind)) for name, kind in fields.items())


def require_few(count: int) -> None:
    if count > MAX_FIELDS:
        raise InvalidInputError(f"a store has at most {MAX_FIELDS} fields, not {count}: keep the others in payloads")


def place_of(row: FieldRow, name: Any, is_wanted: bool = True) -> int:
    """Return a field's place, or say which fields there are."""
    if isinstance(name, str) and name in row.places:
        return row.places[name]
    existing = f"the store's fields are {', '.join(map(repr, row.places))}" if row.fields else "the store has none"
    advice = (
        f". To add it, with its values from the payloads, call db.alter(add={{{show(name)}: TYPE}}) "
        "or run: kdstore alter STORE --add NAME:TYPE"
    )
    raise InvalidInputError(f"{show(name)} is not a field: {existing}{advice * is_wanted}")


def as_weight(row: FieldRow, name: Any) -> int:
    """Return the place of a field of numbers."""
    field = row.fields[place := place_of(row, name)]
    if field.type == CATEGORY or field.kind == "M":
        raise InvalidInputError(f"a weight must be a number, but the field {name!r} is {field.type}")
    return place


def as_places(row: FieldRow, names: Any, are_wanted: bool = True) -> list[int]:
    """Check one field's name or several. None stands for all."""
    if names is None:
        return list(range(len(row.fields)))
    is_one = isinstance(names, (str, bytes)) or not isinstance(names, Iterable) or getattr(names, "ndim", 1) == 0
    return [place_of(row, name, are_wanted) for name in ([names] if is_one else names)]


def as_mapping(fields: Any) -> Mapping[str, Any]:
    """Return the columns of `fields=`, which may also be a table."""
    if isinstance(fields, Mapping):
        return fields
    if names := arrays.column_names(fields, is_one_row=False):
        return {name: fields[name] for name in names}
    raise InvalidInputError(f"fields must map each field's name to its values, not {show(fields)}")


def check_fields(row: FieldRow, fields: Any, count: int, first_row: int, is_single: bool) -> tuple[Array, GivenFields]:
    """Return the field rows of a write, and what `records.fields` needs to store them."""
    columns, categories = {}, {}
    for name, values in as_mapping(fields).items():
        field = row.fields[place := place_of(row, name)]
        values = (
            [values] if is_single or is_bare(values) else sequences.copy_column(values, count, f"values of {name!r}")
        )
        if field.type == CATEGORY:
            categories[place], codes = _categories(field, values, first_row)
            keys, present = Keys(codes, codes > 0)
        else:
            keys, present = keys_of(field, values, first_row)
        if len(keys) != count:
            keys, present = keys.repeat(count), None if present is None else present.repeat(count)
        columns[place] = Keys(keys, present)
    return row.pack(columns, count), GivenFields(row, list(columns), categories)


def keys_of(field: Field, values: Any, first_row: int) -> Keys:
    """Check a column for a field that is not a category."""
    array, present = _as_array(values)
    if array is None or (converted := _convert(field, array, present)) is None:
        return _one_by_one(field, sequences.as_items(values), first_row)
    keys, present, fits = converted
    if fits is not None and not (fits := fits if present is None else fits | ~present).all():
        row = int(fits.argmin())
        _one_by_one(field, [array[row]], first_row + row)
        raise InvalidInputError(f"the values of {field.name!r} changed while they were read")
    return Keys(keys, None) if present is None or present.all() else Keys(keys * present, present)


def as_category(value: Any) -> str:
    if (text := as_text(value, MAX_LABEL_BYTES)) is None:
        raise ValueError(f"a category is text of up to {MAX_LABEL_BYTES} bytes")
    return text


def refusal(field: Field, value: Any, row: int, reason: object) -> InvalidInputError:
    shown = show(value.item() if isinstance(value, (np.number, np.bool_, np.str_)) else value)
    shown = str(value) if isinstance(value, (datetime.date, np.datetime64)) else shown
    return InvalidInputError(f"field {field.name!r} in row {row} is {shown}: {reason}")


def _as_type(name: str, kind: Any) -> str:
    try:
        found = CATEGORY if isinstance(kind, str) and kind == CATEGORY else np.dtype(kind or "O").name
    except (TypeError, ValueError, SyntaxError, OverflowError):
        found = ""
    found = "datetime64[us]" if found == "datetime64" else found
    if found not in TYPES:
        raise InvalidInputError(f"the type of field {name!r} must be one of {', '.join(TYPES)}; not {show(kind)}")
    return found


def _categories(field: Field, values: Any, first_row: int) -> tuple[list[Any], Array]:
    def check(value: Any, row: int) -> str | None:
        try:
            return None if is_missing(value) else as_category(value)
        except ValueError as reason:
            raise refusal(field, value, row, reason) from None

    return distinct_values(values, first_row, check)


def _one_by_one(field: Field, values: Any, first_row: int) -> Keys:
    keys, present = [], []
    for row, value in enumerate(values, first_row):
        value = value[()] if type(value) is np.ndarray else value
        present.append(is_present := not is_missing(value))
        try:
            keys.append(key_of(field, value) if is_present else 0)
        except ValueError as reason:
            raise refusal(field, value, row, reason) from None
    return Keys(np.array(keys, field.key_dtype), None if all(present) else np.array(present))


def _as_array(values: Any) -> tuple[Array | None, Array | None]:
    """Return a column as a plain array, if that changes no value; and which values are present, if some may not be."""
    if isinstance(values, np.ndarray):
        mask = getattr(values, "mask", None)
        return np.asarray(values), None if mask is None or mask.ndim == 0 else ~mask
    if sequences.is_arrow(values):
        return sequences.numbers_in_arrow(values)
    if len(values) > _FEW_VALUES and (types := {*map(type, values)}) in ({int}, {float}, {bool}):
        return arrays.as_array(values, "values", "fb" if types != {int} else "i", types), None
    return None, None


def _convert(field: Field, array: Array, present: Array | None) -> tuple[Array, Array | None, Array | None] | None:
    """Do what `key_of` does, for a whole array. Returns the keys, which are present, and which the field can hold."""
    given, kind, fits = array.dtype.kind, field.dtype.kind, None
    if given not in {"M": "M", "b": "biuf"}.get(kind, "iuf") or array.itemsize > 8:
        return None
    if given in "fM":
        present = array == array if present is None else present & (array == array)
    if given == "M":
        ticks, fits = _convert_times(field, array)
        return ticks, present, fits
    with np.errstate(all="ignore"):
        values = array.astype(field.dtype, copy=False)
    if kind == "f" and not np.can_cast(array.dtype, field.dtype):
        fits = np.isfinite(values) | np.isinf(array)
    elif not np.can_cast(array.dtype, field.dtype):
        least, greatest = (0, 1) if kind == "b" else (np.iinfo(field.dtype).min, np.iinfo(field.dtype).max)
        exact = array.astype(np.float64) if given == "f" else array
        fits = (least <= exact) & (exact < greatest + 1) & (given != "f" or exact == np.floor(exact))
    return field.to_keys(values), present, fits


def _convert_times(field: Field, times: Array) -> tuple[Array, Array | None]:
    """NumPy's own casts would cut off finer digits, and overflow in silence."""
    unit, steps = np.datetime_data(times.dtype)
    if unit not in ATTOSECONDS:
        return _convert_times(field, times.astype("datetime64[D]"))
    ticks = times.astype(times.dtype.newbyteorder("="), copy=False).view(np.int64)
    given, wanted = steps * ATTOSECONDS[unit], ATTOSECONDS[np.datetime_data(field.dtype)[0]]
    if given == wanted:
        return ticks, None
    common, greatest = np.gcd(given, wanted, dtype=object), field.greatest
    factor, divisor = min(given // common, greatest), min(wanted // common, greatest)
    whole, rest = np.divmod(ticks, divisor)
    return whole * factor, (rest == 0) & (abs(whole) <= greatest // factor) | (ticks == NO_TIME)
