"""Mistakes that the debug mode catches. The mode is chosen at import, so `test_debug` gives these a process."""

import numpy as np
import pytest

from kdstore.jit import compress, debug, simd
from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.gil import Gil, kernel_with_gil, let_go, new_gil
from kdstore.jit.memory import clear, copy, struct_view, view
from kdstore.jit.structs import Bytes, Float64s, Int64s, Pointer, Struct, address_of

SIZE = 20


class Bag(Struct):
    size: int
    values: Int64s
    raw: Bytes
    gil: Gil


as_gils = struct_view(Gil)


@compiled
def read(values, at):
    return values[at]


def write(values, at):
    values[at] = 1


def copy_struct(values, at):
    as_gils(values, 8 * at)[0] = as_gils(values, 0)[0]


def write_field(values, at):
    as_gils(values, 8 * at)[0].thread_state = 1


# Each access, and how many items from `at` on it reaches.
ACCESSES = {
    "read": (lambda values, at: read(values, at), 1),
    "write": (write, 1),
    "view": (lambda values, at: view(values, 8 * at + 7, np.int16)[0], 2),
    "read field": (lambda values, at: as_gils(values, 8 * at)[0].thread_state, 1),
    "write field": (write_field, 1),
    "copy struct": (copy_struct, 3),
    "copy to": (lambda values, at: copy(values + at, values, 4), 4),
    "copy from": (lambda values, at: copy(values, values + at, 4), 4),
    "clear": (lambda values, at: clear(values + at, 4), 4),
    "load": (lambda values, at: simd.smallest(simd.load(values + at)), 16),
    "store": (lambda values, at: simd.store(values + at, simd.splat(1, values)), 16),
    "append": (lambda values, at: compress.append(values + at, simd.splat(1, values), -1), 16),
}


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    """The cache tells kernels apart by name, and knows nothing of this file's code."""
    monkeypatch.setattr(kernel, "_cache_file", lambda *_: None)


@pytest.mark.parametrize("name", ACCESSES)
def test_an_access_may_reach_each_end_and_no_further(name):
    function, reach = ACCESSES[name]
    access, values = kernel(function), np.zeros(3 * SIZE, np.int64)[SIZE:-SIZE]
    for at in 0, SIZE - reach:
        access(values, at)
    for at in -1, SIZE - reach + 1:
        with pytest.raises(IndexError, match="reached outside"):
            access(values, at)


def test_a_pointer_field_has_the_extent_of_its_array_unless_it_is_a_bare_address():
    access, values = kernel(lambda bag, at: read(bag.values, at)), np.arange(9)
    assert access(Bag(values=values[:3]), 2) == 2
    assert access(Bag(values=address_of(values[:3])), 3) == 3
    for bag in Bag(values=values[:3]), Bag():
        with pytest.raises(IndexError, match=r"^read reached outside"):
            access(bag, 3)


def test_a_pointer_that_outlives_its_array_is_caught():
    def keep(bag, values):
        bag.values = values

    bag, values, first = Bag(), np.arange(9), kernel(lambda bag: bag.values[0])
    kernel(keep)(bag, values[4:])
    assert first(bag) == 4
    del values
    with pytest.raises(IndexError):
        first(bag)


def test_tags_are_used_again():
    assert all(debug.tagged(np.empty(1)) > debug.ADDRESS_MASK for _ in range(len(debug.EXTENTS) + 1))


def test_a_kernel_that_fails_a_check_takes_the_gil_back():
    def search(gil, values):
        let_go(gil)
        return values[1]

    with pytest.raises(IndexError):
        kernel_with_gil(search)(gil := new_gil(), np.zeros(1))
    assert gil.thread_state == -1


def test_a_pointer_field_takes_only_its_dtype():
    floats = np.zeros(2)
    assert Bag(raw=floats).raw is floats
    with pytest.raises(TypeError, match=r"Bag\.values points to int64, but was given float64"):
        Bag(values=floats)
    with pytest.raises(TypeError, match=r"Bag\.gil points to Gil"):
        Bag().gil = Bag()
    with pytest.raises(ValueError, match="not C-contiguous"):
        Bag(values=np.arange(4)[::2])


def test_an_annotated_parameter_takes_only_its_dtype():
    @kernel
    def add(floats: Float64s, raw: Bytes, anything: Pointer):
        return floats[0] + raw[0] + anything[0]

    ints = np.ones(1, np.int32)
    assert add(np.ones(1), ints, ints) == 3
    with pytest.raises(TypeError, match=r"`floats` of .*add points to float64, but was given int32"):
        add(ints, ints, ints)


def test_a_struct_takes_only_its_fields():
    for mistake in lambda: Bag(sise=1), lambda: Bag().set(sise=1), lambda: setattr(Bag(), "sise", 1):
        with pytest.raises(AttributeError, match="the struct Bag has no field 'sise'"):
            mistake()
