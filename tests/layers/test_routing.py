import numpy as np
import pytest

from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Case, forward
from tests.support import assert_all_close, inputs, layer, make_net

CASES = [
    Case("Concat", [(2, 1, 3), (2, 4, 3), (2, 2, 3)]),
    Case("Concat", [(2, 3)], name="one-bottom"),
    Case("Slice", [(2, 3, 6)], "slice_param { axis: -1 slice_point: [1, 4] }", tops=3),
    Case("Slice", [(2, 3)], name="one-top"),
    Case("Flatten", [(2, 3, 2)]),
    Case("Reshape", [(2, 6)], "reshape_param { shape { dim: [0, -1, 2] } }"),
    Case("Crop", [(2, 4, 5), (1, 2, 3)], "crop_param { axis: 1 offset: [2, 1] }"),
    Case("Tile", [(2, 3, 2)], "tile_param { tiles: 3 }"),
    Case("Parameter", [], "parameter_param { shape { dim: [2, 3] } }", accumulates=False),
    Case("Silence", [(2, 3), (4,)], tops=0),
]


def counting(*shape):
    return np.arange(np.prod(shape)).reshape(shape)


@pytest.mark.parametrize(("option", "axis"), [("", 1), ("axis: -1", 2), ("concat_dim: 0", 0)])
def test_concat_joins_parts_even_if_one_is_empty(device, option, axis):
    whole = counting(4, 5, 6)
    a, b, c = np.split(whole, [1, 1], axis)
    joined = forward("Concat", f"concat_param {{ {option} }}", a=a, b=b, c=c)
    np.testing.assert_array_equal(joined, whole)


@pytest.mark.parametrize(
    ("option", "cuts", "axis"),
    [("", 3, 1), ("axis: -1 slice_point: [1, 4]", [1, 4], 2), ("slice_dim: 0", 3, 0)],
)
def test_slice_cuts_evenly_or_at_its_points(device, option, cuts, axis):
    x = counting(3, 6, 4)
    parts = forward("Slice", f"slice_param {{ {option} }}", "a b c", x=x)
    assert_all_close(parts, np.split(x, cuts, axis))


@pytest.mark.parametrize(
    ("kind", "option", "old", "new"),
    [
        ("Flatten", "", (2, 3, 4), (2, 12)),
        ("Flatten", "axis: 0 end_axis: -2", (2, 3, 4), (6, 4)),
        ("Reshape", "shape { dim: [0, -1, 2] }", (2, 3, 4), (2, 6, 2)),
        ("Reshape", "shape { dim: [0, -1, 2] }", (0, 3, 4), (0, 6, 2)),
        ("Reshape", "shape { dim: [-1, 4] }", (0, 3, 4), (0, 4)),
        ("Reshape", "shape { dim: [2, 2] } axis: -2", (2, 3, 4), (2, 3, 2, 2)),
        ("Reshape", "shape { dim: 1 } axis: 1 num_axes: 0", (2, 3), (2, 1, 3)),
        ("Reshape", "shape { dim: [1, 0] } axis: 1 num_axes: 2", (2, 1, 4, 5), (2, 1, 4, 5)),
        ("Reshape", "", (1, 1), ()),
    ],
)
def test_new_shapes(kind, option, old, new):
    y = forward(kind, f"{kind.lower()}_param {{ {option} }}", x=counting(*old))
    assert y.shape == new
    np.testing.assert_array_equal(y, counting(*old).reshape(new))


@pytest.mark.parametrize("kind", ["Flatten", "Reshape", "Concat", "Slice"])
def test_a_top_that_only_renames_shares_its_memory_also_after_growing(device, kind):
    text = layer(kind, options="reshape_param { shape { dim: [0, -1] } }") + layer("ReLU", "y", "y")
    net = make_net("force_backward: true " + inputs(x=(1, 2)) + text)
    for items in 1, 3:
        net.blobs["x"].reshape(items, 2)
        net.forward(x=[[-1, 2]] * items)
        assert net.blobs["x"].data.tolist() == [[0, 2]] * items
        assert net.backward(y=np.full((items, 2), 5))["x"].tolist() == [[0, 5]] * items


