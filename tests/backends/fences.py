"""A fixture. In a conftest.py its imports would fix the vector unit before `vector_units` can."""

import numpy as np
import pytest

from caffe_facade.backends.cpu.memory import aligned_zeros
from caffe_facade.backends.cpu.program import Workspace


@pytest.fixture
def fenced_workspaces(monkeypatch):
    """A kernel that reads what it has not written gets NaN, and one that overruns is seen."""
    fences = []

    def reserve(self, count):
        block = aligned_zeros(count + 4096)
        block[:count] = np.nan
        fences.append(block[count:])
        return block

    monkeypatch.setattr(Workspace, "reserve", reserve)
    monkeypatch.setenv("CAFFE_FACADE_THREADS", "1")  # The fence then follows every task's scratch.
    yield fences
    assert not np.any(fences)
