"""Runs queries and loads on Dask collections."""

from kdstore.extras import needing

with needing("dask"):
    import dask.array  # noqa: F401

from kdstore.dask.loading import load
from kdstore.dask.queries import LazyNeighbors, classify, count_box, count_within, nearest

__all__ = ["LazyNeighbors", "classify", "count_box", "count_within", "load", "nearest"]
