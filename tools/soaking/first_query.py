"""A fresh interpreter that forks while one thread makes its first query and another its first write.

It prints how many forks began during the query, when kdstore was still importing its modules and loading kernels.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import kdstore
from soaking.children import Child, expect_progress

_PLACE = [5.0, 5.0]
_QUERIES = (
    lambda db: db.nearest(_PLACE),
    lambda db: db.within([_PLACE] * 200, 0.1, sort=True),
    lambda db: db.count_box(_PLACE, _PLACE),
)
# A first query takes some tenths of a second, and most of its imports come early.
_LONGEST_PAUSE_SECONDS = 0.25


def read_and_write(db: kdstore.Store) -> None:
    for query in _QUERIES:
        query(db)
    _write(db)


def _write(db: kdstore.Store) -> None:
    added = db.insert(_PLACE)
    assert added in db.within(_PLACE, 0).ids
    assert db.delete(added) == 1


def main(path: str, most_forks: int, seed: int) -> int:
    expect_progress()
    chance, db, children = random.Random(seed), kdstore.open(path), []
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        query = pool.submit(chance.choice(_QUERIES), db)
        write = pool.submit(_write, db)
        while len(children) < most_forks:
            time.sleep(_LONGEST_PAUSE_SECONDS * chance.random() ** 2)
            if query.done():
                break
            children.append(stack.enter_context(Child(read_and_write, db)))
        query.result(), write.result()
        for child in children:
            expect_progress(240)  # longer than the wait for a child, so that a hung child is reported
            child.result()
    return len(children)


if __name__ == "__main__":
    print(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
