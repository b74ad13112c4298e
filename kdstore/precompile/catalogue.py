"""Lists the kernels that each kind of work can call, and the types that it calls them with.

Kernels are found by importing their packages, and their annotations give most types. A kernel is *generic* if an
annotation leaves a type open, as `Pointer` and `Space` do. Its variants must then be listed, here or in `searches`.
"""

import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from kdstore import precompile
from kdstore.jit.compiling import KERNELS, Kinds, kernel
from kdstore.jit.structs import PointerTo
from kdstore.lazy import import_module
from kdstore.precompile.work import Work
from kdstore.storage.layout import Layout

_STORING_PACKAGES = "pages", "records", "tree"
_NOT_IMPORTED = {"kdstore.query.join"}  # it has no kernels, and would bring in PyArrow
_OPEN_STRUCTS = {"Space", "Search", "Region", "Sink", "PairSink", "Grid"}

_EDITS = Work.EDIT, Work.DELETE
# What needs a kernel, beside `Work.ANY`. Of those that are not listed, searches serve nothing else, and the rest all.
_NEEDED_BY: dict[str, tuple[Work, ...]] = {
    "pages.page.key_of": (Work.SALVAGE,),
    "pages.pager.is_sound_value": (Work.SALVAGE,),
    "records.blocks.fingerprint": (),
    "tree.balance.find_rebuilds": _EDITS,
    "tree.editing.edit_pages": _EDITS,
    "tree.outline._read_branches": _EDITS,
    "tree.outline.summarise_pages": (),
    "tree.routing.route_to_leaves": _EDITS,
    "tree.walk._read_leaves": (*_EDITS, Work.SALVAGE),
    "query.box_union._mark_points": (Work.DELETE,),
    "query.conditions.test_page": (Work.DELETE,),
    "query.in_region._regroup": (Work.DELETE,),
    "query.traversal.find_in_regions": (Work.DELETE,),
}


class Variant(NamedTuple):
    kernel: kernel[Any]
    kinds: Kinds


def variants(work: Work, layout: Layout | None) -> list[Variant]:
    """Return all that the work can call on such a store. Without a layout, leave out the generic kernels."""
    has_searches = work in (Work.DELETE, Work.ANY)
    choices = {} if layout is None else _choices(layout)
    if layout is not None and has_searches:
        choices |= precompile.searches.choices(work, layout)
    found = []
    for package in *_STORING_PACKAGES, *["query"] * has_searches, *["pairs"] * (work is Work.ANY):
        for name, each in _kernels_in(package):
            if not _is_needed(name, work, layout):
                continue
            if not any(map(_is_open, each.hints)):
                found.append(Variant(each, _kinds(each, iter(()))))
            elif layout is not None:
                if name not in choices:
                    raise LookupError(f"the kernel {name} is generic, so the catalogue must list its variants")
                found += [Variant(each, _kinds(each, iter(choice))) for choice in choices[name]]
    return found


def _choices(layout: Layout) -> dict[str, list[Kinds]]:
    """Return, for each generic kernel that stores, what its open parameters are in each of its variants."""
    plain, coordinates = type(layout.plain_space), PointerTo(layout.tree_dtype)
    return {
        "tree.embedding._embed": [(type(layout.space),)] if layout.space.embedded else [],
        "tree.build._transpose": [(coordinates, coordinates)],
        "tree.build._write_leaves": [(plain, coordinates)],
        "tree.editing.edit_pages": [(plain, coordinates)],
        "tree.outline._read_branches": [(plain, coordinates)],
        "tree.outline._write_branches": [(plain, coordinates)],
        "tree.outline.summarise_pages": [(plain, coordinates)],
        "tree.splitting.split_into_parts": [(plain,)],
        "tree.walk._read_leaves": [(plain,)],
    }


def _is_needed(name: str, work: Work, layout: Layout | None) -> bool:
    if name.startswith("records.strings.") and not (layout and layout.has_string_ids):
        return False
    return work is Work.ANY or work in _NEEDED_BY.get(name, () if name.startswith("query.") else tuple(Work))


@cache
def _kernels_in(package: str) -> list[tuple[str, kernel[Any]]]:
    prefix = f"kdstore.{package}."
    for module in pkgutil.iter_modules(import_module(prefix[:-1]).__path__, prefix):
        if module.name not in _NOT_IMPORTED:
            import_module(module.name)
    names = sorted(name for name in list(KERNELS) if name.startswith(prefix))
    return [(name.removeprefix("kdstore."), KERNELS[name]) for name in names]


def _is_open(hint: Any) -> bool:
    return hint is Any or hint.__name__ in _OPEN_STRUCTS


def _kinds(each: kernel[Any], chosen: Iterator[Any]) -> Kinds:
    def kind_of(hint: Any) -> Any:
        if get_origin(hint) is Annotated:
            return PointerTo(get_args(hint)[1])
        return next(chosen) if _is_open(hint) else hint

    return tuple([kind_of(hint) for hint in each.hints])
