"""Reads plain arguments in kernels: numbers, and lists, tuples and vectors of them.

These functions accept a part of what `kdstore.inputs` does, with the same meaning. They name no errors.
"""

import math

import numpy as np

from kdstore.jit import objects
from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import view
from kdstore.jit.objects import ARRAY, Object, constant, data_of, drop, is_in_set, tuple_item, type_of
from kdstore.jit.structs import Float64s

NOT_AN_INTEGER = -2  # no id, count or option has this value
MOST_ITEMS = 2**16  # a longer collection is not worth reading with the GIL held
_MOST_TO_INSERT = 16  # so few ids are sorted in less time than it takes to call NumPy

_INTEGER_TYPES = frozenset({int, *(np.dtype(letter).type for letter in "bBhHiIlLqQ")})
_FLOAT, _INT = constant("float", float), constant("int", int)
_LIST, _TUPLE = constant("list", list), constant("tuple", tuple)
_INTEGERS = constant("integer_types", _INTEGER_TYPES)
_REALS = constant("real_types", _INTEGER_TYPES | {float, np.float16, np.float32, np.float64})
_LABELS = constant("label_types", _INTEGER_TYPES | {str, np.str_})
_COLLECTIONS = constant("collection_types", frozenset({list, tuple, set, frozenset, range, np.ndarray}))
INT64, FLOAT64 = constant("int64", np.dtype(np.int64)), constant("float64", np.dtype(np.float64))
_DOUBLE, _SINGLE, _BYTE, _LONG = b"dfBl"  # the letters of dtypes


@compiled
def as_real(value: Object) -> float:
    """Return a number as a float, and NaN for anything else."""
    if type_of(value) != _FLOAT() and is_in_set(_REALS(), type_of(value)) != 1:
        return math.nan
    number = objects.to_float(value)
    return math.nan if number == -1 and objects.raised_error() else float(number)


@compiled
def as_integer(value: Object) -> int:
    """Return a whole number, and `NOT_AN_INTEGER` for anything else."""
    if type_of(value) != _INT() and is_in_set(_INTEGERS(), type_of(value)) != 1:
        return NOT_AN_INTEGER
    number = objects.to_int(value)
    return NOT_AN_INTEGER if number == -1 and objects.raised_error() else int(number)


@inlined
def may_be_label(value: Object) -> bool:
    return bool(is_in_set(_LABELS(), type_of(value)) == 1)


@compiled
def read_point(value: Object, point: Float64s, dim: int) -> bool:
    """Copy the coordinates of one point, and tell whether it was one. Their range is not checked."""
    if type_of(value) == ARRAY():
        (length, stride, letter), data = objects.describe_vector(value), data_of(value)
        if length != dim:
            return False
        if letter in (_DOUBLE, _SINGLE, _BYTE):
            for axis in range(dim):
                if letter == _DOUBLE:
                    point[axis] = view(data, axis * stride, np.float64)[0]
                else:
                    point[axis] = view(data, axis * stride, np.float32)[0] if letter == _SINGLE else data[axis * stride]
            return True
    elif (type_of(value) != _LIST() and type_of(value) != _TUPLE()) or objects.length_of(value) != dim:
        return False
    items, axis = objects.tuple_of(value), 0
    while items and axis < objects.length_of(items) == dim:
        point[axis] = as_real(tuple_item(items, axis))
        if math.isnan(point[axis]):
            break
        axis += 1
    drop(items)
    return axis == dim


@compiled
def read_points(value: Object, points: Float64s, dim: int, most: int) -> int:
    """Copy a batch of up to `most` points, and return how many they are. Returns 0 for anything else."""
    is_sequence = type_of(value) == ARRAY() or type_of(value) == _LIST() or type_of(value) == _TUPLE()
    if objects.raised_error() or not (is_sequence and 0 < objects.length_of(value) <= most):
        return 0
    rows, done = objects.tuple_of(value), 0
    count = objects.length_of(rows) if rows else 0
    while done < count <= most and read_point(tuple_item(rows, done), points + done * dim, dim):
        done += 1
    drop(rows)
    return done if done == count else 0


@compiled
def new_items(value: Object, most: int) -> Object:
    """Make a tuple of a collection's items, or of one bare value. Returns 0 if there are more than `most`."""
    if is_in_set(_COLLECTIONS(), type_of(value)) == 1:
        return int(objects.tuple_of(value)) if 0 <= objects.length_of(value) <= most else 0
    items = objects.new_tuple(1)
    if items:
        objects.set_in_tuple(items, 0, objects.kept(value))
    return int(items)


@compiled
def new_ids(value: Object, most: int) -> Object:
    """Make an array of one id or of several, among which may be -1. Returns 0 for anything else."""
    count, stride, letter = objects.describe_vector(value) if type_of(value) == ARRAY() else (0, 0, 0)
    items = 0
    if letter != _LONG and count >= 0:
        items = new_items(value, most)
        count = objects.length_of(items) if items else -1
    array = objects.new_array(INT64(), count, 0) if 0 <= count <= most else 0
    for i in range(count if array else 0):
        record_id = as_integer(tuple_item(items, i)) if items else view(data_of(value), i * stride, np.int64)[0]
        if record_id < -1:
            drop(array)
            array = 0
            break
        view(data_of(array), 0, np.int64)[i] = record_id
    drop(items)
    return array


@compiled
def new_sorted_ids(value: Object) -> Object:
    """Like `new_ids`, in ascending order."""
    array = new_ids(value, MOST_ITEMS)
    count = objects.length_of(array) if array else 0
    if count > _MOST_TO_INSERT:
        objects.sort_array(array, 0, 0)  # along the first axis, by the default method
        return array
    for i in range(1, count):
        ids, at = view(data_of(array), 0, np.int64), i
        while at > 0 and ids[at] < ids[at - 1]:
            ids[at], ids[at - 1], at = ids[at - 1], ids[at], at - 1
    return array
