"""The public handles, and the checks on what callers pass to them."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.store import editor as editor
    from kdstore.store import loading as loading
    from kdstore.store import retrieval as retrieval
else:
    __getattr__ = submodules_on_demand(__name__)
