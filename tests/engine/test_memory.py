import itertools

import numpy as np
import pytest

from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.liveness import find_temporaries
from caffe_facade.engine.memory import plan_memory
from caffe_facade.ops.formula import total
from tests.engine.support import recorded


def test_only_what_a_layer_fills_afresh_and_nobody_observes_is_temporary():
    state, scratch, part, shown = (Tensor((4,)) for _ in range(4))

    def record(ops):
        ops.map(total, state.read(), 1.0, out=scratch.overwrite())
        ops.map(total, scratch.read(), 1.0, out=(state.overwrite()))
        ops.map(total, scratch.read()[:1], 1.0, out=part.modify()[:1])
        ops.map(total, scratch.read(), 1.0, out=shown.overwrite())

    assert find_temporaries(recorded(record), {shown.storage}) == {scratch.storage}


@pytest.mark.parametrize("seed", range(20))
def test_temporaries_that_are_alive_together_never_overlap_and_little_is_wasted(seed):
    random = np.random.default_rng(seed)
    tensors = [Tensor((int(size),)) for size in random.integers(1, 5000, 60)]
    sources = [random.integers(max(0, n - 8), n, 2) if n else [] for n in range(len(tensors))]

    def record(ops):
        for tensor, numbers in zip(tensors, sources, strict=True):
            ops.map(total, 1.0, *(tensors[n].read()[:1] for n in numbers), out=tensor.overwrite())

    plan = plan_memory(recorded(record), {tensor.storage for tensor in tensors})
    lasts = [max([n, *(m for m, used in enumerate(sources) if n in used)]) for n in range(60)]
    peak = 0
    for step in range(60):
        alive = [t for n, t in enumerate(tensors) if n <= step <= lasts[n]]
        spans = sorted((plan.offsets[t.storage], plan.offsets[t.storage] + t.count) for t in alive)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise([*spans, (plan.size, None)]))
        peak = max(peak, sum(tensor.count for tensor in alive))
    assert plan.size < 1.7 * peak
    assert all(offset % 64 == 0 for offset in plan.offsets.values())


def test_an_array_that_a_formula_ignores_is_not_kept_alive_for_it():
    a, b, c = tensors = [Tensor((64,)) for _ in range(3)]

    def record(ops):
        ops.map(total, 1.0, out=a.overwrite())
        ops.map(total, a.read(), out=b.overwrite())
        ops.map(lambda x, y: y * y, a.read(), b.read(), out=c.overwrite())

    assert plan_memory(recorded(record), {tensor.storage for tensor in tensors}).size == 2 * 64
