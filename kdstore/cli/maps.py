"""These commands ask what maps need: polygons, grids and thinning."""

from typing import Any

import click
import numpy as np

from kdstore.axes import axis_names
from kdstore.cli import answers, arguments
from kdstore.cli.answers import session
from kdstore.cli.arguments import Point, command
from kdstore.errors import InvalidInputError
from kdstore.formats.rows import Results


def _shape(text: str) -> int | list[int]:
    try:
        counts = [int(part) for part in text.lower().replace("x", ",").split(",")]
    except ValueError:
        raise click.BadParameter(f"{text.strip()!r} is not a shape such as 256,256") from None
    return counts[0] if len(counts) == 1 else counts


@command("kdstore polygon cities.kd benelux.geojson --count")
@arguments.store
@click.argument("file", type=click.File("rb"))
@answers.count
@answers.options
@arguments.no_payload
def polygon(store: str, file: Any, count: bool, **given: Any) -> None:
    """Print the records in a polygon, edges included.

    FILE is GeoJSON or WKT, or - for standard input. In a geo store, its longitude comes first.
    """
    with session(store, given) as s:
        try:
            found = (s.view.count_polygon if count else s.view.in_polygon)(file.read(), **s.filters)
        except InvalidInputError as error:
            raise InvalidInputError(f"{file.name}: {error}") from error
        if isinstance(found, int):
            s.write_count(found)
        else:
            s.write_records(np.sort(found))


@command("kdstore grid cities.kd -90,-180 90,180 6,12")
@arguments.store
@click.argument("lo", type=arguments.point)
@click.argument("hi", type=arguments.point)
@click.argument("shape", type=_shape)
@answers.options
def grid(store: str, lo: Point, hi: Point, shape: int | list[int], **given: Any) -> None:
    """Print the count and the centroid of each occupied cell of a grid.

    LO and HI are the corners of its box, and SHAPE the number of cells on each axis. Cells are numbered from 0.
    """
    is_short = isinstance(shape, list) and len(lo) == len(hi) == len(shape)
    with session(store, given, *[] if is_short else [lo, hi]) as s:
        counts, centroids = s.view.grid(lo, hi, shape, **s.filters)
        axes, occupied = axis_names(s.view.dim, s.view.metric), counts.nonzero()
        cells = {f"{axis}_cell": numbers for axis, numbers in zip(axes, occupied, strict=False)}
        s.write([Results(cells | {"count": counts[occupied]} | dict(zip(axes, centroids[occupied].T, strict=True)))])


@command("kdstore thin cities.kd 10 --count")
@arguments.store
@click.argument("size", type=arguments.per_axis)
@answers.count
@answers.options
@arguments.no_payload
def thin(store: str, size: list[float], count: bool, **given: Any) -> None:
    """Print one record from each occupied cube: that with the least id, or the first string id.

    SIZE is the side of a cube, or one for each axis. In a geo or sky store it is in degrees.
    """
    with session(store, given) as s:
        ids = s.view.thin(size, **s.filters)
        if count:
            s.write_count(len(ids))
        else:
            s.write_records(ids)


COMMANDS = [polygon, grid, thin]
