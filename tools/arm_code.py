"""Compiles the hot kernels for aarch64 on any processor, and counts the instructions in their loops.

One process uses a store, to learn the types that each kernel is called with. Another imports kdstore with Numba aimed
at aarch64, and compiles the kernels for those types without running them.
"""

import multiprocessing
import pickle
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import click
import numpy as np
from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

import kdstore
from kdstore.jit import structs

TRIPLE = "aarch64-unknown-linux-gnu"
HOT_KERNELS = (
    "query.nearest.find_nearest",
    "query.traversal.find_in_regions",
    "query.sweep._compare_leaves",
    "query.sweep._scan_leaves",
    "query.in_region._sort_groups",
    "tree.splitting.split_into_parts",
)
# NEON has no instruction for these, so LLVM does them lane by lane.
SCALARISED = re.compile(r"@(llvm\.(?:masked\.|experimental\.vector\.compress|pow\.v)[\w.]*)\(")
# An instruction is of the first kind that it matches, if any.
KINDS = {
    "lane moves": re.compile(r"^(?:[us]?mov|ins|ld1|st1)\s.*\[\d+\]"),
    "NEON": re.compile(r"\b(?:v\d+\.\d+[bhsd]|q\d+)\b"),
    "scalar float": re.compile(r"^f(?!mov)\w+\s"),
}
COLUMNS = ("loops", "instructions", "NEON", "lane moves", "scalar float", "on stack")


def use_stores() -> None:
    rng = np.random.default_rng(0)
    for dim, dtype in (3, "float64"), (128, "float32"):
        with tempfile.TemporaryDirectory() as folder, kdstore.open(folder, dim=dim, dtype=dtype) as db:
            db.load(rng.random((20_000, dim)))
            queries = rng.random((100, dim))
            for k in (1, 10, 32, 100) if dim == 3 else (10,):
                db.nearest(queries, k)
            if dim == 3:
                db.within(queries, 0.1, sort=True)
                db.box(queries, queries + 0.1)


def kernel_named(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(f"kdstore.{module}"), attribute)


def specialisations() -> Iterator[tuple[type, dict[str, Any]]]:
    """Yield what `specialised` was given to make each of its structs."""
    for struct in structs.BY_NAME.values():
        if struct.__name__.startswith(f"{struct.__base__.__name__}_"):
            own = {name: value for name, value in vars(struct).items() if not name.startswith("_")}
            yield struct.__base__, {name: value for name, value in own.items() if name not in ("fields", "dtype")}


