"""Lists the files that kernels are compiled from, and notices when they change under a running process.

Kernels are imported on first use, which can be long after `import kdstore`. An upgrade in between leaves the process
with code of two versions, and the files on the disk then describe neither.
"""

import os

# Kernels lie in these packages, and bake in functions, constants or exceptions from these other modules.
PACKAGES = ("jit", "space", "pages", "records", "tree", "query", "pairs")
SHARED_MODULES = ("errors", "storage.btree", "storage.keys", "storage.layout")

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SUFFIX = os.path.splitext(__file__)[1]  # ".pyc" in an install that has no sources


def are_as_imported() -> bool:
    """Return whether the files are still those that were there at `import kdstore`."""
    return _STAMPS_AT_IMPORT is not None and _stamps() == _STAMPS_AT_IMPORT


def paths() -> list[str]:
    files = [f"{package}/{name}" for package in PACKAGES for name in sorted(os.listdir(f"{_PACKAGE}/{package}"))]
    kernels = [name for name in files if name.endswith(_SUFFIX)]
    return [f"{_PACKAGE}/{name}" for name in (*kernels, *(m.replace(".", "/") + _SUFFIX for m in SHARED_MODULES))]


def _stamps() -> list[tuple[int, int, int]] | None:
    try:
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(os.stat, paths())]
    except OSError:
        return None


_STAMPS_AT_IMPORT = _stamps()
