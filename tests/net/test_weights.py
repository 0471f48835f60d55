import copy
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import FileError, ShapeError, UsageError, WeightsError
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.support import SMALL_LENET, inputs, layer, lenet_solver, make_net, weights_of, write

DEFINITION = inputs(data=(2, 1, 9, 9), label=(2,)) + SMALL_LENET
ONE_OUTPUT = "inner_product_param { num_output: 1 }"


def test_a_saved_file_holds_each_layers_blobs(device):
    net = make_net(DEFINITION)
    net.forward()
    net.save("weights")
    saved = NetParameter.FromString(Path("weights").read_bytes())
    stored = {
        layer.name: [np.reshape(blob.data, blob.shape.dim) for blob in layer.blobs]
        for layer in saved.layer
        if layer.blobs
    }
    np.testing.assert_equal(stored, {n: [b.data for b in bs] for n, bs in net.params.items()})


def test_weights_load_by_either_form_of_the_constructor():
    net = make_net(DEFINITION)
    net.save(Path("weights"))
    path = write(DEFINITION)
    for loaded in caffe.Net(path, b"weights", caffe.TEST), caffe.Net(path, 1, weights="weights"):
        np.testing.assert_equal(loaded.params_data, net.params_data)


def test_old_blobs_have_four_axes_and_may_be_doubles():
    saved = NetParameter()
    blobs = saved.layer.add(name="ip2").blobs
    blobs.add(num=1, channels=1, height=3, width=11, data=range(33))
    blobs.add(num=1, channels=1, height=1, width=3, double_data=[4, 5, 6])
    Path("weights").write_bytes(saved.SerializeToString())
    weights, bias = make_net(DEFINITION, weights="weights").params["ip2"]
    assert (weights.data[1, 0], bias.data.tolist()) == (11, [4, 5, 6])


def test_saved_diffs_are_loaded_and_others_are_left(device):
    saved = NetParameter()
    blobs = saved.layer.add(name="ip2").blobs
    blobs.add(shape={"dim": [3, 11]}, data=[0] * 33, diff=range(33))
    blobs.add(num=1, channels=1, height=1, width=3, data=[0] * 3, double_diff=[4, 5, 6])
    saved.layer.add(name="ip1").blobs.extend(
        caffe.io.array_to_blobproto(blob.data) for blob in make_net(DEFINITION).params["ip1"]
    )
    Path("weights").write_bytes(saved.SerializeToString())
    net = make_net(DEFINITION)
    net.forward()
    net.backward()
    net.params["ip1"][1].diff[...] = 7
    net.copy_from("weights")
    weights, bias = net.params["ip2"]
    assert (weights.diff[1, 0], bias.diff.tolist()) == (11, [4, 5, 6])
    assert set(net.params["ip1"][1].diff) == {7}


def test_a_diff_of_another_size_does_not_bar_the_weights(capfd):
    saved = NetParameter()
    blobs = saved.layer.add(name="ip2").blobs
    blobs.add(shape={"dim": [3, 11]}, data=[0] * 33)
    blobs.add(shape={"dim": [3]}, data=[4, 5, 6], diff=[1, 2])
    Path("weights").write_bytes(saved.SerializeToString())
    bias = make_net(DEFINITION, weights="weights").params["ip2"][1]
    assert (bias.data.tolist(), bias.diff.tolist()) == ([4, 5, 6], [0, 0, 0])
    assert "blob 1 of layer 'ip2' has 3 values but a diff of 2" in capfd.readouterr().err


def test_a_failed_load_names_both_shapes_and_changes_nothing():
    make_net(DEFINITION.replace("num_output: 3", "num_output: 5")).save("other")
    net = make_net(DEFINITION)
    before = weights_of(net)
    with pytest.raises(WeightsError, match=r"other: blob 0 of layer 'ip2'.*\(5, 11\).*\(3, 11\)"):
        net.copy_from("other")
    np.testing.assert_equal(net.params_data, before)


@pytest.mark.parametrize("content", [b"", b"<html></html>", DEFINITION.encode()])
def test_a_file_that_is_no_caffemodel_is_refused(content):
    Path("weights").write_bytes(content)
    with pytest.raises(WeightsError, match=r"weights.* not a caffemodel"):
        make_net(DEFINITION, weights="weights")


def test_saving_to_a_missing_folder_is_an_error():
    with pytest.raises(FileError, match="Cannot write nowhere/weights"):
        make_net(DEFINITION).save("nowhere/weights")


