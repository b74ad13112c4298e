"""Questions about all the pairs of records within a distance: in one store, or between two."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.pairs import clusters as clusters
    from kdstore.pairs import counting as counting
    from kdstore.pairs import listing as listing
    from kdstore.pairs import neighbors as neighbors
    from kdstore.pairs import trees as trees
    from kdstore.pairs import weights as weights
else:
    __getattr__ = submodules_on_demand(__name__)
