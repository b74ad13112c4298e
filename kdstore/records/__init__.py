"""Records by id: the record table, the kinds of column, payloads and string ids."""

from typing import TYPE_CHECKING

from kdstore.lazy import submodules_on_demand

if TYPE_CHECKING:
    from kdstore.records import payloads as payloads
    from kdstore.records import string_ids as string_ids
    from kdstore.records import table as table
else:
    __getattr__ = submodules_on_demand(__name__)
