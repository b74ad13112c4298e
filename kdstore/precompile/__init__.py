"""Compiling kernels before they are called: for a write that is about to take the lock, or for a deployment."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.precompile import catalogue as catalogue
    from kdstore.precompile import deploying as deploying
    from kdstore.precompile import searches as searches
else:
    __getattr__ = submodules_on_demand(__name__)
