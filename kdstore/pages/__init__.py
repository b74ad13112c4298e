"""The pages of a store: their layouts, reading them through kernels, and where new ones go."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.pages import draft as draft
    from kdstore.pages import gather as gather
    from kdstore.pages import reader as reader
else:
    __getattr__ = submodules_on_demand(__name__)
