"""The cache of kernels never serves wrong code, and compiling survives damage, upgrades, interrupts and forks."""

import ast
import compileall
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import harness
import numpy as np
import pytest
from harness import as_nobody, in_child
from numba.core import config, event
from numba.core.compiler_lock import global_compiler_lock

import kdstore
from kdstore import forking
from kdstore.jit import cache, sources, targets
from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.structs import PointerTo
from kdstore.jit.targets import Target

PACKAGE = Path(kdstore.__file__).parent
YEAR = 365 * 24 * 3600

folder = harness.folder


def first(values):
    return values[0]


def fresh_answer(dtype=np.int64):
    """From a kernel that knows only what is on the disk, as in a new process. Code for another dtype gets it wrong."""
    return kernel(first)(np.array([7, 1], dtype))


def compilations_in(work):
    with event.install_recorder("numba:run_pass") as recorder:
        assert work() == 7
    return sum(seen.is_start and seen.data["name"].startswith("native_lowering") for _, seen in recorder.buffer)


@pytest.fixture
def kept(tmp_path, monkeypatch, caplog):
    """The folder in which kernels are kept."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "not" / "there"))
    caplog.set_level(logging.INFO, "kdstore")
    cache.say_once.cache_clear()
    return tmp_path / "not" / "there" / "kdstore"


def test_a_kernel_is_compiled_once_for_each_signature(kept):
    assert [compilations_in(lambda dtype=dtype: fresh_answer(dtype)) for dtype in "qdqd"] == [1, 1, 0, 0]
    assert len(list(kept.iterdir())) == 2


@pytest.mark.parametrize("damage", ["empty", "cut", "flip", "other kernel"])
def test_a_damaged_file_is_replaced(kept, caplog, damage):
    fresh_answer(np.float64)
    (other,) = kept.iterdir()
    fresh_answer()
    (file,) = set(kept.iterdir()) - {other}
    whole = file.read_bytes()
    flipped = whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]
    file.write_bytes({"empty": b"", "cut": whole[:-9], "flip": flipped, "other kernel": other.read_bytes()}[damage])
    assert [compilations_in(fresh_answer) for _ in range(2)] == [1, 0]
    assert "damaged" in caplog.text


def test_a_sound_file_that_cannot_be_loaded_is_replaced(kept, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("numba.core.compiler.CompileResult._reduce", lambda result: ("too few parts",))
        fresh_answer()
    assert [compilations_in(fresh_answer) for _ in range(2)] == [1, 0]
    assert "cannot be loaded" in caplog.text


def test_a_full_disk_is_logged_and_leaves_nothing_behind(kept, caplog):
    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return fresh_answer(), caplog.text

    answer, log = in_child(with_little_room)
    assert answer == 7
    assert "cannot keep compiled kernels" in log
    assert list(kept.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mmap.PAGESIZE", 1 << 20),
        ("numba.__version__", "99"),
        ("llvmlite.__version__", "99"),
        ("sys.hexversion", 99),
        ("numba.core.config.LOOP_VECTORIZE", 0),
        ("numba.core.config.BOUNDSCHECK", 1),
        ("kdstore.jit.targets.own", lambda: Target("another", "processor")),
    ],
)
def test_versions_share_a_folder_and_not_their_code(kept, monkeypatch, name, value):
    counts = []
    for _ in range(2):
        counts.append(compilations_in(fresh_answer))
        with monkeypatch.context() as patch:
            patch.setattr(name, value)
            counts.append(compilations_in(fresh_answer))
    assert counts == [1, 1, 0, 0]


def test_only_files_that_other_versions_have_ceased_to_use_are_removed(kept, monkeypatch):
    def use(version, dtype=np.int64):
        before = set(kept.glob("*"))
        monkeypatch.setattr("numba.__version__", version)
        fresh_answer(dtype)
        return set(kept.iterdir()) - before

    abandoned, in_use, own = use("1"), use("2"), use("3")
    for file in kept.iterdir():
        os.utime(file, (time.time() - YEAR,) * 2)
    use("2")
    newest = use("3", np.float64)
    assert len(abandoned) == 1
    assert set(kept.iterdir()) == in_use | own | newest


def test_a_read_only_folder_is_still_read(folder, kept, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(folder))
    fresh_answer()
    (folder / "kdstore").chmod(0o555)
    assert as_nobody(lambda: compilations_in(fresh_answer)) == 0


def test_a_later_folder_is_read_only_if_it_is_read_only(folder, kept, monkeypatch):
    """As when a container sets NUMBA_CACHE_DIR to a scratch folder, and its image has kernels beside the package."""
    monkeypatch.setattr(cache, "__file__", str(folder / "cache.py"))
    monkeypatch.setattr(config, "CACHE_DIR", "")
    fresh_answer(np.int64), fresh_answer(np.float64)
    (scratch := folder / "scratch" / "kdstore").mkdir(parents=True)
    scratch.chmod(0o777)
    monkeypatch.setattr(config, "CACHE_DIR", str(scratch.parent))
    assert compilations_in(lambda: fresh_answer(np.float64)) == 1
    (folder / "__pycache__").chmod(0o555)
    assert as_nobody(lambda: compilations_in(fresh_answer)) == 0


def test_a_loaded_kernel_outlives_the_cache(kept):
    call, kinds = kernel(first), (PointerTo(np.int64),)
    fresh_answer()
    call.load(kinds)
    shutil.rmtree(kept)
    assert compilations_in(lambda: call(np.array([7]))) == 0


def test_every_kind_of_integer_shares_one_variant(kept):
    call, numbers = kernel(lambda number: number + 6), (1, True, np.True_, np.int32(1), np.uint8(1), np.int64(1))
    assert [compilations_in(lambda number=number: call(number)) for number in numbers] == [1, 0, 0, 0, 0, 0]


def test_an_unusable_folder_gives_way_to_the_next(kept, tmp_path, caplog, monkeypatch):
    (tmp_path / "not").write_text("a file")
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "package" / "cache.py"))
    assert [compilations_in(fresh_answer) for _ in range(2)] == [1, 0]
    assert len(list(tmp_path.glob("package/__pycache__/*"))) == 1
    assert "NUMBA_CACHE_DIR is not writable" in caplog.text


def test_every_module_that_kernels_import_counts_as_their_source():
    imported = set()
    for path in sources.paths():
        for node in ast.walk(ast.parse(Path(path).read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("kdstore"):
                is_package = PACKAGE.parent.joinpath(*node.module.split(".")).is_dir()
                imported |= {f"{node.module}.{name.name}" for name in node.names} if is_package else {node.module}
    outside = {name.removeprefix("kdstore.") for name in imported if name.split(".")[1] not in sources.PACKAGES}
    never_compiled = {"axes", "budget", "forking", "lazy", "machine", "results", "tables", "threads", "storage.fields"}
    never_compiled |= {
        f"inputs.{name}" for name in ["arguments", "frames", "grids", "ids", "labels", "polygons", "where"]
    }
    never_compiled |= {
        f"storage.{name}"
        for name in ["documents", "environment", "faults", "header", "readers", "seal", "commit", "memory"]
    }
    assert outside - never_compiled == set(sources.SHARED_MODULES)


def test_the_jit_can_be_disabled_after_numba_is_imported(kept):
    def disable_and_compile():
        os.environ |= {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(kept)}
        return kernel(lambda values: max(values[0], 2.5, 3))(np.array([7])), config.DISABLE_JIT

    assert in_child(disable_and_compile) == (7, 1)


def test_an_array_with_gaps_is_refused():
    with pytest.raises(ValueError, match="not C-contiguous"):
        kernel(first)(np.arange(4)[::2])


class TestAnInstall:
    PROBE = """
