"""A process loads code for its own processor, or for a level that this reaches, and never for a higher one."""

import numpy as np
import pytest
from numba.core import config

from kdstore.jit import internals, targets, tiles
from kdstore.jit.compiling import kernel
from kdstore.jit.structs import PointerTo
from kdstore.jit.targets import Target

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
NEHALEM = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
HASWELL = f"{NEHALEM},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
SKYLAKE = f"{HASWELL},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
KINDS = (PointerTo(np.int64),)


def first(values):
    return values[0]


@pytest.fixture
def pose_as(tmp_path, monkeypatch):
    """Changes only what the cache is told of the processor."""

    def pose(*parts):
        monkeypatch.setattr(targets, "own", lambda: Target(*parts))

    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(internals, "is_target_chosen", lambda: False)
    monkeypatch.setattr(targets, "portable", targets.portable.__wrapped__)
    return pose


@pytest.mark.parametrize(
    ("triple", "features", "levels"),
    [
        (X86, SKYLAKE, ["x86-64-v4", "x86-64-v3", "x86-64-v2"]),
        (X86, SKYLAKE.replace("+avx512bw", "-avx512bw"), ["x86-64-v3", "x86-64-v2"]),
        (X86, SKYLAKE.replace("+movbe", "-movbe"), ["x86-64-v2"]),
        (X86, HASWELL, ["x86-64-v3", "x86-64-v2"]),
        (X86, "", []),
        (ARM, "+neon", ["generic"]),
        ("arm64-apple-darwin24.0.0", "", ["generic"]),
        ("powerpc64le-unknown-linux-gnu", "+vsx", []),
    ],
)
def test_a_level_needs_every_one_of_its_features(pose_as, triple, features, levels):
    pose_as(triple, "some processor", features)
    assert targets.usable() == [targets.own(), *(Target(triple, level) for level in levels)]


@pytest.mark.parametrize(
    ("compiled_for", "is_taken"),
    [
        ((X86, "x86-64-v2"), True),
        ((X86, "x86-64-v3"), True),
        ((X86, "x86-64-v4"), False),
        ((X86, "znver3", HASWELL), False),
        ((ARM, "generic"), False),
    ],
)
def test_an_avx2_processor_takes_only_code_that_it_is_sure_to_run(pose_as, compiled_for, is_taken):
    pose_as(*compiled_for)
    kernel(first).compile(KINDS)
    pose_as(X86, "haswell", HASWELL)
    assert kernel(first).is_cached(KINDS, targets.usable()) == is_taken


def test_code_for_the_very_processor_goes_first(pose_as):
    def second(values):
        return values[1]

    second.__name__ = "first"
    for function, target in (second, (X86, "x86-64-v3")), (first, (X86, "haswell", HASWELL)):
        pose_as(*target)
        kernel(function).compile(KINDS)
    assert kernel(first)(np.array([7, 1])) == 7
    pose_as(X86, "znver3", HASWELL)
    assert kernel(first)(np.array([7, 1])) == 1


def test_code_for_two_targets_shares_no_symbol(monkeypatch):
    ours = internals._Flags().get_mangle_string()
    monkeypatch.setattr(internals, "target", lambda: (X86, "another", ""))
    assert internals._Flags().get_mangle_string() != ours


def test_room_for_a_sweep_suits_the_tile_of_any_level_that_may_be_loaded():
    assert {tiles.COMMON_TILE % tile for tile in (tiles.TILE, tiles.tile_for(256, 16), tiles.tile_for(128, 16))} == {0}