def test_share_with_shares_data_but_not_diffs(device, random):
    owner, other = make_net(DEFINITION), make_net(DEFINITION)
    batch = {"data": random.standard_normal((2, 1, 9, 9)), "label": [0, 2]}
    other.forward(**batch)
    other.share_with(owner)
    owner.params["ip2"][1].data[...] = 1, 2, 3
    assert other.forward(**batch)["loss"] == owner.forward(**batch)["loss"]
    owner.backward()
    assert owner.params_diff[-1].any() and not other.params_diff[-1].any()


@pytest.mark.parametrize("side", ["params_data", "params_diff"])
def test_parameter_lists_are_padded_views_that_can_be_copied_and_assigned(device, side):
    net = make_net(DEFINITION)
    net.forward()
    net.backward()
    shapes = [
        (4, 1, 3, 3),
        (4, 1, 1, 1),
        (11, 64, 1, 1),
        (11, 1, 1, 1),
        (3, 11, 1, 1),
        (3, 1, 1, 1),
    ]
    assert [array.shape for array in getattr(net, side)] == shapes
    kept = copy.deepcopy(getattr(net, side))
    getattr(net, side)[3][...] = 5
    assert getattr(net.params["ip1"][1], side[-4:]).tolist() == [5] * 11
    with pytest.raises(ShapeError, match="takes 6 arrays, not 5"):
        setattr(net, side, kept[1:])
    with pytest.raises(ShapeError, match=r"\[5\] is \(3, 1, 1, 1\), not \(1,\)"):
        setattr(net, side, [*kept[:5], np.zeros(1)])
    assert getattr(net, side)[3].min() == 5
    setattr(net, side, kept)
    np.testing.assert_equal(getattr(net, side), kept)


def product_net():
    product = layer("InnerProduct", options=ONE_OUTPUT, name="ip")
    return make_net("force_backward: true " + inputs(x=(1, 2)) + product)


@pytest.mark.parametrize("place", [0, slice(1)])
def test_an_assigned_parameter_is_shared_from_the_next_pass_on(device, place):
    net, other = product_net(), product_net()
    net.forward()
    net.params["ip"][place] = other.params["ip"][place]
    other.params["ip"][0].data[...] = 2, 3
    assert net.forward(x=[[1, 10]])["y"].item() == 32
    net.backward(y=[[1]])
    assert other.params["ip"][0].diff.tolist() == [[1, 10]]


def test_a_solver_trains_an_assigned_parameter(device):
    solver, bias = lenet_solver("momentum: 0"), caffe.Blob([3])
    solver.step(1)
    solver.net.params["ip2"][1] = bias
    solver.step(1)
    assert bias.data.any() and bias.data.tolist() == (-bias.diff).tolist()


def test_an_assignment_that_does_not_fit_changes_no_parameter():
    params = product_net().params["ip"]
    params[0].data[...] = 1
    with pytest.raises(ShapeError, match=r"\(1,\).*\(3,\)"):
        params[:] = caffe.Blob([1, 2]), caffe.Blob([3])
    with pytest.raises(UsageError, match="2 parameters"):
        params[:] = [caffe.Blob([1, 2])]
    with pytest.raises(UsageError, match="ndarray"):
        params[0] = np.zeros((1, 2))
    assert params[0].data.tolist() == [[1, 1]]


def test_layers_that_share_a_name_pair_off_in_order(capsys):
    def product(bottom, top, size):
        options = f'num_output: {size} weight_filler {{ type: "gaussian" }}'
        return layer("InnerProduct", bottom, top, f"inner_product_param {{ {options} }}", "same")

    text = inputs(x=(1, 3)) + layer("ReLU", "x", "x", name="same") + product("x", "y", 3)
    path = write(text + product("y", "z", 3) + product("z", "out", 2))
    saved, loaded, sharing = (caffe.Net(path, caffe.TEST) for _ in range(3))
    saved.save("weights")
    loaded.copy_from("weights", strict=True)
    sharing.share_with(saved)
    np.testing.assert_equal([loaded.params_data, sharing.params_data], [saved.params_data] * 2)
    assert main(["check", "-model", path, "-weights", "weights"]) == 0, capsys.readouterr().out


def test_weights_in_the_wrong_place_among_the_arguments_are_refused():
    with pytest.raises(UsageError, match="swapped"):
        caffe.Net("net", caffe.TEST, "weights")
    with pytest.raises(UsageError, match="given twice"):
        caffe.Net("net", "weights", caffe.TEST, weights="others")


def test_grey_weights_in_a_colour_net_get_a_hint():
    convolution = layer("Convolution", options="convolution_param { num_output: 2 kernel_size: 1 }")
    make_net(inputs(x=(1, 1, 2, 2)) + convolution).save("grey")
    with pytest.raises(WeightsError, match=r"for grey images.*-gray"):
        make_net(inputs(x=(1, 3, 2, 2)) + convolution, weights="grey")
