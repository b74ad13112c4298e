"""The kd-tree: building, updating and walking it."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.tree import walk as walk
else:
    __getattr__ = submodules_on_demand(__name__)
