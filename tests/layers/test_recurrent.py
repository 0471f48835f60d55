import numpy as np
import pytest

from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, forward, labels
from tests.support import assert_all_close, assert_close, inputs, layer, make_net

STATES = {"RNN": ["h"], "LSTM": ["h", "c"]}


def options(exposed=False):
    return f"recurrent_param {{ num_output: 5 expose_hidden: {exposed} }}"


def mild(random, shape):
    """Weights that do not saturate the gates."""
    return random.uniform(-0.6, 0.6, shape)


# It starts afresh, so that the state which earlier passes leave does not matter.
CONT = Bottom((4, 2), lambda *_: [[0, 0], [1, 1], [1, 0], [1, 1]], differentiable=False)
CASES = [Case("LSTMUnit", [(1, 4, 3), (1, 4, 12), labels((1, 4), 2)], tops=2)]
for kind, states in STATES.items():
    firsts = [Bottom((1, 2, 5), differentiable=False)] * len(states)
    CASES += [
        Case(kind, [(4, 2, 3), CONT], options(), draw_params=mild),
        Case(
            kind,
            [(4, 2, 3, 2), Bottom((4, 2), lambda _, shape: np.ones(shape), False), (2, 3), *firsts],
            options(exposed=True),
            tops=1 + len(states),
            scored=1,
            draw_params=mild,
            name="static-exposed",
        ),
    ]


def lstm_cell(c, gates, cont):
    i, f, o, _ = np.split(1 / (1 + np.exp(-gates)), 4, -1)
    c = cont[..., None] * f * c + i * np.tanh(np.split(gates, 4, -1)[3])
    return c, o * np.tanh(c)


def unrolled(kind, params, x, cont, static=None, h=0, c=0):
    """The outputs, and then the last states."""
    x_weights, bias, *others = params
    if static is not None:
        bias = bias + static @ others.pop(0).T
    outputs, h = [], h * np.ones(5)
    for x_t, cont_t in zip(x.reshape(*cont.shape, -1), cont, strict=True):
        gates = x_t @ x_weights.T + bias + (cont_t[:, None] * h) @ others[0].T
        c, h = lstm_cell(c, gates, cont_t) if kind == "LSTM" else (c, np.tanh(gates))
        outputs.append(h if kind == "LSTM" else np.tanh(h @ others[1].T + others[2]))
    return np.reshape(outputs, (*cont.shape, 5)), *[h, c][: len(STATES[kind])]


def build(random, kind, shapes, tops="y", exposed=False):
    net = make_net(inputs(**shapes) + layer(kind, " ".join(shapes), tops, options(exposed), "cell"))
    net.params_data = params = [mild(random, blob.shape) for blob in net.params["cell"]]
    return net, params


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("RNN", [(5, 6), (5,), (5, 7), (5, 5), (5, 5), (5,)]),
        ("LSTM", [(20, 6), (20,), (20, 7), (20, 5)]),
    ],
)
def test_parameters_are_in_caffes_order(random, kind, shapes):
    _, params = build(random, kind, {"x": (4, 2, 3, 2), "cont": (4, 2), "static": (2, 7)})
    assert [param.shape for param in params] == shapes


@pytest.mark.parametrize("kind", STATES)
def test_the_state_carries_over_to_the_next_pass(device, random, kind):
    net, params = build(random, kind, {"x": (3, 4, 2), "cont": (3, 4)})
    x, cont = random.standard_normal((9, 4, 2)), np.ones((9, 4))
    cont[3, 0] = cont[4, 1] = cont[8, 2] = 0
    parts = []
    for part in slice(0, 3), slice(3, 4), slice(4, 9):
        net.blobs["x"].reshape(*x[part].shape)
        net.blobs["cont"].reshape(*cont[part].shape)
        parts.append(net.forward(x=x[part], cont=cont[part])["y"].copy())
    assert_close(np.concatenate(parts), unrolled(kind, params, x, cont)[0])


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize("static", [{}, {"static": (3, 4)}], ids=["plain", "static"])
def test_exposed_states_come_in_as_bottoms_and_go_out_as_tops(device, random, kind, static):
    shapes = {"x": (4, 3, 2, 2), "cont": (4, 3), **static, **dict.fromkeys(STATES[kind], (1, 3, 5))}
    tops = ["y", *(f"last_{name}" for name in STATES[kind])]
    net, params = build(random, kind, shapes, " ".join(tops), exposed=True)
    arrays = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    arrays["cont"] = random.choice([0, 0.5, 1, 1], (4, 3))
    for _ in range(2):
        outputs = net.forward(**arrays)
        assert_all_close([outputs[top] for top in tops], unrolled(kind, params, **arrays))


def test_lstm_unit_forgets_where_a_sequence_begins(device, random):
    c, gates = random.standard_normal((1, 3, 4)), 5 * random.standard_normal((1, 3, 16))
    cont = np.array([[1, 0, 1]])
    results = forward("LSTMUnit", tops="next h", c=c, gates=gates, cont=cont)
    assert_all_close(results, lstm_cell(c, gates, cont))


@pytest.mark.parametrize(
    ("subject", "error", "message"),
    [
        (layer("RNN", "x cont"), DefinitionError, "num_output is 0"),
        (layer("LSTM", "x cont h", "y z", options(True)), DefinitionError, "needs 4 bottoms"),
        (layer("RNN", "x h", "y", options()), ShapeError, r"\(steps, streams\)"),
        (layer("RNN", "x cont h", "y", options()), ShapeError, "static input"),
        (layer("RNN", "x cont h", "y z", options(True)), ShapeError, r"must be \(1, 2, 5\)"),
        (layer("LSTMUnit", "h x cont", "y z"), ShapeError, r"4 \* size"),
    ],
)
def test_bottoms_that_do_not_fit_are_refused(subject, error, message):
    with pytest.raises(error, match=message):
        make_net(inputs(x=(3, 2, 4), cont=(3, 2), h=(1, 2, 6)) + subject)
