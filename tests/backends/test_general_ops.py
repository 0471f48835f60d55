import numpy as np
import pytest

from caffe_facade import runtime
from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.faults import FaultLog
from caffe_facade.engine.plan import Work
from caffe_facade.engine.plan_cache import DeviceContext, PlanCache
from caffe_facade.ops.formula import exp, identity, log, log1p, maximum, sqrt, tanh, where
from caffe_facade.ops.protocol import Row
from tests.support import assert_close


def tensor(values):
    result = Tensor(np.shape(values))
    result.host()[...] = values
    return result


def run(record):
    PlanCache(DeviceContext(), FaultLog("test")).run(runtime.active_device(), Work("test", record))


def mixture(a, b, scale):
    return where(a > b, sqrt(a) - b, log(a) / scale), maximum(a * b, 1.5)


def expected_mixture(a, b, scale):
    return np.where(a > b, np.sqrt(a) - b, np.log(a) / scale), np.maximum(a * b, 1.5)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((), ()), ((70001,), ()), ((3, 5, 7), (5, 1)), ((4, 1, 5000), (3, 1)), ((0, 3), (3,))],
)
def test_map_broadcasts_as_numpy_does(device, random, a_shape, b_shape):
    a, b = (tensor(random.uniform(0.5, 2, shape)) for shape in (a_shape, b_shape))
    outs = [Tensor(np.broadcast_shapes(a_shape, b_shape)) for _ in range(2)]
    run(lambda ops: ops.map(mixture, a.read(), b.read(), 3.0, out=[y.overwrite() for y in outs]))
    for out, expected in zip(outs, expected_mixture(a.host(), b.host(), 3), strict=True):
        assert_close(out.host(), expected)


@pytest.mark.parametrize(
    ("formula", "exact"), [(exp, np.exp), (log, np.log), (log1p, np.log1p), (tanh, np.tanh)]
)
def test_functions_are_accurate_over_the_whole_range(device, random, formula, exact):
    sizes = np.r_[10 ** random.uniform(-37, 38, 4000), random.uniform(0, 2, 4000), 0:110:0.07]
    x = tensor(np.r_[sizes, -sizes, np.inf, -np.inf, np.nan, 1, -1, 88.72, 88.73])
    y = Tensor(x.shape)
    run(lambda ops: ops.map(formula, x.read(), out=y.overwrite()))
    with np.errstate(all="ignore"):
        expected = exact(x.host().astype(np.float64)).astype(np.float32)
    limits = np.finfo(np.float32)
    np.testing.assert_allclose(y.host(), expected, rtol=3 * limits.eps, atol=limits.tiny)


def test_the_cpu_flushes_denormal_numbers_but_leaves_the_callers_mode_alone():
    x = tensor([1e-30, 1e-40])
    run(lambda ops: ops.map(lambda a, b: a * b, x.read(), 1e-10, out=x.overwrite()))
    assert x.host().tolist() == [0, 0]
    assert (np.float32(1e-30) * np.float32(1e-10)).view(np.uint32) > 0


def test_map_reads_all_inputs_before_it_writes_over_any(device):
    a, b = tensor([1, 2]), tensor([3, 4])
    run(lambda ops: ops.map(identity, a.read(), b.read(), out=[b.overwrite(), a.overwrite()]))
    assert (a.host().tolist(), b.host().tolist()) == ([3, 4], [1, 2])


@pytest.mark.parametrize(
    "key", [np.s_[1], np.s_[:, 1:3], np.s_[::-1, -1, ::2], np.s_[:, None, 2:, 5], np.s_[:, 3:3]]
)
def test_views_index_as_numpy_does(device, random, key):
    values = random.standard_normal((3, 4, 700)).astype(np.float32)
    x, y, total = tensor(values), Tensor(values.shape), Tensor((3, 2))

    def record(ops):
        ops.map(abs, x.read()[key], out=y.modify()[key])
        ops.reduce(identity, x.read().transpose(2, 1, 0)[:, ::-2], out=total.modify()[:, 1])

    run(record)
    expected = np.zeros_like(values)
    expected[key] = abs(values[key])
    np.testing.assert_array_equal(y.host(), expected)
    assert_close(total.host(), np.c_[np.zeros(3), values[:, ::-2].sum((1, 2))])


def test_map_each_gives_every_row_its_own_scalars(device, random):
    before = [random.standard_normal(shape) for shape in [(1,), (3, 4), (9000,), (0,)]]
    xs, shift = [tensor(values) for values in before], tensor(0.5)
    rows = [Row([x.read(), n + 2.0, shift.read()], [x.overwrite()]) for n, x in enumerate(xs)]
    run(lambda ops: ops.map_each(lambda x, scale, shift: x * scale + shift, rows))
    for n, (x, values) in enumerate(zip(xs, before, strict=True)):
        assert_close(x.host(), values * (n + 2) + 0.5)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((300001,), (0,)),
        ((50, 3, 700), (0, 2)),
        ((300, 5), (0,)),
        ((3, 4, 5000), (1,)),
        ((2, 3, 4, 5), (1, 3)),
        ((6,), ()),
        ((0, 4), (0,)),
    ],
)
def test_reduce_sums_over_the_axes_that_the_output_lacks(device, random, shape, axes, accumulate):
    a, b = (tensor(random.uniform(0.5, 2, shape)) for _ in range(2))
    terms = expected_mixture(a.host().astype(np.float64), b.host(), 3)
    sums = [term.sum(axes, keepdims=True) for term in terms]
    outs = [tensor(np.full(total.shape, 7)) for total in sums]
    targets = [out.modify() for out in outs]
    run(
        lambda ops: ops.reduce(mixture, a.read(), b.read(), 3.0, out=targets, accumulate=accumulate)
    )
    for out, total in zip(outs, sums, strict=True):
        assert_close(out.host(), total + 7 * accumulate)


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 1), (3, 5, 7), (70, 601, 300), (530, 40, 400), (9, 450, 3300), (2, 3, 0), (0, 3, 2)],
)
def test_gemm_in_every_layout(device, random, m, n, k, transpose_a, transpose_b):
    a, b = random.standard_normal((m, k)), random.standard_normal((k, n))
    left, right = tensor(a.T if transpose_a else a), tensor(b.T if transpose_b else b)
    out, layout = (
        tensor(np.full((m, n), np.nan)),
        {"transpose_a": transpose_a, "transpose_b": transpose_b},
    )

    def twice(ops):
        ops.gemm(left.read(), right.read(), out=out.modify(), **layout)
        ops.gemm(left.read(), right.read(), out=out.modify(), accumulate=True, **layout)

    run(twice)
    assert_close(out.host(), 2 * a @ b)


def test_uniform_gives_the_published_philox_numbers_and_moves_on(device):
    state, first, second = Tensor((4,)), Tensor((4,)), Tensor((10001,))
    run(lambda ops: ops.uniform(state.modify(), out=first.overwrite()))
    # Random123's known answer for Philox4x32-10 with a zero key and counter.
    known = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    np.testing.assert_array_equal(first.host() * 2**24, known >> 8)
    run(lambda ops: ops.uniform(state.modify(), out=second.overwrite()))
    assert state.host().view(np.uint32).tolist() == [0, 0, 2, 0]
    assert not np.isin(first.host(), second.host()).any()
    assert np.abs(np.sort(second.host()) - np.linspace(0, 1, 10001)).max() < 0.02
