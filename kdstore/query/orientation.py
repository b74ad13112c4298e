"""Tells exactly which side of a line a point is on, for when rounding leaves that in doubt."""

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.structs import Float64s

TERMS = 12  # the room that `side_of` needs
_SPLITTER = 2.0**27 + 1  # Veltkamp's: it rounds a float to 26 bits


@compiled
def _add(terms: Float64s, count: int, value: float) -> None:
    """Add a value to an exact sum: a row of terms whose bits do not overlap, the least first."""
    for i in range(count):
        total = value + terms[i]
        share = total - value
        terms[i], value = (value - (total - share)) + (terms[i] - share), total
    terms[count] = value


@inlined
def _halves(value: float) -> tuple[float, float]:
    high = value * _SPLITTER - (value * _SPLITTER - value)
    return high, value - high


@compiled
def _add_product(terms: Float64s, count: int, left: float, right: float) -> None:
    (left_high, left_low), (right_high, right_low), product = _halves(left), _halves(right), left * right
    rest = product - left_high * right_high - left_low * right_high - left_high * right_low
    _add(terms, count, left_low * right_low - rest)
    _add(terms, count + 1, product)


@compiled
def side_of(edge: Float64s, x: float, y: float, terms: Float64s) -> float:
    """Return a number above 0 if the point is left of the edge (x0, y0, x1, y1), and 0 if it is on its line."""
    x0, y0, x1, y1 = edge[0], edge[1], edge[2], edge[3]
    _add_product(terms, 0, x0, y1)
    _add_product(terms, 2, -y0, x1)
    _add_product(terms, 4, x1, y)
    _add_product(terms, 6, -y1, x)
    _add_product(terms, 8, x, y0)
    _add_product(terms, 10, -y, x0)
    top = TERMS - 1
    while top > 0 and terms[top] == 0:
        top -= 1
    return float(terms[top])