from kdstore.jit.compiling import kernel
from kdstore.storage.keys import FIRST_PAGE

@kernel
def probe(number):
    return max(number, FIRST_PAGE)
"""
    USE = "import kdstore.jit.probe as p; print(p.probe(0))"

    @pytest.fixture
    def site(self, tmp_path):
        shutil.copytree(PACKAGE, tmp_path / "site" / "kdstore", ignore=shutil.ignore_patterns("__pycache__"))
        (tmp_path / "site" / "kdstore" / "jit" / "probe.py").write_text(self.PROBE)
        return tmp_path / "site"

    def run(self, site, script=USE, **variables):
        """The answer, and whether it took a compilation."""
        env = os.environ | {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": str(site.parent / "kept")} | variables
        script = f"import logging; logging.basicConfig(level='INFO'); {script}"
        done = subprocess.run([sys.executable, "-c", script], cwd=site, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return int(done.stdout), "compiling kernels" in done.stderr

    def test_that_is_upgraded_under_a_process_keeps_old_code_out_of_the_cache(self, site):
        upgrade = "import kdstore; print('FIRST_PAGE = 5', file=open('kdstore/storage/keys.py', 'a'), flush=True)"
        assert self.run(site, f"{upgrade}; {self.USE}") == (1, True)
        assert self.run(site) == (5, True)

    def test_keeps_the_kernels_of_the_debug_mode_apart(self, site):
        assert [self.run(site, KDSTORE_DEBUG=mode)[1] for mode in "1010"] == [True, True, False, False]

    def test_can_be_moved_and_given_other_times(self, site):
        assert self.run(site) == (1, True)
        moved = site.rename(site.with_name("moved"))
        for path in site.parent.rglob("*"):
            os.utime(path, (0, 0))
        assert self.run(moved) == (1, False)

    @pytest.mark.skipif(len(targets.portable()) < 2, reason="the processor must reach two levels")
    def test_takes_code_for_a_lower_level_unless_a_target_is_chosen(self, site):
        higher, lower = ({"NUMBA_CPU_NAME": level.cpu, "NUMBA_CPU_FEATURES": ""} for level in targets.portable()[:2])
        assert [self.run(site, **variables)[1] for variables in (lower, {}, higher)] == [True, False, True]

    def test_does_not_keep_the_kernels_of_a_script(self, site):
        script = "from kdstore.jit.compiling import kernel; print(kernel(lambda: {})())"
        assert [self.run(site, script.format(answer)) for answer in (1, 2)] == [(1, True), (2, True)]

    def test_without_sources_works_with_the_jit_disabled_and_can_be_moved(self, site):
        compileall.compile_dir(site, quiet=1, legacy=True)
        for source in site.rglob("*.py"):
            source.unlink()
        assert self.run(site, NUMBA_DISABLE_JIT="1") == (1, True)
        assert self.run(site.rename(site.with_name("moved"))) == (1, False)


def interrupted_at(step, work):
    """Run the work, with Ctrl-C at the given one of Numba's events. Returns whether there were that many."""
    events = iter(range(1, 10**9))

    class Interrupter(event.Listener):
        def on_start(self, _):
            if next(events) == step:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        on_end = on_start

    try:
        with event.install_listener("numba:llvm_lock", Interrupter()):
            work()
    except KeyboardInterrupt:
        return True
    assert next(events) <= step, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize("is_cached", [False, True])
