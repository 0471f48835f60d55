"""What scripts written for pycaffe count on."""

import re
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from tests.support import inputs, layer, lenet_solver, make_net, run_python, write

TWO_RELUS = (
    "force_backward: true "
    + inputs(x=(2, 3))
    + layer("ReLU", "x", "a", name="first")
    + layer("ReLU", "a", "y", "loss_weight: 2")
)


def test_caffe_and_its_submodules_are_our_very_modules():
    script = """
import caffe.proto.caffe_pb2, caffe._caffe, caffe.pycaffe, caffe_facade, sys
from caffe.proto import caffe_pb2
names = [name for name in sys.modules if name.split(".")[0] == "caffe"]
assert all(sys.modules[name] is sys.modules["caffe_facade" + name[5:]] for name in names)
assert caffe_pb2.__spec__.name == "caffe_facade.proto.caffe_pb2"
print(len(names), caffe._caffe.BlobVec.__name__)
import caffe.absent
"""
    result = run_python("-c", script)
    assert result.stdout == "5 BlobVec\n"
    assert result.stderr.endswith("No module named 'caffe.absent'\n")


def test_a_star_import_brings_the_names_that_a_plain_one_leaves_for_later():
    script = """
import caffe, sys
assert not {"caffe_facade.io", "caffe_facade.net_spec"} & set(sys.modules)
from caffe import *
NetSpec, layers.ReLU, params.Pooling.MAX, to_proto, Classifier, Detector, io.Transformer
proto.caffe_pb2, pycaffe.Net, net_spec.Top, classifier.Classifier, detector.Detector
"""
    assert run_python("-c", script).stderr == ""


def test_nets_can_be_subclassed_and_take_new_attributes():
    class Mine(caffe.Net):
        def __init__(self, path):
            caffe.Net.__init__(self, path.encode(), caffe.TEST)
            self.name = self.layers[1].note = "mine"

    net = Mine(write(TWO_RELUS))
    assert (net.name, net.layer_dict["first"].note) == ("mine", "mine")
    assert [name for name, _ in net.blobs.iteritems()] == net._blob_names == ["x", "a", "y"]
    assert net.blobs.has_key("a") and list(net.params.itervalues()) == []


def test_a_script_may_keep_its_own_device_on_a_net():
    net = make_net(TWO_RELUS)
    net.device = 0
    assert net.forward()["y"].shape == (2, 3)
    assert (net.device, net.blobs["y"].device) == (0, "cpu")


def test_passes_by_layer_number_and_their_callbacks(device):
    net, calls = make_net(TWO_RELUS), []
    net.blobs["x"].data[...] = 1
    net.before_forward(lambda index: calls.append(f"f{index}"))
    net.after_forward(lambda index: net.blobs["a"].data.__imul__(5 if index == 1 else 1))
    net.after_backward(lambda index: calls.append(f"b{index}"))
    assert net._forward(0, 2) == 2 * 6 * 5
    net._backward(2, 1)
    assert calls == ["f0", "f1", "f2", "b2", "b1"]
    assert net.blobs["x"].diff.tolist() == [[2] * 3] * 2


def test_any_number_of_items_goes_through_in_batches(device, random):
    net, (x, dy) = make_net(TWO_RELUS), random.standard_normal((2, 5, 3)).astype(np.float32)
    y = np.maximum(x, 0)
    np.testing.assert_equal(net.forward_all(blobs=["a"], x=x), {"a": y, "y": y})
    np.testing.assert_equal(net.forward_backward_all(x=x, y=dy), ({"y": y}, {"x": dy * (x > 0)}))


def test_a_solver_shares_its_weights_and_follows_a_changed_rate():
    solver = lenet_solver()
    net = caffe.Net("net.prototxt", caffe.TEST)
    solver.share_weights(net)
    solver.param.base_lr = 0.25
    solver.step(1)
    assert solver.lr == 0.25
    np.testing.assert_equal(net.params_data, solver.net.params_data)


def test_a_setting_keeps_gpu_scripts_on_the_cpu(monkeypatch, capfd):
    monkeypatch.setenv("CAFFE_FACADE_DEVICE", "cpu")
    caffe.set_device(7)
    caffe.set_mode_gpu()
    assert caffe.check_mode_cpu()
    assert re.findall(r"Ignoring (\w+)", capfd.readouterr().err) == ["set_device", "set_mode_gpu"]


def test_the_log_obeys_glogs_settings(monkeypatch, capfd):
    monkeypatch.setenv("GLOG_log_dir", str(Path.cwd()))
    caffe.log("kept")
    caffe.init_log(0, True)
    caffe.log("not in the file")
    caffe.init_log(1)
    caffe.log("dropped")
    assert re.findall(r"\] (.*)", Path("caffe.INFO").read_text()) == ["kept"]
    assert re.findall(r"\] (.*)", capfd.readouterr().err) == ["kept", "not in the file"]


def test_a_timer_reads_its_clock_at_start_and_stop(monkeypatch):
    monkeypatch.setattr("caffe_facade._caffe.perf_counter", iter([2.0, 2.5]).__next__)
    timer = caffe.Timer()
    timer.start()
    assert timer.ms == timer.ms == 500


def test_an_interrupt_leaves_the_solver_usable(device):
    def interrupt_once():
        if solver.iter == 2 and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt

    solver, unbroken, interrupted = lenet_solver(), lenet_solver(), []
    solver.add_callback(interrupt_once, lambda: None)
    with pytest.raises(KeyboardInterrupt):
        solver.step(5)
    solver.step(3)
    unbroken.step(5)
    np.testing.assert_equal(solver.net.params_data, unbroken.net.params_data)
