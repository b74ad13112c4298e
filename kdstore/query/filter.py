"""Which records count in a search, whatever their position. Every kind of query uses this one filter."""

import numpy as np

from kdstore.jit.compiling import call_kernel
from kdstore.jit.structs import Bytes, Int32s, Int64s, Struct, out_of_line
from kdstore.pages.leaf import codes_of, has_codes, has_narrow_ids, id_at, ids_of
from kdstore.pages.overlay import contains
from kdstore.pages.page import Entry, LayoutView, code_bit
from kdstore.pages.pager import Pager, has_bit
from kdstore.pages.reader import Reader
from kdstore.records import labels
from kdstore.results import Ints, Label

_FEW_EXCLUDED = 16  # they set a quarter of the bits of a word at most


class Filter(Struct):
    is_active: bool
    tests_rows: bool  # whether labels or excluded ids matter
    has_where: bool
    where: Int64s  # a program for `conditions`
    code_bits: int  # a subtree with none of these has no match
    wanted: Bytes  # by label code
    wanted_count: int  # 0 when labels do not matter
    excluded: Int64s  # sorted
    excluded_count: int

    def may_match(self, entry: Entry) -> bool:
        """Tell whether a subtree can hold a record that passes."""
        return entry.code_bits & self.code_bits != 0

    def test_fields(self, pager: Pager, entry: Entry, passing: Int64s, wants_whole: int) -> int:
        """Return what `conditions.test_page` does; or, with no `where`, all bits."""
        return int(call_kernel(self.where[0], pager, entry, self.where, passing, wants_whole)) if self.has_where else -1

    @out_of_line
    def keep(self, layout: LayoutView, leaf: Bytes, passing: Int64s, rows: Int32s, count: int) -> int:
        """Keep those of the listed rows that pass, and return how many. `passing` is from `test_fields`."""
        ids, codes, is_coded, kept = ids_of(layout, leaf), codes_of(layout, leaf), has_codes(layout, leaf), 0
        # A few excluded ids leave most bits clear, and a row whose bit is clear needs no search.
        id_bits, is_narrow = 0 if self.excluded_count <= _FEW_EXCLUDED else -1, has_narrow_ids(leaf)
        for i in range(self.excluded_count if id_bits == 0 else 0):
            id_bits |= 1 << (self.excluded[i] & 63)
        for i in range(count):
            row = rows[i]
            passes = not self.has_where or has_bit(passing, row)
            if self.wanted_count > 0:
                code = codes[row] if is_coded else 0
                passes &= 0 <= code < self.wanted_count and self.wanted[code] != 0
            if id_bits != 0 and passes:
                record_id = id_at(ids, is_narrow, row)
                passes = not (
                    id_bits >> (record_id & 63) & 1 and contains(self.excluded, self.excluded_count, record_id)
                )
            rows[kept] = row
            kept += passes
        return kept


NO_FILTER = Filter(code_bits=-1)


def new_filter(
    reader: Reader, wanted: list[Label] | None, exclude: Ints | None, where: bytes | None, labelled_only: bool
) -> Filter:
    filter = Filter(code_bits=-1)
    if where is not None:
        filter.set(is_active=True, has_where=True, where=np.frombuffer(where, np.int64))
    if wanted is not None or labelled_only:
        is_wanted = np.full(reader.header.labels + 1, wanted is None, np.uint8)
        is_wanted[0] = False
        codes = labels.find_codes(reader, wanted or ())
        is_wanted[codes] = True
        bits = ~code_bit(0) if wanted is None else sum({code_bit(code) for code in codes})
        filter.set(is_active=True, tests_rows=True, wanted=is_wanted, wanted_count=len(is_wanted), code_bits=bits)
    if exclude is not None and len(exclude):
        filter.set(is_active=True, tests_rows=True, excluded=np.sort(exclude), excluded_count=len(exclude))
    return filter
