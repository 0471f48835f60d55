"""Nets and blobs that are pickled or deep-copied, and nets and solvers built from messages."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import layers as L
from caffe_facade.errors import DefinitionError, UsageError
from caffe_facade.proto.caffe_pb2 import NetParameter, SolverParameter
from tests.support import assert_close, data_layer, inputs, layer, make_net, write_lmdb

DENSE = "inner_product_param { num_output: 3 bias_term: false weight_filler { value: 2 } }"
NET = "force_backward: true " + inputs(x=(1, 3))
NET += layer("InnerProduct", "x", "a", DENSE, "first")
NET += layer("InnerProduct", "a", "y", DENSE, "second")


@pytest.fixture(params=["pickle", "deepcopy"])
def duplicate(request):
    return copy.deepcopy if request.param == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))


class Scorer(caffe.Net):
    def __init__(self, model):
        super().__init__(model, caffe.TEST)
        self.offset, self.output = 1, self.blobs["y"]

    def score(self, value):
        self.forward(x=np.full((1, 3), value))
        return self.output.data[0, 0].item() + self.offset


def test_a_copy_has_the_nets_shapes_and_values_and_goes_its_own_way(device, duplicate):
    net = make_net(NET)
    net.params["first"][0].data[...] = np.eye(3)
    net.blobs["x"].reshape(2, 3)
    net.forward(x=np.ones((2, 3)))
    net.backward(y=np.ones((2, 3)))
    twin = duplicate(net)
    net.params["first"][0].data[...] = 0
    assert twin.blobs["y"].data.tolist() == [[6] * 3] * 2
    assert twin.params["second"][0].diff.tolist() == [[2] * 3] * 3
    with pytest.raises(UsageError, match="forward before backward"):
        twin.backward()
    assert twin.forward(x=np.full((2, 3), 2))["y"].tolist() == [[12] * 3] * 2
    assert net.forward()["y"].tolist() == [[0] * 3] * 2


def test_tied_parameters_stay_tied(duplicate):
    net = make_net(NET)
    net.params["second"][0] = net.params["first"][0]
    twin = duplicate(net)
    twin.params["first"][0].data[...] = 1
    assert twin.forward(x=np.ones((1, 3)))["y"].tolist() == [[9] * 3]


def test_a_copy_still_reuses_its_memory(duplicate):
    twin = duplicate(make_net(NET, caffe.TEST).reuse_memory())
    assert twin.forward(x=np.ones((1, 3)))["y"].tolist() == [[36] * 3]
    with pytest.raises(UsageError, match="reuses its memory"):
        duplicate(twin.blobs["a"])


def test_a_copy_goes_on_in_the_data(duplicate):
    write_lmdb("db", np.zeros((6, 1, 2, 2), np.uint8), range(6))
    net = make_net(data_layer(batch=2))
    net.forward()
    assert duplicate(net).forward()["label"].tolist() == [2, 3]


def test_a_copy_goes_on_in_its_sequences_at_a_new_number_of_streams(duplicate):
    options = "recurrent_param { num_output: 1 weight_filler { value: 1 } }"
    net = make_net(inputs(x=(1, 1, 1), cont=(1, 1)) + layer("RNN", "x cont", "y", options))
    net.blobs["x"].reshape(1, 2, 1)
    net.blobs["cont"].reshape(1, 2)
    net.forward(x=np.ones((1, 2, 1)), cont=np.ones((1, 2)))
    assert_close(duplicate(net).forward()["y"].ravel(), [np.tanh(np.tanh(1 + np.tanh(1)))] * 2)


def test_a_subclass_with_its_attributes_can_go_to_a_process_pool(tmp_path):
    (model := tmp_path / "net.prototxt").write_text(NET)
    net = Scorer(model)
    model.unlink()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(net.score, [1, 2])) == [37, 73]


def test_copied_parameters_are_blobs_of_their_own(device, duplicate):
    net = make_net(NET)
    params = duplicate(net.params)
    net.params["first"][0].data[...] = 0
    assert params["first"][0].data.tolist() == [[2] * 3] * 3
    assert not params["first"][0].diff.any()
    params["first"][0] = other = caffe.Blob([7])
    assert params["first"][0] is other


def test_a_shallow_copy_shares_everything():
    net = make_net(NET)
    copy.copy(copy.copy(net).params["first"][0]).data[...] = 5
    assert net.params["first"][0].data.max() == 5


def specified():
    spec = caffe.NetSpec()
    spec.x = L.Input(shape={"dim": [2]})
    spec.y = L.Bias(spec.x, axis=0, filler={"value": 3}, loss_weight=1)
    return spec.to_proto()


def test_a_net_is_built_from_a_message_which_it_leaves_alone():
    net = caffe.Net(definition := specified(), caffe.TEST, stages=["a"])
    assert net.forward(x=[1, 2])["y"].tolist() == [4, 5]
    assert definition == specified()


def test_a_message_in_an_old_form_is_upgraded():
    old = NetParameter(input=["x"], input_dim=[1, 1, 1, 2])
    old.layers.add(name="relu", type="RELU", bottom=["x"], top=["y"])
    assert caffe.Net(old, caffe.TEST).forward(x=[[[[-1, 2]]]])["y"].ravel().tolist() == [0, 2]


@pytest.mark.parametrize("build", [caffe.get_solver, caffe.SGDSolver])
def test_a_solver_is_built_from_a_message(build, duplicate):
    solver = build(SolverParameter(net_param=specified(), base_lr=0.5, lr_policy="fixed"))
    solver.step(1)
    assert solver.net.params["y"][0].data.tolist() == [2.5, 2.5]
    with pytest.raises(TypeError, match="snapshot"):
        duplicate(solver)


def test_a_wrong_message_is_named():
    with pytest.raises(UsageError, match=r"SolverParameter: .* got a NetParameter"):
        caffe.get_solver(specified())
    with pytest.raises(DefinitionError, match="NetParameter: it defines no layers"):
        caffe.Net(NetParameter(), caffe.TEST)
