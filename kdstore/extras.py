"""Imports the libraries that only an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kdstore.errors import Error
from kdstore.lazy import import_module

# Naming the libraries works however kdstore itself was installed.
PACKAGES = {
    "dask": "dask[array,dataframe,distributed]",
    "fits": "astropy",
    "geojson": "ijson pyproj",
    "gis": "pyogrio pyproj shapely",
    "las": "laspy[lazrs] pyproj",
    "pcd": "pypcd4",
    "pandas": "pandas",
    "plot": "matplotlib",
    "ply": "plyfile",
    "polygons": "shapely",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
}


class MissingExtraError(Error, ImportError):
    """A feature's library is not installed."""


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Say how to install `extra` if an import in the block fails."""
    try:
        yield
    except ImportError as error:
        packages = " ".join(f'"{package}"' for package in PACKAGES[extra].split())
        raise MissingExtraError(
            f"this needs the extra kdstore[{extra}] ({error}). Run: pip install {packages}"
        ) from error


def require(module: str, extra: str) -> Any:
    """Import `module`, which `extra` installs."""
    with needing(extra):
        return import_module(module)
