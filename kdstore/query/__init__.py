"""Searches: a region or a neighbourhood, a filter, and a sink for what is found."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.query import box_union as box_union
    from kdstore.query import grid as grid
    from kdstore.query import in_region as in_region
    from kdstore.query import join as join
    from kdstore.query import neighbors as neighbors
    from kdstore.query import retrieval as retrieval
    from kdstore.query import scope as scope
    from kdstore.query import single as single
    from kdstore.query import thin as thin
    from kdstore.query import where as where
else:
    __getattr__ = submodules_on_demand(__name__)
