"""Vector loads must stay inside a page, since a page can end the mapped file."""

import ctypes
import mmap

import numpy as np
import pytest
from harness import in_child

from kdstore.pages.writer import PageWriter


def pages_before_a_guard(writer, count):
    size = count * writer.header.layout.page_bytes
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + usable), mmap.PAGESIZE, 0) == 0
    return memory[usable - size : usable].reshape(count, -1)


def fill_a_leaf_and_search_it(db):
    PageWriter.blank_pages = pages_before_a_guard
    point, found = np.ones(db.dim), []
    with db.transaction() as tx:
        while len(tx) == 0 or len(tx.cells().counts) == 1:
            tx.insert(point)
            sizes = len(tx.nearest(point, 1).ids), len(tx.nearest(point, 20).ids), len(tx.box(point, point))
            found.append(sizes == (1, min(20, len(tx)), len(tx)))
    return all(found)


@pytest.mark.parametrize(("dim", "dtype"), [(1, "float64"), (17, "float64"), (3, "float32"), (8, "uint8")])
def test_no_search_reads_past_a_full_leaf(new_store, dim, dtype):
    db = new_store(dim=dim, dtype=dtype, page_entries=2**15)
    assert in_child(fill_a_leaf_and_search_it, db)
