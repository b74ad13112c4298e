"""Importing the libraries that only an extra installs."""

import importlib
from typing import Any

from kdstore.errors import Error

_PACKAGES = {"geojson": "ijson", "las": "laspy[lazrs]", "plot": "matplotlib", "ply": "plyfile"}


def require(module: str, extra: str) -> Any:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f'this needs the extra kdstore[{extra}] ({error}). Run: pip install "{_PACKAGES[extra]}"'
        ) from error
