"""What kernels do differently for each instruction set gives the same results on all."""

import numpy as np
import pytest

from kdstore.jit import compress, simd
from kdstore.jit.compiling import kernel

EVERY_MASK = (np.arange(2**16)[:, None] >> np.arange(16) & 1).astype(bool)
# The code for AVX-512 and for other processors is plain LLVM, which runs anywhere.
TARGETS = {(simd.INSTRUCTION_SET, simd.REGISTER_BITS), ("AVX-512", 512), ("other", 128)}


def append_by_every_mask(items, packed, places, counts):
    for mask in range(2**16):
        counts[2 * mask] = compress.append(packed + 16 * mask, simd.load(items), mask)
        counts[2 * mask + 1] = compress.append_places(places + 16 * mask, 100, mask)


def compare(values, count, numbers):
    for i in range(count):
        numbers[i] = simd.bits(simd.load(values + 16 * i) == 1) & simd.first_bits(i % 20)


@pytest.fixture(params=sorted(TARGETS), ids=lambda target: target[0])
def target(request, monkeypatch):
    monkeypatch.setattr(kernel, "_cache_file", lambda *_: None)
    for module in simd, compress:
        monkeypatch.setattr(module, "INSTRUCTION_SET", request.param[0])
        monkeypatch.setattr(module, "REGISTER_BITS", request.param[1])


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
def test_append_keeps_the_chosen_lanes_in_order(target, dtype):
    items = np.random.default_rng(0).permutation(250)[:16].astype(dtype)
    packed, places, counts = np.empty((2**16, 16), dtype), np.empty((2**16, 16), np.int32), np.empty((2**16, 2), int)
    kernel(append_by_every_mask)(items, packed, places, counts)
    assert (counts == EVERY_MASK.sum(axis=1)[:, None]).all()
    is_written, lanes = np.arange(16) < counts[:, :1], EVERY_MASK.nonzero()[1]
    assert np.array_equal(packed[is_written], items[lanes])
    assert np.array_equal(places[is_written], 100 + lanes)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_a_comparison_gives_a_bit_for_each_lane(target, dtype):
    numbers, masks = np.empty(2**16, np.int64), np.arange(2**16)
    kernel(compare)(EVERY_MASK.astype(dtype), len(numbers), numbers)
    assert np.array_equal(numbers, masks % 2 ** (masks % 20))


@pytest.mark.parametrize(
    ("triple", "processor", "features", "expected"),
    [
        ("x86_64-unknown-linux-gnu", "znver4", "+avx2,+avx512f", "AVX-512"),
        ("x86_64-unknown-linux-gnu", "znver3", "+avx2,-avx512f", "AVX2"),
        ("x86_64-unknown-linux-gnu", "x86-64-v3", "", "AVX2"),
        ("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+avx512f", "AVX-512"),
        ("x86_64-unknown-linux-gnu", "x86-64-v3", "-avx2,-avx512f", "other"),
        ("x86_64-unknown-linux-gnu", "x86-64-v3", "-avx", "other"),
        ("x86_64-unknown-linux-gnu", "haswell", "-avx,+avx2", "other"),
        ("x86_64-unknown-linux-gnu", "generic", "", "other"),
        ("arm64-apple-darwin23", "apple-m1", "", "NEON"),
        ("aarch64-unknown-linux-gnu", "generic", "", "NEON"),
        ("powerpc64le-unknown-linux-gnu", "pwr9", "", "other"),
    ],
)
def test_only_instructions_that_the_target_has_are_used(triple, processor, features, expected):
    assert simd.instruction_set_of(triple, processor, features) == expected
