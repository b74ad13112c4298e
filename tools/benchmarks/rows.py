"""What a benchmark row is: a name, its targets, and a way to get its figures."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


class Skipped(Exception):
    """The row needs something that this run was not given."""


class Mismatch(Exception):
    """An answer differs from the one that it was checked against."""


class Baseline(str):
    """The name of a figure that is not another library's: kdstore in other conditions, or a floor under any library."""


@dataclass
class Figures:
    """One measurement. In every unit, less is better."""

    ours: float
    unit: str
    peers: dict[str, float] = field(default_factory=dict)
    note: str = ""
    # A condition of the row, other than its figure, that did not hold.
    unmet: str = ""
    # Data for the report's summaries and plots.
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """A least ratio to the best of the peers `against` (all, if empty), or else a ceiling on our figure."""

    text: str
    ratio: float | None = None
    against: tuple[str, ...] = ()
    ceiling: float | None = None

    def judge(self, figures: Figures) -> dict[str, Any]:
        ratio = None
        if self.ceiling is not None:
            met = figures.ours <= self.ceiling
        else:
            assert self.ratio is not None
            ratio = ratio_to_best(figures, self.against)
            met = ratio is not None and ratio >= self.ratio
        return {"text": self.text, "ratio": ratio, "met": bool(met and not figures.unmet)}


@dataclass(frozen=True)
class Row:
    """Listing rows is free: only `measure` builds anything."""

    name: str
    measure: Callable[[], Figures]
    targets: tuple[Target, ...] = ()


def as_cell(measure: Callable[[], Figures], line: str, column: str) -> Figures:
    """Measure a row that the page shows as one cell of a table."""
    figures = measure()
    figures.extra |= {"line": line, "column": column}
    return figures


def ratio_to_best(figures: Figures, against: tuple[str, ...] = ()) -> float | None:
    """Return the best figure of those named, or else of the other libraries, over ours. Above 1 we win."""
    names = against or [name for name in figures.peers if not isinstance(name, Baseline)]
    chosen = [value for name, value in figures.peers.items() if name in names]
    return min(chosen) / figures.ours if chosen else None


def faster(times: float, than: str, against: tuple[str, ...] | None = None) -> Target:
    """`than` names the one peer, or describes the group `against`."""
    text = f"level with {than}" if times == 1 else f"{times:g}x {than}"
    return Target(text, times, (than,) if against is None else against)


def within(times: float, of: str, against: tuple[str, ...] | None = None) -> Target:
    return Target(f"within {times:g}x of {of}", 1 / times, (of,) if against is None else against)


def at_most(ceiling: float, unit: str) -> Target:
    return Target(f"at most {ceiling:,g} {unit}", ceiling=ceiling)


def require(condition: object, claim: str) -> None:
    if not condition:
        raise Mismatch(f"expected that {claim}")


def short(count: int) -> str:
    """1M, 100k or 10, as row names spell counts."""
    for size, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return str(count)
