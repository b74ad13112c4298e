"""What the names of columns say about a store's axes. Files and frames follow this one rule.

The axes of a geo or a sky store are known, so columns are matched to them by name. Other stores do not record
what their axes are. There, columns keep their order, and names that cast doubt on that order are refused.
"""

import re
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from itertools import chain, product

from kdstore.errors import InvalidInputError

GLOBE = ("latitude", "longitude")
SKY = ("declination", "right ascension")
SPHERES = {"geo": GLOBE, "sky": SKY[::-1]}  # the axes of these metrics, in order
CARTESIAN = ("x", "y", "z")

# Names in more dimensions than this are features, not a position.
_MOST_NAMED_AXES = 3
_MOST_CANDIDATES = 100  # for each axis of a sphere, since every pair is tried
# Words end at anything but a letter, and inside camelCase.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SPELLINGS = {
    "latitude": r"\blat\b|latitud",
    "longitude": r"\b(lon|lng|long)\b|longitud",
    "declination": r"\b(de|dec|decl)( ?j)?\b|declination",
    "right ascension": r"\bra( ?j)?\b|ascension",
}
_LETTERS = {
    "latitude": "lat(itude?)?",
    "longitude": "lng|long?(itude?)?",
    "declination": "de(c(l(ination)?)?)?",
    "right ascension": "ra|right.?ascension",
}
_NO_POSITION = re.compile(r"^e\b|\b(err|unc|sig|std|corr|pm|prec|acc)")
# What may stand for each axis inside a word.
_ABBREVIATIONS = (
    {"lat": "latitude", "lon": "longitude", "long": "longitude", "lng": "longitude"},
    {"de": "declination", "dec": "declination", "decl": "declination", "ra": "right ascension"},
    {axis: axis for axis in CARTESIAN},
)
_FOR_FRAMES = "pass a plain array, such as frame.to_numpy(), with its columns in the order of the store's axes"


@lru_cache(maxsize=64)
def axis_names(dim: int, metric: str | float) -> tuple[str, ...]:
    """Return what output calls the coordinates. Each set is also recognised on input."""
    if metric in SPHERES:
        return ("lat", "lon") if metric == "geo" else ("ra", "dec")
    return CARTESIAN[:dim] if dim <= len(CARTESIAN) else tuple(f"x{axis}" for axis in range(1, dim + 1))


def unused(name: str, taken: Container[str], suffix: str) -> str:
    while name in taken:
        name += suffix
    return name


def field_headings(names: Iterable[str], axes: Iterable[str]) -> dict[str, str]:
    """Return the column of each field. It has the field's name, unless a record's own column has."""
    own, headings = {"id", "label", "payload", *axes}, {name: name for name in names}
    for name in [name for name in headings if name in own]:
        headings[name] = unused(name, own.union(headings.values()), "_field")
    return headings


def store_order(names: Sequence[object], dim: int, metric: str | float, way_out: str = _FOR_FRAMES) -> list[int]:
    """Return the position in `names` of the column for each of the store's axes.

    If the names leave that in doubt, the error ends with `way_out`.
    """
    if len(names) != dim:
        raise InvalidInputError(f"the store has {dim} axes, but there are {len(names)} columns: {listing(names)}")
    axes = named_axes(names)
    if metric in SPHERES:
        return _on_sphere(names, axes, str(metric), way_out)
    if set(GLOBE) <= set(axes):
        raise InvalidInputError(
            f"the columns are {listing(names)}, but the store's metric is not geo, "
            f"so it is not known whether latitude or longitude comes first; {way_out}"
        )
    if set(axes) <= set(CARTESIAN) and axes != sorted(axes):
        raise InvalidInputError(
            f"the columns {listing(names)} are not in the order x, y, z, "
            f"and the store does not record the order of its axes; reorder them, or {way_out}"
        )
    return list(range(dim))


def named_axes(names: Sequence[object]) -> list[str]:
    """Return the axis that each name stands for: one from `GLOBE`, `SKY` or `CARTESIAN`, or else an empty string."""
    if len(names) > _MOST_NAMED_AXES:
        return [""] * len(names)
    return list(_named_axes(tuple(map(_as_text, names))))


