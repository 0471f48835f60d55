import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, UsageError
from tests.layers.cases import Case
from tests.support import assert_close, inputs, layer, make_net, write


class Gain(caffe.Layer):
    """y = x times a learned number, which starts as param_str."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str or 1)
        self.calls = []

    def reshape(self, bottom, top):
        self.calls.append("reshape")
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.calls.append("forward")
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.calls.append(("backward", *propagate_down))
        self.blobs[0].diff[...] += np.vdot(top[0].diff, bottom[0].data)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class Positives(caffe.Layer):
    def __init__(self, definition):
        self.name = definition.name

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        kept = bottom[0].data[bottom[0].data > 0]
        top[0].reshape(len(kept))
        top[0].data[...] = kept


class Failing(caffe.Layer):
    def forward(self, bottom, top):
        raise self.error


def python(name, text=""):
    return f'python_param {{ module: "{__name__}" layer: "{name}" param_str: "{text}" }}'


CASES = [Case("Python", [(2, 3)], python("Gain"))]


def test_the_users_object_is_called_as_in_caffe(device):
    net = make_net(
        inputs(x=(2,)) + layer("Python", options=python("Gain", "3") + " loss_weight: 1"),
        caffe.TEST,
    )
    gain = net.layers[1]
    assert type(gain) is Gain and gain.blobs is net.params["python"]
    assert (gain.type, gain.param_str_, gain.phase, str(gain.phase)) == ("Python", "3", 1, "TEST")
    for _ in range(2):
        assert net.forward(x=[1, 2])["y"].tolist() == [3, 6]
    net.backward()
    assert gain.calls == ["reshape", *["reshape", "forward"] * 2, ("backward", False)]


def test_a_solver_trains_a_python_layer_between_built_in_ones(device):
    dense = "inner_product_param { num_output: 1 bias_term: false weight_filler { value: 2 } }"
    text = (
        inputs(x=(1, 1))
        + layer("InnerProduct", "x", "a", dense)
        + layer("Python", "a", "b", python("Gain", "3"))
    )
    net = write(text + layer("ReLU", "b", "loss", "loss_weight: 1"))
    solver = caffe.get_solver(write(f"net: '{net}' base_lr: 0.01 lr_policy: 'fixed'"))
    solver.net.blobs["x"].data[...] = 5
    solver.step(1)
    assert solver.train_loss == 30
    assert_close(np.ravel(solver.net.params_data), [2 - 0.15, 3 - 0.1])


def test_later_layers_follow_a_shape_chosen_in_forward(device):
    softmax = layer("Softmax", "a", "y", "softmax_param { axis: 0 }")
    net = make_net(
        inputs(x=(4,)) + layer("Python", "x", "a", python("Positives"), "mine") + softmax
    )
    assert net.layers[1].name == "mine"
    assert net.forward(x=[1, 1, 1, 1])["y"].tolist() == [0.25] * 4
    assert net.forward(x=[0, 1, 0, 1])["y"].tolist() == [0.5] * 2


def test_an_exception_passes_through_unchanged():
    net = make_net(layer("Python", "", "", python("Failing")))
    error = net.layers[0].error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        net.forward()
    assert caught.value is error and error.args == ("mine",)


def test_a_missing_module_or_class_is_named():
    with pytest.raises(ImportError, match=r"layer 'python'.*'absent\.layers'.*PYTHONPATH"):
        make_net(layer("Python", "", "", 'python_param { module: "absent.layers" layer: "A" }'))
    with pytest.raises(DefinitionError, match="no subclass of Layer named 'np'"):
        make_net(layer("Python", "", "", python("np")))


def test_a_registered_type_reads_its_own_definition():

    @caffe.register_layer("Amplify")
    class Amplify(Gain):
        def setup(self, bottom, top):
            super().setup(bottom, top)
            self.blobs[0].data[...] = self.layer_param.power_param.scale

    net = make_net(inputs(x=(1,)) + layer("Amplify", options="power_param { scale: 4 }"))
    assert net.forward(x=[2])["y"] == 8
    assert net.layers[1].type in caffe.layer_type_list()
    with pytest.raises(UsageError, match="built-in"):
        caffe.register_layer("ReLU")


class Meddling(caffe.Layer):
    def setup(self, bottom, top):
        self.layer_param = {"parsed": "options"}
        self.blobs.add_blob(1)
        self.blobs[0] = self.weights = caffe.Blob([2, 3])


def test_a_layer_may_replace_its_definition_and_its_blobs_in_setup():
    options = f'python_param {{ module: "{__name__}" layer: "Meddling" }}'
    net = make_net(layer("Python", "", "", options))
    assert net.layers[0].type == "Python"
    assert net.params["python"][0] is net.layers[0].weights


class Misspelled(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def foward(self, bottom, top):
        top[0].data[...] = bottom[0].data


class OneWay(Misspelled):
    def forward(self, bottom, top):
        super().forward(bottom, top)
        self.foward(bottom, top)


class LateLoss(caffe.Layer):
    def forward(self, bottom, top):
        top[0].reshape(*bottom[0].shape)
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff


def after_a_bias(name, options=""):
    python = f'{options} python_param {{ module: "{__name__}" layer: "{name}" }}'
    bias = layer("Bias", "x", "a", "bias_param { num_axes: 0 }")
    return make_net(inputs(x=(2,)) + bias + layer("Python", "a", "y", python))


def test_a_missing_forward_is_named_with_the_method_that_looks_like_it():
    net = after_a_bias("Misspelled")
    with pytest.raises(DefinitionError, match=r"layer 'python'.* no method 'forward'.* 'foward'"):
        net.forward()


def test_a_missing_backward_is_an_error_only_where_a_gradient_is_needed():
    net = after_a_bias("OneWay", "loss_weight: 1")
    assert net.forward(x=[1, 2])["y"].tolist() == [1, 2]
    with pytest.raises(DefinitionError, match="OneWay has no method 'backward'"):
        net.backward()
    net = after_a_bias("OneWay", "loss_weight: 1 propagate_down: false")
    net.forward()
    net.backward()
    assert net.params["bias"][0].diff == 0


def test_a_loss_that_shapes_its_top_in_forward_has_its_weight_at_every_size(device):
    net = after_a_bias("LateLoss", "loss_weight: 3")
    for size in 2, 5, 4:
        net.blobs["x"].reshape(size)
        net.blobs["x"].data[...] = 2
        net.clear_param_diffs()
        assert net._forward(0, 2) == 3 * 2 * size
        net.backward()
        assert net.params["bias"][0].diff == 3 * size
