"""Work on a whole store: describing, checking, copying and salvaging it."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.admin import check as check
    from kdstore.admin import copies as copies
    from kdstore.admin import inspection as inspection
    from kdstore.admin import salvage as salvage
else:
    __getattr__ = submodules_on_demand(__name__)