def test_a_gradient_reaches_a_parameter_through_a_chain_of_shared_blobs(device):
    net = make_net(
        layer("Parameter", "", "p", "parameter_param { shape { dim: [2, 1, 2] } }")
        + layer("Flatten", "p", "flat")
        + layer("Power", "flat", "y", "power_param { power: 2 } loss_weight: 1")
    )
    net.params["parameter"][0].data.flat = [1, 2, 3, 4]
    assert net.forward()["y"].tolist() == [[1, 4], [9, 16]]
    net.backward()
    assert net.params["parameter"][0].diff.ravel().tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("option", "window"),
    [
        ("", np.s_[:, :, :2, :3]),
        ("axis: 1 offset: 1", np.s_[:, 1:3, 1:3, 1:4]),
        ("axis: -2 offset: [2, 0]", np.s_[:, :, 2:, :3]),
    ],
)
def test_crop_takes_a_window(device, option, window):
    x = counting(2, 3, 4, 5)
    y = forward("Crop", f"crop_param {{ {option} }}", x=x, like=np.zeros((7, 2, 2, 3)))
    np.testing.assert_array_equal(y, x[window])


@pytest.mark.parametrize(("axis", "repeats"), [(0, (3, 1, 1)), (-2, (1, 3, 1)), (2, (1, 1, 3))])
def test_tile_repeats_along_an_axis(device, axis, repeats):
    x = counting(2, 3, 4)
    y = forward("Tile", f"tile_param {{ axis: {axis} tiles: 3 }}", x=x)
    np.testing.assert_array_equal(y, np.tile(x, repeats))


@pytest.mark.parametrize(
    ("kind", "bottoms", "tops", "option", "message"),
    [
        ("Concat", "x z", "y", "", r"'x' has shape \(2, 6\) and 'z' has \(3, 2\)"),
        ("Concat", "x v", "y", "", r"'v' has \(2,\)"),
        ("Concat", "x", "y", "axis: 0 concat_dim: 0", "axis or concat_dim, not both"),
        ("Slice", "x", "a b c d", "", "4 tops do not divide axis 1"),
        ("Slice", "x", "a b c", "slice_point: 1", "3 tops need 2"),
        ("Slice", "x", "a b c", "slice_point: [2, 2]", "must rise"),
        ("Slice", "x", "a b", "slice_point: 7", "7 is beyond the end"),
        ("Flatten", "x", "x", "", "cannot work in place"),
        ("Reshape", "x", "y", "shape { dim: [-1, -1] }", "only one dim may be negative"),
        ("Reshape", "x", "y", "shape { dim: [5, -1] }", r"12 elements.* \(5, -1\)"),
        ("Reshape", "x", "y", "shape { dim: [2, 6, 0] }", "no axis of .* to copy"),
        ("Reshape", "x", "y", "axis: 1 num_axes: 2", "do not fit"),
        ("Crop", "x z", "y", "axis: 1 offset: 5", "does not fit"),
        ("Crop", "x z", "y", "axis: 1 offset: [1, 1]", "2 offsets"),
        ("Crop", "x v", "y", "axis: 1", "fewer axes"),
        ("Tile", "x", "y", "", "tiles is 0"),
        ("Parameter", "", "y", "shape { dim: -1 }", "negative size"),
    ],
)
def test_options_that_do_not_fit_are_refused(kind, bottoms, tops, option, message):
    text = layer(kind, bottoms, tops, f"{kind.lower()}_param {{ {option} }}")
    with pytest.raises((DefinitionError, ShapeError), match=rf"\({kind}\): .*{message}"):
        make_net(inputs(x=(2, 6), z=(3, 2), v=(2,)) + text)