def sphere_pairs(names: Sequence[object], axes: Sequence[str]) -> list[tuple[int, ...]]:
    """Return the positions of each two names that could be these axes of a sphere, in their order.

    Errors and motions do not count. If some pairs are alike but for the axis, only they do.
    """
    texts = [_as_text(name) for name in names]
    candidates = [
        [at for at, text in enumerate(texts) if re.search(_LETTERS[axis], text, re.IGNORECASE)][:_MOST_CANDIDATES]
        for axis in axes
    ]
    candidates = [[at for at in some if not _NO_POSITION.search(" ".join(_words(texts[at])))] for some in candidates]
    pairs = [pair for pair in product(*candidates) if named_axes([texts[at] for at in pair]) == list(axes)]
    rests = {at: re.sub("|".join(_LETTERS[axis] for axis in axes), "", texts[at].lower()) for at in chain(*pairs)}
    if GLOBE[0] in axes:
        pairs = [pair for pair in pairs if rests[pair[0]] not in ("g", "e")]  # GLAT and ELAT are on the sky
    alike = [pair for pair in pairs if rests[pair[0]] == rests[pair[1]]]
    return alike or [pair for pair in pairs if GLOBE[0] in axes or len(_words(texts[pair[1]])) < _MOST_NAMED_AXES]


def _as_text(name: object) -> str:
    """Join the levels of a name such as ("lon", "mean"), and leave out what is not text."""
    return " ".join(part for part in (name if isinstance(name, tuple) else [name]) if isinstance(part, str))


@lru_cache(maxsize=64)
def _named_axes(names: tuple[str, ...]) -> tuple[str, ...]:
    words = [_words(name) for name in names]
    axes = [_angle(" ".join(each)) for each in words]
    # Alone, "de" and "dec" are more often something else.
    if not set(SKY) <= set(axes):
        axes = ["" if axis in SKY else axis for axis in axes]
    if any(axes):
        return tuple(axes)
    # Names that are alike but for the axis need no break between words: RAdeg and DEdeg, or posx and posy.
    lowered = [name.strip().lower() for name in names]
    for spellings in _ABBREVIATIONS:
        readings = [_readings(name, spellings) for name in lowered]
        for rest in chain(*readings):
            found = tuple(reading.get(rest, "") for reading in readings)
            if len(set(found) - {""}) > 1:
                return found
    return tuple(axes)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _angle(words: str) -> str:
    for system in GLOBE, SKY:
        if len(found := [axis for axis in system if re.search(_SPELLINGS[axis], words)]) == 1:
            return found[0]
    return ""


def _readings(name: str, spellings: dict[str, str]) -> dict[tuple[str, str], str]:
    """Map the text before and after each spelling of an axis in `name` to that axis."""
    return {
        (name[: match.start()], name[match.end() :]): axis
        for spelling, axis in spellings.items()
        for match in re.finditer(spelling, name)
    }


def _on_sphere(names: Sequence[object], axes: list[str], metric: str, way_out: str) -> list[int]:
    first, second = axes
    if first and first == second:
        needed = " and a ".join(SPHERES[metric])
        raise InvalidInputError(f"a {metric} store needs a {needed}, but {listing(names)} are both {first}s")
    if any(axes) and any({"rad", "radian", "radians"}.intersection(_words(str(name))) for name in names):
        raise InvalidInputError(
            f"the columns {listing(names)} are named as radians, but a {metric} store takes degrees"
        )
    if metric == "sky":
        return [1, 0] if first in (GLOBE[0], SKY[0], "y") or second in (GLOBE[1], SKY[1], "x") else [0, 1]
    # In most files x is the longitude, but surveyors call the northward axis x.
    if axes == ["x", "y"]:
        raise InvalidInputError(
            f"a geo store takes latitude first, but the columns are {listing(names)}; "
            f"if {names[1]!r} is the latitude, put it first, and otherwise {way_out}"
        )
    return [1, 0] if first in (GLOBE[1], SKY[1]) or second in (GLOBE[0], SKY[0]) else [0, 1]


def listing(names: Sequence[object], most: int = 8) -> str:
    return ", ".join(map(repr, list(names)[:most])) + ", ..." * (len(names) > most)
