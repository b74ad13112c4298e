"""The kd-tree: building, updating, walking and searching it."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.tree import search as search
    from kdstore.tree import single as single
    from kdstore.tree import walk as walk
else:
    __getattr__ = submodules_on_demand(__name__)
