"""Draws a store's points, the tree's cells, and the work of one search. It needs the `plot` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kdstore.axes import axis_names
from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.streams import FilePath, new_file, suffix
from kdstore.inputs.arguments import as_queries
from kdstore.results import Array, Cells
from kdstore.store.store import Store
from kdstore.store.views import Snapshot

_PICTURE_TYPES = ("png", "svg", "pdf", "jpg")
_POINT, _CELL, _VISITED, _QUERY = "#6b7785", "#0b57d0", "#f5a623", "#d7263d"


def save(db: Store, path: FilePath, *, force: bool = False, **options: Any) -> None:
    """Write `figure(db, **options)` in the format that the extension names."""
    if suffix(path) not in _PICTURE_TYPES:
        raise InvalidInputError(f"cannot draw to {path}: end its name in .{', .'.join(_PICTURE_TYPES)}")
    with new_file(path, force, db.path) as out:
        figure(db, **options).savefig(out, format=suffix(path), dpi=130, bbox_inches="tight")


def figure(
    db: Store,
    *,
    axes: Sequence[str | int] | None = None,
    query: Any = None,
    k: int = 10,
    cells: int = 512,
    points: int = 200_000,
) -> Any:
    """Draw a Matplotlib figure of about `points` points and at most `cells` cells.

    `axes` are the two to draw, by name or by number from 1. With `query`, a second panel shows its `k`
    neighbours and the leaves that the search had to scan.
    """
    names = axis_names(db.dim, db.metric)
    plane = _plane(names, axes)
    if query is not None:
        # As the store reads it: by its names, and with the longitude wrapped.
        queries, is_single = as_queries(query, db._layout)
        if not is_single:
            raise InvalidInputError(f"query must be one point, not an array of shape {queries.shape}")
        query = queries[0]
    picture = require("matplotlib.figure", "plot").Figure(layout="constrained")
    with db.snapshot() as view:
        sample = view.sample(points) if points else np.empty((0, db.dim))
        across, up = np.ptp(_project(sample, plane), axis=0) if len(sample) else (0, 0)
        ratio = float(across / up) if across and up else 1.0
        # Distances look true only at equal scales, but those would make a sliver of unlike axes.
        to_scale = len(plane) == 2 and 1 / 8 < ratio < 8
        widths = [min(max(ratio, 0.8), 2.6) if to_scale else 1.5] + [1] * (query is not None)
        height = 7 if query is None else 5
        picture.set_size_inches(height * sum(widths) + 0.5, height + 0.6)
        panels = picture.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0]

        _draw_points(panels[0], _project(sample, plane))
        title = f"{len(view):,} points" + f" ({len(sample):,} drawn)" * (len(sample) < len(view))
        if cells:
            cut = view.cells(cells)
            _draw_cells(panels[0], cut, plane, facecolor="none", edgecolor=_CELL, linewidth=0.35, alpha=0.8, zorder=3)
            title += f" in {len(cut.counts):,} cells"
        panels[0].set_title(title, fontsize="medium")
        if query is not None:
            _draw_search(panels[1], view, query, k, plane, points)
            _draw_query(panels[0], query, plane)
    for panel in panels:
        panel.set_xlabel(names[plane[0]])
        panel.set_ylabel(names[plane[1]]) if len(plane) == 2 else panel.set_yticks([])
        panel.ticklabel_format(useOffset=False, scilimits=(-5, 8))
        panel.locator_params(axis="x", nbins=6)
        if to_scale:
            panel.set_aspect("equal", adjustable="box")
    return picture


def _plane(names: Sequence[str], axes: Sequence[str | int] | None) -> list[int]:
    if axes is None:
        return [1, 0] if names == ("lat", "lon") else [0, 1][: len(names)]
    known = {key: axis for axis, name in enumerate(names) for key in (name, str(axis + 1))}
    plane = [known.get(str(axis).strip().lower(), -1) for axis in axes]
    if len(plane) != 2 or len(set(plane) - {-1}) != 2:
        raise InvalidInputError(
            f"give two different axes, by name ({names[0]} to {names[-1]}) or by number (1 to {len(names)})"
        )
    return plane


def _project(points: Array, plane: list[int], height: float = 0.0) -> Array:
    """Return points as (across, up). Those of one dimension lie at `height`."""
    flat = points[:, plane].astype(np.float64)
    return flat if len(plane) == 2 else np.column_stack([flat, np.full(len(flat), height)])


def _draw_points(panel: Any, flat: Array) -> None:
    size = float(np.clip(250 / np.sqrt(max(len(flat), 1)), 0.7, 4))
    panel.plot(*flat.T, "o", markersize=size, markeredgewidth=0, color=_POINT, rasterized=True, zorder=2)


def _draw_cells(panel: Any, cells: Cells, plane: list[int], **style: Any) -> None:
    (left, bottom), (right, top) = _project(cells.lo, plane, -1).T, _project(cells.hi, plane, 1).T
    corners = np.array([[left, bottom], [right, bottom], [right, top], [left, top]]).transpose(2, 0, 1)
    panel.add_collection(require("matplotlib.collections", "plot").PolyCollection(corners, **style))


def _draw_query(panel: Any, query: Array, plane: list[int]) -> None:
    flat = _project(query[None], plane)
    panel.plot(*flat.T, "*", markersize=15, color=_QUERY, markeredgecolor="white", label="query", zorder=5)


def _draw_search(panel: Any, view: Snapshot, query: Array, k: int, plane: list[int], most_points: int) -> None:
    neighbours = view.get(view.nearest(query, k).ids, payloads=False, fields=[]).points
    leaves = view.visited(query, k)
    extent = np.vstack([query, neighbours, leaves.lo, leaves.hi])
    lo, hi = extent.min(axis=0), extent.max(axis=0)
    middle, reach = (lo + hi)[plane] / 2, 0.6 * (hi - lo)[plane].max() or 1.0
    lo[plane], hi[plane] = middle - reach, middle + reach
    panel.set_xlim(lo[plane[0]], hi[plane[0]])
    panel.set_ylim((lo[plane[1]], hi[plane[1]]) if len(plane) == 2 else (-1.2, 1.2))

    if view.count_box(lo, hi) <= most_points:
        around = view.get(view.box(lo, hi), payloads=False, fields=[]).points
    else:
        around = view.sample(max(most_points, 1))
    _draw_points(panel, _project(around, plane))
    shade = max(0.02, min(0.3, 3 / max(len(leaves.counts), 1)))
    _draw_cells(panel, leaves, plane, facecolor=(_VISITED, shade), edgecolor=_VISITED, label="leaves scanned")
    panel.plot(*_project(neighbours, plane).T, "o", markersize=5, color=_QUERY, label="neighbours", zorder=4)
    _draw_query(panel, query, plane)
    panel.set_title(f"{len(neighbours)} nearest, found by scanning {leaves.counts.sum():,} points", fontsize="medium")
    panel.legend(loc="upper right", fontsize="small")
