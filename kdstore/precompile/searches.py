"""The catalogue's variants of the generic kernels that search. They are apart so that an edit need not import them."""

import numpy as np

from kdstore.jit.compiling import Kinds
from kdstore.jit.structs import PointerTo
from kdstore.pairs.clusters import Borders, Degrees, Union
from kdstore.pairs.counting import Counts
from kdstore.pairs.listing import Listed
from kdstore.pairs.weights import Sums
from kdstore.precompile.work import Work
from kdstore.query import sweep
from kdstore.query.box_union import BoxUnion
from kdstore.query.grid import Bins
from kdstore.query.polygon import Polygon
from kdstore.query.regions import Balls, Boxes, Everywhere
from kdstore.query.rough import Grid, IntegerGrid
from kdstore.query.shortlist import Shortlist
from kdstore.query.sinks import Hits, LeafRows
from kdstore.query.thin import Cubes
from kdstore.storage.layout import Layout


def choices(work: Work, layout: Layout) -> dict[str, list[Kinds]]:
    """Return, for each kernel, what its open parameters are in each of its variants."""
    space, plain = type(layout.space), type(layout.plain_space)
    points, ids, distances = PointerTo(layout.dtype), PointerTo(np.int64), PointerTo(np.float64)
    traversals: list[Kinds] = [(plain, Shortlist, region, Hits) for region in (Boxes, BoxUnion, Everywhere)]
    if work is Work.ANY:
        traversals += [
            (space, Shortlist, Balls, Hits),
            *((plain, Shortlist, Polygon, sink) for sink in (Hits, LeafRows)),
        ]
        traversals += [(plain, Shortlist, BoxUnion, sink) for sink in (LeafRows, Bins, Cubes)]
    grids = (Grid, IntegerGrid) if space.sums_squares else (Grid,)
    sweeps: list[Kinds] = [(space, grid) for grid in grids] if sweep.suits(layout.space) else []
    return {
        "pairs.cells.summarise": [(plain,)],
        "pairs.packets.answer_leaves": [(space,)],
        "pairs.traversal.find_pairs": [
            (plain, space, sink) for sink in (Listed, Counts, Sums, Degrees, Union, Borders)
        ],
        "pairs.traversal.set_limits": [(space,)],
        "query.among.find_nearest_among": [(space, points)],
        "query.box_union._mark_points": [(plain, points)],
        "query.calls.require_plain_box": [(space,)] if space.wraps else [],
        "query.in_region._regroup": [(ids, ids), (distances, distances)],
        "query.nearest.find_nearest": [(space,)],
        "query.sweep._begin_sweep": sweeps,
        "query.sweep._compare_leaves": sweeps,
        "query.sweep._scan_leaves": sweeps,
        "query.sweep.finish_sweep": [(space,)] if sweeps else [],
        "query.traversal.find_in_regions": traversals,
    }
