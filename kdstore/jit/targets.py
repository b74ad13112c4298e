"""The processors that code is compiled for: this one exactly, or a level of an instruction set that many share."""

from functools import cache
from typing import NamedTuple

from kdstore.jit import internals
from kdstore.jit.shield import shielded

_X86_V2 = {"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"}
_X86_V3 = _X86_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_X86_V4 = _X86_V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
# For each architecture, LLVM's name for each level and the features that it needs, the highest first.
_ARM_LEVELS: dict[str, set[str]] = {"generic": set()}
_X86_LEVELS = {"x86-64-v4": _X86_V4, "x86-64-v3": _X86_V3, "x86-64-v2": _X86_V2}
_LEVELS = {"x86_64": _X86_LEVELS, "aarch64": _ARM_LEVELS, "arm64": _ARM_LEVELS}


class Target(NamedTuple):
    triple: str  # the architecture and the system
    cpu: str
    features: str = ""  # such as "+avx2,-avx512f", beside those that the name implies

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    def levels(self) -> "list[Target]":
        """Return every level of this architecture, the highest first."""
        return [Target(self.triple, name) for name in _LEVELS.get(self.architecture, ())]

    def levels_reached(self) -> "list[Target]":
        """Return the levels whose code runs on a processor that has just the listed features."""
        present = {feature[1:] for feature in self.features.split(",") if feature.startswith("+")}
        return [level for level in self.levels() if _LEVELS[self.architecture][level.cpu] <= present]


@cache
def own() -> Target:
    """Return what this process compiles for."""
    return Target(*shielded(internals.target))


@cache
def portable() -> tuple[Target, ...]:
    """Return the levels that this process may load, or else its own target: one that the user chose is kept to."""
    return (*(() if internals.is_target_chosen() else own().levels_reached()),) or (own(),)


def usable() -> list[Target]:
    """Return every target whose code this process may load, the best first."""
    return list(dict.fromkeys([own(), *portable()]))
