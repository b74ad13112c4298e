"""Shows the tree to a person: level by level, or one page decoded."""

from typing import Any

import numpy as np

from kdstore.errors import CorruptStoreError, InvalidInputError
from kdstore.pages.page import Entry, Head
from kdstore.pages.reader import Reader
from kdstore.records import fields, string_ids
from kdstore.records.dictionary import Dictionary
from kdstore.results import Array
from kdstore.storage import btree, keys
from kdstore.storage.commit import Commit
from kdstore.storage.layout import BODY_AT, HEAD_AT, LABELS
from kdstore.tables import json_values
from kdstore.tree.outline import Outline, children_of
from kdstore.tree.walk import pages_under, rows_of


def levels(reader: Reader) -> list[dict[str, Any]]:
    """Describe each height, from the root down. A page's items are its children or its records."""
    found: dict[int, dict[str, Any]] = {}
    for pages in pages_under(reader, Outline.of_root(reader)):
        entries = pages.entries
        items = children_of(reader, entries)[1] if entries["height"][0] else entries["count"]
        for height in np.unique(entries["height"]).tolist():
            here = entries["height"] == height
            first = {"height": height, "first_page": int(entries["page"][here][0]), "pages": 0, "records": 0}
            level = found.setdefault(height, {**first, "items": 0, "least_items": 2**62, "most_items": 0})
            level["pages"] += int(here.sum())
            level["records"] += int(entries["count"][here].sum())
            level["items"] += int(items[here].sum())
            level["least_items"] = min(level["least_items"], int(items[here].min()))
            level["most_items"] = max(level["most_items"], int(items[here].max()))
    for height, level in found.items():
        capacity = reader.layout.fanout if height else reader.header.leaf_capacity
        level["fill"] = round(level["items"] / level["pages"] / capacity, 3)
    return [found[height] for height in sorted(found, reverse=True)]


def decode_page(reader: Reader, page: int) -> dict[str, Any]:
    key, at, length = reader.snapshot.seek(min(page, keys.LAST_PAGE))
    if at == btree.DAMAGED or (key == page <= keys.LAST_PAGE and at >= 0 and length < BODY_AT):
        raise CorruptStoreError(f"page {page} is damaged, or the way to it is")
    if key != page or at < 0 or page > keys.LAST_PAGE:
        raise InvalidInputError(f"there is no page {page}; the root is page {reader.header.root}")
    entry, dim = entry_for(reader.snapshot, page, at), reader.layout.dim
    to_given = reader.layout.space.to_given
    summary = {"page": page, "height": entry["height"].item(), "count": entry["count"].item()}
    if entry["height"] == 0:
        entry["count"] = np.clip(entry["count"], 0, reader.layout.leaf_capacity())
        rows = rows_of(reader, entry)
        shown = {"id": string_ids.public(reader, rows.ids).tolist(), "point": to_given(rows.points[:, :dim]).tolist()}
        shown["label"] = Dictionary(reader).decode(rows.column(LABELS))
        if count := len(reader.layout.fields):
            values = fields.decode(reader, rows.column(reader.layout.field_column), list(range(count)))
            shown["fields"] = [
                dict(zip(values, row, strict=True)) for row in zip(*map(json_values, values.values()), strict=True)
            ]
        records = [dict(zip(shown, values, strict=True)) for values in zip(*shown.values(), strict=True)]
        return {**summary, "kind": "leaf", "records": records}
    children, _ = children_of(reader, entry)
    return {
        **summary,
        "kind": "branch",
        "children": [
            {**_items(child, "page", "height", "count", "least_id"), "lo": box[0], "hi": box[1]}
            for child, box in zip(children.entries, to_given(children.boxes[:, :, :dim]).tolist(), strict=True)
        ],
        "splits": [_items(child, "level", "axis", "value", "tie") for child in children.entries[1:]],
    }


def head_at(snapshot: Commit, at: int) -> np.void:
    """Return the head of the page at that place in the file, unverified."""
    return np.frombuffer(snapshot.data, Head.dtype, 1, at + HEAD_AT).copy()[0]  # type: ignore[no-any-return]


def entry_for(snapshot: Commit, page: int, at: int) -> Array:
    """Return an entry by which to fetch a page without its parent."""
    head, entry = head_at(snapshot, at), np.zeros(1, Entry.dtype)
    entry["page"], entry["count"], entry["height"] = page, head["count"], head["height"]
    return entry


def _items(entry: np.void, *names: str) -> dict[str, Any]:
    return {name: entry[name].item() for name in names}
