"""The conformance cases as tests. CONFORMANCE names a copy of their folder, with its check.py."""

import functools
import gc
import os
import runpy
from pathlib import Path
from typing import Any

import pytest

import caffe_facade as caffe

FOLDER = Path(os.environ["CONFORMANCE"])
CASES = FOLDER / "cases"
NAMES = sorted(str(case.parent.relative_to(CASES)) for case in CASES.glob("*/*/case.json"))


@functools.cache
def checker() -> dict[str, Any]:
    gc.freeze()  # The checker collects garbage after each case, and pytest's heap is large.
    return runpy.run_path(str(FOLDER / "check.py"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    caffe.set_mode_gpu()
    run_case, runner = checker()["run_case"], checker()["Runner"]
    if mismatch := run_case(str(CASES / name), runner(caffe), verbose=True):
        pytest.fail(mismatch, pytrace=False)
