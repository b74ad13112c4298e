"""Reads points from files and writes them to files. A format's library is imported when such a file is first used."""

from kdstore.formats.exporter import export
from kdstore.formats.point_file import PointFile, read
from kdstore.formats.table import ReadOptions

__all__ = ["PointFile", "ReadOptions", "export", "read"]
