import numpy as np
import pytest

from caffe_facade.errors import DataError, DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, forward, labels
from tests.support import assert_close, inputs, layer, make_net


def embed(rows, width, options=""):
    return f"embed_param {{ input_dim: {rows} num_output: {width} {options} }}"


SELECTOR = Bottom((5, 1), lambda random, shape: [[1], [0], [-2], [0.5], [0]], differentiable=False)
CASES = [
    Case("Embed", [labels((3, 4), 5)], embed(5, 3)),
    Case("Embed", [labels((2,), 5)], embed(5, 3, "bias_term: false"), name="no-bias"),
    Case("BatchReindex", [(4, 2, 3), labels((7,), 4)]),
    Case("Filter", [(5, 2, 3), (5,), SELECTOR], tops=2),
]
WITHOUT_GRADIENT = ["ArgMax"]


@pytest.mark.parametrize(
    ("rows", "width", "shape"), [(7, 3, (2, 5)), (50, 130, (400,)), (1, 1, ())]
)
def test_embed_looks_rows_up_and_sums_their_gradients_in_order(device, random, rows, width, shape):
    net = make_net(inputs(x=shape) + layer("Embed", options=embed(rows, width) + " loss_weight: 1"))
    x = random.integers(rows, size=shape)
    weights, bias = net.params["embed"]
    for array in weights.data, bias.data, net.blobs["y"].diff:
        array[...] = random.standard_normal(array.shape)
    assert_close(net.forward(x=x)["y"], weights.data[x] + bias.data)
    net.backward()
    expected = np.zeros((rows, width), np.float32)
    np.add.at(expected, x, net.blobs["y"].diff)
    np.testing.assert_array_equal(weights.diff, expected)


def test_batch_reindex_repeats_and_drops_items(device, random):
    x, indices = np.float32(random.standard_normal((4, 2, 3))), [3, 0, 3, 3, 1]
    np.testing.assert_array_equal(forward("BatchReindex", x=x, indices=indices), x[indices])


@pytest.mark.parametrize("bad", [4, -1, 1e20, np.nan])
@pytest.mark.parametrize(
    ("subject", "limit"),
    [
        (layer("Embed", "indices", "y", embed(4, 2), "subject"), "input_dim is 4"),
        (layer("BatchReindex", "x indices", "y", "", "subject"), "has 4 items"),
    ],
    ids=["Embed", "BatchReindex"],
)
def test_an_index_out_of_range_is_an_error_that_the_net_survives(device, subject, limit, bad):
    net = make_net("force_backward: true " + inputs(x=(4, 2), indices=(3,)) + subject)
    x = np.ones((4, 2))
    with pytest.raises(DataError, match=f"'subject': index .* is out of range.*{limit}"):
        net.forward(x=x, indices=np.array([0, bad, 1]))
    net.backward()
    assert net.forward(x=x, indices=np.array([0, 3, 1]))["y"].shape == (3, 2)


def test_filter_follows_its_selector_from_pass_to_pass(device, random):
    after = layer("InnerProduct", "y", "z", "inner_product_param { num_output: 2 }")
    text = inputs(x=(4, 3), keep=(4,)) + layer("Filter", "x keep") + after
    net = make_net("force_backward: true " + text)
    assert net.blobs["y"].shape == (4, 3)
    net.params["innerproduct"][0].data[...] = 1
    for keep in [1, 0, 1, 0], [0, 2, 0, -1], [0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0, 1, 1], [1]:
        x, keep = random.standard_normal((len(keep), 3)), np.array(keep)
        net.blobs["x"].reshape(*x.shape)
        net.blobs["keep"].reshape(*keep.shape)
        z = net.forward(x=x, keep=keep)["z"]
        assert_close(z, x[keep != 0] @ np.ones((3, 2)))
        assert_close(net.backward(z=np.ones(z.shape))["x"], np.outer(keep != 0, [2, 2, 2]))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("k", [1, 3])
def test_argmax_along_an_axis_gives_indices_or_values_with_ties_to_the_last(
    device, random, axis, k
):
    x = random.integers(-3, 3, (3, 40, 2, 90))
    order = np.flip(np.argsort(x, axis, kind="stable"), axis).take(range(k), axis)
    for values, expected in (False, order), (True, np.take_along_axis(x, order, axis)):
        options = f"argmax_param {{ axis: {axis} top_k: {k} out_max_val: {values} }}"
        np.testing.assert_array_equal(forward("ArgMax", options, x=x), expected)


@pytest.mark.parametrize(
    ("shape", "top_shape"), [((2, 4), (2, 2, 3)), ((2, 2, 1, 2), (2, 2, 3, 1))]
)
def test_argmax_without_an_axis_puts_values_after_indices(device, shape, top_shape):
    x = np.reshape([5, 9, 7, 6, 1, -np.inf, 8, -np.inf], shape)
    y = forward("ArgMax", "argmax_param { top_k: 3 out_max_val: true }", x=x)
    expected = [[[1, 2, 3], [9, 7, 6]], [[2, 0, 3], [8, 1, -np.inf]]]
    np.testing.assert_array_equal(y, np.reshape(expected, top_shape))


def test_argmax_ranks_nan_first(device):
    y = forward("ArgMax", "argmax_param { top_k: 4 axis: 0 }", x=[np.nan, 2, np.nan, 1])
    np.testing.assert_array_equal(y, [2, 0, 1, 3])


@pytest.mark.parametrize(
    ("subject", "error", "message"),
    [
        (layer("ArgMax", options="argmax_param { top_k: 4 }"), ShapeError, "offers 3 values"),
        (layer("ArgMax", options="argmax_param { top_k: 0 }"), DefinitionError, "top_k is 0"),
        (layer("Embed", options=embed(0, 2)), DefinitionError, "input_dim is 0"),
        (layer("BatchReindex", "v x"), ShapeError, "one axis of indices"),
        (layer("Filter", "v x"), ShapeError, "one value for each item"),
        (layer("Filter", "x v", "y z"), DefinitionError, "it has 2 tops"),
    ],
)
def test_options_and_bottoms_that_do_not_fit_are_refused(subject, error, message):
    with pytest.raises(error, match=message):
        make_net(inputs(x=(2, 3), v=(2,)) + subject)


def test_indices_have_no_gradient():
    subject = layer("Embed", options=embed(3, 2) + " propagate_down: true loss_weight: 1")
    net = make_net(inputs(x=(2,)) + subject)
    net.forward()
    with pytest.raises(DefinitionError, match="no gradient for its indices"):
        net.backward()