def aim_numba_at_arm(processor: str) -> Any:
    """Make Numba describe, lay out and optimise code for aarch64, and return that machine."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(
        processor, opt=3, codemodel="jitdefault", jit=True
    )
    codegen = cpu_target.target_context.codegen()
    codegen._tm, codegen._data_layout = machine, str(machine.target_data)
    codegen.magic_tuple = lambda: (TRIPLE, processor, "")
    binding.get_process_triple = lambda: TRIPLE
    # Numba would hand its own helpers, such as `min`, to an engine that runs code on this processor.
    JITCodeLibrary._finalize_final_module = lambda library: setattr(library, "_finalized", True)
    codegen.set_env = lambda name, environment: None
    return machine


def innermost_loops(assembly: str) -> Iterator[tuple[str, str, Counter[str]]]:
    """Yield the function, label and counts of each stretch that jumps back to its start, and holds no shorter one."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    function, last_end = "", 0
    for line in map(str.strip, assembly.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
            function = demangled(line) if line.startswith("_ZN") else function
        elif line and not line.startswith((".", "//")):
            instructions.append(line)
            jump = re.fullmatch(r"(?:b|b\.\w+|[ct]bn?z)\s.*?(\.LBB\w+)", line)
            if jump and labels.get(jump[1], -1) >= last_end:
                yield function, jump[1], count(instructions[labels[jump[1]] :])
                last_end = len(instructions)


def demangled(symbol: str) -> str:
    """Return the last two parts of a function's name. Each part follows its length."""
    parts, rest = [], symbol.removeprefix("_ZN")
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        parts, rest = [*parts, rest[length.end() : end]], rest[end:]
    return ".".join(parts[-2:])


def show_loops(assembly: str) -> bool:
    """Print the totals of each function's loops with NEON, and name those with only scalar floats. Tell if any has."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    scalar: dict[str, list[str]] = defaultdict(list)
    for function, label, counts in innermost_loops(assembly):
        if counts["NEON"]:
            totals[function] += counts + Counter(loops=1)
        elif counts.keys() & KINDS:
            scalar[function].append(label)
    click.echo(" " * 36 + "".join(f"{column:>13}" for column in COLUMNS) + "  scalar loops")
    for function in totals | scalar:
        cells = "".join(f"{totals.get(function, Counter())[column]:13}" for column in COLUMNS)
        click.echo(f"{function:36}{cells}  {' '.join(scalar[function])}")
    return bool(totals)


def count(instructions: list[str]) -> Counter[str]:
    kinds = (next((kind for kind, form in KINDS.items() if form.search(line)), "other") for line in instructions)
    return Counter(kinds) + Counter(
        {"instructions": len(instructions), "on stack": sum("[sp" in line for line in instructions)}
    )


def show_kernels(names: tuple[str, ...], processor: str, recipes: bytes, calls: bytes, folder: Path) -> None:
    """Compile and show each kernel. It must run in a process that has imported none."""
    machine, faults = aim_numba_at_arm(processor), []
    from kdstore.jit import internals, shield, simd

    assert simd.INSTRUCTION_SET == "NEON"
    for base, constants in pickle.loads(recipes):
        structs.specialised(base, **constants)
    for name in names:
        kernel_named(name)  # which defines the structs that its signatures name
    for name, signatures in zip(names, pickle.loads(calls), strict=True):
        faults += [f"{name} was never called"] * (not signatures)
        for number, signature in enumerate(signatures):
            function = kernel_named(name)._function
            library = shield.shielded(partial(internals.compile_function, function, signature, True)).library
            with internals.compiler_lock:
                library.finalize()
                JITCodeLibrary._optimize_final_module(library)
            module, path = library._final_module, folder / f"{name.rpartition('.')[2]}-{number}.s"
            faults += [f"{path.name} uses {intrinsic}" for intrinsic in sorted(set(SCALARISED.findall(str(module))))]
            path.write_text(assembly := machine.emit_assembly(module))
            structs_given = (
                kind.struct.__name__ for kind in getattr(signature[0], "types", signature) if hasattr(kind, "struct")
            )
            click.echo(f"\n{path}: {', '.join(structs_given)}")
            faults += [f"{path.name} has no loop with NEON"] * (not show_loops(assembly))
    sys.exit("\n".join(faults) or 0)


@click.command()
@click.argument("names", nargs=-1, metavar="[MODULE.KERNEL]...")
@click.option("--processor", default="generic", show_default=True, help="LLVM's name, such as neoverse-n1.")
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), help="[default: a temporary folder]")
def main(names: tuple[str, ...], processor: str, output: Path | None) -> None:
    """Write each kernel's aarch64 assembly, and count the instructions in its innermost loops.

    A scalar fallback shows as many lane moves. Exits with 1 if a kernel has no loop with NEON, or uses an operation
    that NEON lacks.
    """
    use_stores()
    names = names or HOT_KERNELS
    calls = [list(kernel_named(name)._compiled) for name in names]
    folder = output or Path(tempfile.mkdtemp(prefix="arm-code-"))
    folder.mkdir(parents=True, exist_ok=True)
    arguments = names, processor, pickle.dumps(list(specialisations())), pickle.dumps(calls), folder
    process = multiprocessing.get_context("spawn").Process(target=show_kernels, args=arguments)
    process.start()
    process.join()
    sys.exit(f"The compiler died of signal {-process.exitcode}." if process.exitcode < 0 else process.exitcode)


if __name__ == "__main__":
    main(prog_name="tools/arm-code")
