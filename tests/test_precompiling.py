"""Nothing compiles after `kdstore compile`, or while a write lock is held."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from compiling_cases import layout_of
from numba.core import config
from soaking.children import run_module

import kdstore
from kdstore.cli import main
from kdstore.jit import cache, targets
from kdstore.precompile import catalogue, deploying, workers
from kdstore.precompile.work import Work

PACKAGE = Path(kdstore.__file__).parent


def names_for(work, layout):
    functions = [variant.kernel._function for variant in catalogue.variants(work, layout)]
    return {f"{function.__module__}.{function.__name__}" for function in functions}


def run_script(script, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def two_kernels(tmp_path, monkeypatch):
    """An empty cache, which `compile` takes to lack only two small kernels. Returns its folder."""
    real = catalogue.kernel.is_cached

    def is_cached(self, kinds, among):
        return self._function.__name__ not in ("evict", "_transpose") or real(self, kinds, among)

    monkeypatch.setattr(catalogue.kernel, "is_cached", is_cached)
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "kept"))
    return tmp_path / "kept" / "kdstore"


def test_every_kernel_is_in_the_catalogue():
    written = set()
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and any("kernel" in ast.unparse(d) for d in node.decorator_list):
                written.add(f"{module}.{node.name}")
    assert len(written) > 40
    assert names_for(Work.ANY, layout_of("geo")) | names_for(Work.ANY, layout_of("wide")) == written
    assert {f"kdstore.{name}" for name in catalogue._NEEDED_BY} <= written


def test_a_generic_kernel_without_variants_is_refused(monkeypatch):
    monkeypatch.setattr(catalogue, "_choices", lambda layout: {})
    with pytest.raises(LookupError, match="is generic"):
        catalogue.variants(Work.EDIT, layout_of("geo"))


def test_listing_the_kernels_does_not_import_pyarrow():
    script = "import sys; from kdstore.precompile.catalogue import *; variants(Work.ANY, None); print(*sys.modules)"
    assert {"kdstore.query.sweep", "pyarrow"} & set(run_script(script).split()) == {"kdstore.query.sweep"}


def test_a_first_load_compiles_no_search_no_edit_and_nothing_for_strings():
    names = names_for(Work.BUILD, layout_of("plane", "int"))
    assert "kdstore.tree.splitting.split_into_parts" in names
    assert [name for name in names if any(part in name for part in (".query.", ".editing.", ".strings."))] == []


def test_nothing_compiles_after_the_command_with_a_read_only_cache_in_another_install(tmp_path):
    with kdstore.open(tmp_path / "places.kd", metric="geo"):
        assert CliRunner().invoke(main, ["compile", str(tmp_path / "places.kd")]).exit_code == 0
    assert "already compiled" in CliRunner().invoke(main, ["compile", "--metric", "geo", "--id-type", "str"]).output
    copy = shutil.copytree(PACKAGE, tmp_path / "site" / "kdstore", ignore=shutil.ignore_patterns("__pycache__"))
    (baked := copy / "jit" / "__pycache__").mkdir()
    for file in cache.writable_folder().glob(f"*-{targets.portable()[0].cpu}-*.nbc"):
        shutil.copy(file, baked)
    # Root may write anywhere, so the folders are declared read-only.
    script = f"""
import kdstore.jit.cache as cache, compiling_cases
assert cache.__file__.startswith({str(copy)!r})
cache._may_write = lambda folder: False
compiling_cases.after_the_command("geo")
"""
    places = {"PYTHONPATH": os.pathsep.join(sys.path), "NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path)}
    run_script(script, cwd=copy.parent, env=os.environ | places)


@pytest.mark.parametrize("space", ["plane", "wide", "cosine"])
def test_the_catalogue_lists_all_that_is_called(space):
    run_module("compiling_cases", "after_the_catalogue", space)


@pytest.mark.parametrize(("space", "id_type"), [("plane", "int"), ("geo", "str")])
def test_nothing_compiles_under_a_write_lock(space, id_type):
    run_module("compiling_cases", "under_the_lock", space, id_type)


def test_numba_is_imported_after_a_store_is_made_and_before_its_lock_is_taken(tmp_path):
    script = """