def test_other_threads_can_compile_after_ctrl_c(kept, is_cached):
    def interrupt_ever_later():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        step, answers = 1, []
        while True:
            fresh_answer() if is_cached else shutil.rmtree(kept, ignore_errors=True)
            call = kernel(first)
            if not interrupted_at(step, lambda call=call: call(np.array([7]))):
                return answers
            thread = threading.Thread(target=lambda call=call: answers.append(call(np.array([7]))), daemon=True)
            thread.start()
            thread.join(30)
            assert not thread.is_alive(), "a lock was left held"
            step = 2 * step + 1

    fresh_answer()
    answers = in_child(interrupt_ever_later)
    assert len(answers) > 3
    assert set(answers) == {7}


def test_a_kernel_compiles_after_ctrl_c_cut_its_compilation_short(kept):
    @compiled
    def inner(values):
        return values[0]

    def outer(values):
        return inner(values)

    def interrupt_and_repeat():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        call = kernel(outer)
        return interrupted_at(1, lambda: call(np.array([7]))), call(np.array([7]))

    fresh_answer()
    assert in_child(interrupt_and_repeat) == (True, 7)


def test_forks_wait_for_compiling_threads_without_deadlock(kept):
    def compile_ours():
        shutil.rmtree(kept, ignore_errors=True)
        fresh_answer()

    def compile_ours_with_forks_postponed():
        with forking.postponed():
            time.sleep(0.005)
            fresh_answer()

    def compile_as_another_library():
        with global_compiler_lock:
            time.sleep(0.005)

    def repeat(work, stop):
        while not stop.wait(0.002):
            work()

    def fork_among_them():
        stop = threading.Event()
        works = compile_ours, compile_ours_with_forks_postponed, compile_as_another_library
        threads = [threading.Thread(target=repeat, args=(work, stop)) for work in works]
        for thread in threads:
            thread.start()
        answers = [in_child(fresh_answer) for _ in range(10)]
        stop.set()
        for thread in threads:
            thread.join()
        return answers

    fresh_answer()
    assert in_child(fork_among_them) == [7] * 10
