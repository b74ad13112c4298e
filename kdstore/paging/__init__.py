"""How Python reads pages through kernels, and where the pages that it makes go."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.paging import reader as reader
    from kdstore.paging import writer as writer
else:
    __getattr__ = submodules_on_demand(__name__)
