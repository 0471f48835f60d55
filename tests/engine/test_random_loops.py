"""Random maps and sums, which the engine fuses, against NumPy."""

import numpy as np
import pytest

from caffe_facade.ops.formula import difference, zero
from tests.backends.test_general_ops import run, tensor
from tests.support import assert_close

# Views of an (images, channels, pixels) array, which NumPy's arrays and ours both understand.
VIEWS = [
    lambda x: x,
    lambda x: x,
    lambda x: x,
    lambda x: x.reshape(x.size),
    lambda x: x[:, ::-1],
]


def random_program(random):
    """Steps of (what, view, inputs, output), over four large arrays and two of channels."""
    for _ in range(30):
        what = random.choice(["map", "map", "spread", "sum", "add", "small", "zero"])
        (a, b, c), (s, t) = random.permutation(4)[:3], 4 + random.permutation(2)
        view = VIEWS[random.integers(len(VIEWS))]
        if what == "map":  # Its first input may be reversed, and so belong to another channel.
            yield what, [(a, view), (b, VIEWS[0] if view is VIEWS[-1] else view)], [b, c][a % 2]
        elif what == "spread":
            yield what, [(a, VIEWS[0]), (s, VIEWS[0])], [a, b][c % 2]
        elif what == "small":
            yield what, [(s, VIEWS[0]), (t, VIEWS[0])], s
        elif what == "zero":
            yield what, [], a
        else:
            yield what, [(a, VIEWS[0]), (b, VIEWS[0])], s


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_leave_what_numpy_does(device, monkeypatch, seed):
    monkeypatch.setenv("CAFFE_FACADE_THREADS", "2")
    random = np.random.default_rng(seed)
    shape = (3, 29, [700, 37, 3][seed])
    arrays = [random.standard_normal(shape) for _ in range(4)]
    arrays += [random.standard_normal((shape[1], 1)) for _ in range(2)]
    tensors, program = list(map(tensor, arrays)), list(random_program(random))

    def record(ops):
        for what, inputs, output in program:
            operands, out = (
                [view(tensors[n].read()) for n, view in inputs],
                tensors[output].modify(),
            )
            if what in ("sum", "add"):
                ops.reduce(small_difference, *operands, out=out, accumulate=what == "add")
            elif what == "zero":
                ops.map(zero, out=out)
            else:
                ops.map(difference, *operands, out=out.reshape(*operands[0].shape))

    run(record)
    for what, inputs, output in program:
        operands, out = [view(arrays[n]) for n, view in inputs], arrays[output]
        if what in ("sum", "add"):
            out[:, 0] = out[:, 0] * (what == "add") + small_difference(*operands).sum((0, 2))
        else:
            out[...] = difference(*operands).reshape(out.shape) if operands else 0
    scale = max(abs(array).max() for array in arrays)
    for ours, expected in zip(tensors, arrays, strict=True):
        assert_close(ours.host() / scale + 1, expected / scale + 1)


def small_difference(a, b):
    return (a - b) / 1024.0
