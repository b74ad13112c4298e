"""Sums the products of the weights of pairs. The sums are in whole numbers, so they do not depend on their order.

A weight becomes a multiple of a unit that is about 2**-62 of the greatest. Larger numbers are in digits of 31 bits.
"""

import math
from fractions import Fraction

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.structs import Int64s
from kdstore.pages.page import Entry
from kdstore.pairs.blocks import Pairing, bin_of, places_of
from kdstore.pairs.cells import Cells, second_child
from kdstore.pairs.sharing import rounds
from kdstore.pairs.traversal import PairSink
from kdstore.pairs.trees import Tree
from kdstore.records import fields, string_ids
from kdstore.results import Floats
from kdstore.space.base import Space
from kdstore.tree.walk import rows_of

MOST_RECORDS = 2**31 - 1  # so that the sum of a digit over a cell cannot overflow
_DIGIT_BITS, _DIGIT_MASK, _DIGITS = 31, 2**31 - 1, 6


@inlined
def _digits_of(high: int, low: int) -> tuple[int, int, int]:
    high += low >> _DIGIT_BITS
    return low & _DIGIT_MASK, high & _DIGIT_MASK, high >> _DIGIT_BITS


@inlined
def _add_product(total: Int64s, place: int, left: int, right: int) -> None:
    total[place] += left * right & _DIGIT_MASK
    total[place + 1] += left * right >> _DIGIT_BITS


class Sums(PairSink):
    totals: Int64s  # the digits for each bin. Python takes them before they can overflow.
    # For each side: the weights by ordinal, and for each cell the sums of their high and low digits.
    first_weights: Int64s
    first_sums: Int64s
    second_weights: Int64s
    second_sums: Int64s

    def take_cells(self, pairing: Pairing, first: int, second: int, bin: int) -> bool:
        if pairing.is_one_side and first == second:
            return False  # its halves can be taken against each other
        one = _digits_of(self.first_sums[2 * first], self.first_sums[2 * first + 1])
        other = _digits_of(self.second_sums[2 * second], self.second_sums[2 * second + 1])
        for i in range(3):
            for j in range(3):
                _add_product(self.totals + bin * _DIGITS, i + j, one[i], other[j])
        return True

    def take_found(self, space: Space, pairing: Pairing) -> None:
        limits = pairing.reaches if pairing.is_reduced else pairing.radii
        for pair in range(pairing.found):
            i, j = places_of(pairing.places, pair)
            bin = bin_of(pairing.values[pair], limits, pairing.least_bin, pairing.bins - 1)
            one, other = (
                self.first_weights[pairing.first.ordinal_of(i)],
                self.second_weights[pairing.second.ordinal_of(j)],
            )
            _add_pair(self.totals + bin * _DIGITS, one, other)


@compiled
def _add_pair(total: Int64s, one: int, other: int) -> None:
    _add_product(total, 0, one & _DIGIT_MASK, other & _DIGIT_MASK)
    _add_product(total, 1, one & _DIGIT_MASK, other >> _DIGIT_BITS)
    _add_product(total, 1, one >> _DIGIT_BITS, other & _DIGIT_MASK)
    _add_product(total, 2, one >> _DIGIT_BITS, other >> _DIGIT_BITS)


@kernel
def _sum_cells(cells: Cells, count: int, weights: Int64s, sums: Int64s) -> None:
    for index in range(count - 1, -1, -1):
        cell, own = cells[index], sums + 2 * index
        for ordinal in range(cell.start, cell.start + cell.count if cell.page else 0):
            own[0] += weights[ordinal] >> _DIGIT_BITS
            own[1] += weights[ordinal] & _DIGIT_MASK
        for digit in range(0 if cell.page else 2):
            own[digit] = own[2 + digit] + sums[2 * second_child(cells, index) + digit]


class Weights:
    """One field of a tree's chosen records, as multiples of `unit`. The other records weigh nothing."""

    def __init__(self, tree: Tree, place: int) -> None:
        if tree.count > MOST_RECORDS:
            raise InvalidInputError(f"weights take up to {MOST_RECORDS:,} records, and the store has {tree.count:,}")
        values, greatest = _read(tree, place)
        exponent = math.frexp(greatest)[1] - 2 * _DIGIT_BITS
        self.unit, self.values = Fraction(2) ** exponent, values.view(np.int64)
        for some in tree.job.steps(len(values), 3 * values.itemsize):
            self.values[some] = np.rint(np.ldexp(values[some], -exponent))
        self.sums = tree.job.zeros(tree.reader, 2 * len(tree.cells), np.int64)
        _sum_cells(tree.cells, len(tree.cells), self.values, self.sums)


def _read(tree: Tree, place: int) -> tuple[Floats, float]:
    """Return the values by ordinal, and the greatest size of any."""
    reader, values, greatest = tree.reader, tree.job.zeros(tree.reader, tree.count, np.float64), 0.0
    for start, stop in tree.steps():
        cells = tree.cells[start:stop]
        if not len(cells := cells[cells["page"] > 0]):
            continue
        leaves = np.zeros(len(cells), Entry.dtype)
        leaves["page"], leaves["count"] = cells["page"], cells["count"]
        rows = rows_of(reader, leaves)
        [(name, column)] = fields.decode(reader, rows.column(reader.layout.field_column), [place]).items()
        column, some = (
            np.ma.filled(column.astype(np.float64), math.nan),
            slice(first := cells["start"][0], first + len(rows)),
        )
        if tree.wanted:
            column[tree.marks[some] != tree.wanted] = 0
        if not np.isfinite(column).all():
            [record_id] = string_ids.public(reader, rows.ids[~np.isfinite(column)][:1]).tolist()
            raise InvalidInputError(
                f"the weight {name!r} of id {record_id!r} is missing or infinite: leave such records out with where"
            )
        values[some], greatest = column, max(greatest, float(abs(column).max()))
    return values, greatest


def sum_pairs(first: Tree, second: Tree, radii: Floats, places: tuple[int, int]) -> Floats:
    """Return, for each of some ascending radii, the sum over the pairs within it of the product of two fields."""
    one = Weights(first, places[0])
    other = one if second is first else Weights(second, places[1])
    totals = np.zeros((len(radii), _DIGITS), object)

    def new_sink() -> Sums:
        return Sums(np.zeros(totals.shape, np.int64), one.values, one.sums, other.values, other.sums)

    for sinks in rounds(first, second, radii, new_sink, "pairs"):
        for sink in sinks:
            totals += sink.totals.astype(object)
            sink.totals[:] = 0
    sums = totals.dot(np.array([1 << _DIGIT_BITS * place for place in range(_DIGITS)], object)).cumsum()
    return np.array([_nearest_float(total * one.unit * other.unit) for total in sums])


def _nearest_float(value: Fraction) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
