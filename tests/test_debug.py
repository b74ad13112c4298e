"""Mistakes in kernels are reported plainly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.gil import Gil


def pass_in_the_debug_mode(file, *options):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name(file), *options]
    done = subprocess.run(command, env=os.environ | {"KDSTORE_DEBUG": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_check_of_the_debug_mode_fires():
    pass_in_the_debug_mode("debug_cases.py")


def test_questions_about_whole_stores_stay_in_bounds():
    pass_in_the_debug_mode("test_pairs.py", "-k", "plane and not heaps")


@compiled
def read(gil):
    return gil.dedline


@compiled
def write(gil):
    gil.dedline = 1


@compiled
def call(gil):
    gil.dedline()


@pytest.mark.parametrize("mistake", [read, write, call])
def test_a_misspelt_field_is_named_in_any_mode(mistake):
    with pytest.raises(AttributeError) as caught:
        kernel(lambda gil: mistake(gil))(Gil())
    assert str(caught.value) == "the struct Gil has no field 'dedline'"
    assert caught.value.__notes__[0] == f"while compiling test_debug.{mistake.__name__}"
