"""Random nets with every pass over the op list, against the CPU, which has its own such test.

`RANDOM_NETS=200` asks for a longer search.
"""

import os

import numpy as np
import pytest

from tests.gpu.nets import random_layers, solver_for
from tests.gpu.support import warnings_in
from tests.support import assert_close, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.cudnn]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETS", "2"))))
def test_a_random_net_gets_the_cpus_gradients(seed, monkeypatch, capfd):
    monkeypatch.setenv("CAFFE_FACADE_CHANNELS_LAST", "1")
    random = np.random.default_rng(seed)
    layers, shape = random_layers(random), (int(random.choice([1, 3, 4])), 3, 5, 6)
    steps = []
    for device, reuses in ("cpu", False), ("cuda", True), ("cuda", False):
        solver = solver_for(layers, shape).to(device)
        before = np.concatenate(weights_of(solver.net), axis=None)
        (solver.reuse_memory() if reuses else solver).step(2)
        steps.append(np.concatenate(weights_of(solver.net), axis=None) - before)
    for step in steps[1:]:
        assert_close(step, steps[0], 1e-3)
    assert warnings_in(capfd, "dropped") == []