import sys, kdstore
from kdstore.storage.lock import WriteLock
real = WriteLock.acquire
WriteLock.acquire = lambda lock: (print("numba" in sys.modules), real(lock))
kdstore.open(sys.argv[1], dim=2).insert([0, 0])
"""
    assert run_script(script, tmp_path / "store").split() == ["False", "True"]


def test_a_store_that_was_compiled_needs_no_files(tmp_path):
    script = """
import sys, kdstore
db, stages = kdstore.open(sys.argv[1], metric="geo"), set()
db.compile(progress=lambda progress: stages.add(progress.stage))
assert "loading" in stages
from kdstore.jit import cache, compiling
cache.CacheFile.read = compiling.kernel._build = kdstore.jit.internals.from_bytes = None
with db.transaction() as tx:
    print(tx.insert([1, 2]), tx.nearest([1, 1]).ids, tx.count_within([1, 1], 1e6))
"""
    assert run_script(script, tmp_path / "store") == "0 [0] 1\n"


@pytest.mark.parametrize("level", [level.cpu for level in targets.own().levels()])
def test_any_level_can_be_compiled_for(two_kernels, level):
    seen = []
    report = deploying.fill_cache(layout_of("plane"), level, seen.append)
    assert (report.cpu, report.compiled, report.folder) == (level, 2, two_kernels)
    assert (seen[0], seen[-1]) == (("compiling", 0, 2), ("compiling", 2, 2))
    assert len(list(two_kernels.glob(f"*-{level}-*.nbc"))) == 2
    assert deploying.fill_cache(layout_of("plane"), level, seen.append).compiled == 0


@pytest.mark.parametrize(
    ("script", "said"), [("raise ValueError('no luck')", "no luck"), ("import os; os.kill(os.getpid(), 9)", "killed")]
)
def test_a_worker_that_fails_is_reported(two_kernels, monkeypatch, script, said):
    monkeypatch.setattr(workers, "_SCRIPT", script)
    result = CliRunner().invoke(main, ["compile", "--dim", "2"])
    assert (result.exit_code, said in result.output) == (1, True)


def test_kernels_that_miss_the_cache_are_reported(two_kernels, monkeypatch):
    monkeypatch.setattr(config, "LOOP_VECTORIZE", 0)
    result = CliRunner().invoke(main, ["compile", "--dim", "2"])
    assert (result.exit_code, "did not reach" in result.output) == (1, True)


def test_the_command_needs_a_writable_folder(two_kernels, monkeypatch):
    monkeypatch.setattr(cache, "writable_folder", lambda: None)
    result = CliRunner().invoke(main, ["compile", "--dim", "2"])
    assert (result.exit_code, "NUMBA_CACHE_DIR" in result.output) == (1, True)


def test_workers_end_with_an_interrupted_call(two_kernels, monkeypatch):
    started, real = [], subprocess.Popen

    def interrupt(connections):
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "Popen", lambda *a, **named: started.append(real(*a, **named)) or started[-1])
    monkeypatch.setattr(workers, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        deploying.fill_cache(layout_of("plane"), None, lambda progress: None)
    assert {process.returncode for process in started} == {-9}


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ("", 2, "give STORE, --dim, --metric geo or --metric sky"),
        ("a.kd --dim 2", 2, "not both"),
        ("a.kd", 1, "there is no store"),
        ("--dim 0", 1, "dim"),
        ("--dim 3 --metric geo", 1, "geo"),
        ("--dim 2 --cpu z80", 1, "not for z80"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, monkeypatch, arguments, status, said):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["compile", *arguments.split()])
    assert (result.exit_code, said in result.output, os.listdir()) == (status, True, [])
