"""Makes format-1.tar.xz. From the checkout: PYTHONPATH=.:tests python tests/data/make_format_1.py

Once a release has written this format, the archive must never be made again.
"""

import tarfile
import tempfile
from pathlib import Path

from model import Model

import kdstore


def fill(store):
    ids = [*range(400), 2**40]
    points = [[i % 23 / 3, i % 31 / 7] for i in ids]
    payloads = ["large " * 1000 if i % 100 == 5 else {"n": i} if i % 3 else None for i in ids]
    store.insert(points, ids, labels=[("even", "odd", None)[i % 3] for i in ids], payloads=payloads)
    store.delete(range(0, 400, 9))
    return store


def expected():
    return fill(Model())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(kdstore.open(folder, dim=2)).close()
        with tarfile.open(Path(__file__).with_name("format-1.tar.xz"), "w:xz") as archive:
            archive.add(folder, "format-1.kd")
