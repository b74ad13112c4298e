"""Changing a store: in place, or by writing a new generation."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.write import alter as alter
    from kdstore.write import delete as delete
    from kdstore.write import editor as editor
    from kdstore.write import load as load
    from kdstore.write import rewrite as rewrite
else:
    __getattr__ = submodules_on_demand(__name__)
