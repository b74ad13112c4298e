"""Points from files and to files. A format's library is imported when such a file is first used."""

from kdstore.formats.exporter import export
from kdstore.formats.reader import Reader, read
from kdstore.formats.table import ReadOptions

__all__ = ["ReadOptions", "Reader", "export", "read"]
