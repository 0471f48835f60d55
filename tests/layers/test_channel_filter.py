import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import ShapeError, WeightsError
from tests.layers.cases import Case, run_both_passes
from tests.support import assert_all_close, inputs, layer, make_net, write

SHAPE, KEEP_TWO = (2, 5, 3), "filter_param { num_output: 2 }"
NET = "force_backward: true " + inputs(x=SHAPE) + layer("Filter", options=KEEP_TWO)
CASES = [
    Case(
        "Filter",
        [SHAPE],
        KEEP_TWO,
        draw_params=lambda random, shape: [0, 1, 0, 0, 1],
        fixed_params={0},
        name="channels",
    )
]


def test_the_channels_kept_follow_each_edit_of_the_blob(device, random):
    net, x, dy = make_net(NET), random.standard_normal(SHAPE), random.standard_normal((2, 2, 3))
    for mask in [0, 1, 0, 0, 1], [-0.5, 0, 0, 2, 0]:
        net.params["filter"][0].data[...] = mask
        kept, dx = np.flatnonzero(mask), np.zeros(SHAPE)
        dx[:, kept] = dy
        values, diffs = run_both_passes(net, ["y"], [dy], x=x)
        assert_all_close(values + diffs, [x[:, kept], dx])


@pytest.mark.parametrize("value", [0, 1])
def test_a_blob_that_keeps_another_number_is_an_error(device, value):
    net = make_net(NET)
    net.params["filter"][0].data[...] *= value
    with pytest.raises(WeightsError, match=f"keeps {5 * value} channels, but num_output is 2"):
        np.array(net.forward()["y"])


def test_weight_decay_leaves_the_blob_alone():
    write(NET + layer("Reduction", "y", "loss", "loss_weight: 1"), "net")
    solver = caffe.get_solver(write('net: "net" base_lr: 1 weight_decay: 1 lr_policy: "fixed"'))
    solver.net.params["filter"][0].data[2:] = 0
    solver.step(2)
    assert solver.net.params["filter"][0].data.tolist() == [1, 1, 0, 0, 0]


def test_it_cannot_keep_more_than_there_are():
    with pytest.raises(ShapeError, match=r"num_output is 9.* only 5"):
        make_net(NET.replace("num_output: 2", "num_output: 9"))
