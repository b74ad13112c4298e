"""The wheel holds the whole package and nothing else, and works when installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*args, **options):
    result = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    (built,) = folder.glob("kdstore-*-py3-none-any.whl")
    return built


def test_the_wheel_holds_the_sources_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {"kdstore/py.typed", *(path.relative_to(ROOT).as_posix() for path in ROOT.glob("kdstore/**/*.py"))}


def test_the_installed_command_imports_a_csv_and_answers(wheel, tmp_path):
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    # Compiled kernels are keyed on their sources, so the checkout's serve the copy too, and save compiling again.
    for cached in ROOT.glob("kdstore/**/__pycache__/*.nb[ic]"):
        (copy := site / cached.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(cached, copy)
    # As in a base install, what only an extra brings cannot be imported.
    extras = ["dask", "distributed", "ijson", "laspy", "matplotlib", "pandas", "plyfile", "scipy", "sklearn"]
    for name in extras:
        (site / f"{name}.py").write_text(f"raise ModuleNotFoundError('not in a base install', name='{name}')")
    (tmp_path / "points.csv").write_text("name,x,y\nfar,9,6\nnear,2,3\n")
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}

    assert run("-c", "import kdstore; print(kdstore.__file__)", **outside).startswith(str(site))
    run(site / "bin" / "kdstore", "import", "points.kd", "points.csv", **outside)
    answer = run(site / "bin" / "kdstore", "nearest", "points.kd", "2,4.5", "-k", "1", "--format", "json", **outside)
    assert json.loads(answer) == [{"id": 1, "distance": 1.5, "point": [2, 3], "payload": {"name": "near"}}]
