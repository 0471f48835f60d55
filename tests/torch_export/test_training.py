import numpy as np
import pytest

import caffe_facade as caffe
from tests.onnx_export.cases import block
from tests.support import ROOT, assert_close, inputs, layer, write
from tests.torch_export.support import assert_same_results, exported, fed, load, tensors

pytestmark = pytest.mark.torch
SCALE = layer("Scale", "x", "x", block("scale", bias_term=True))


def test_lenet_has_our_gradients_and_goes_on_training(random):
    import torch

    deploy = ROOT / "models/lenet/deploy.prototxt"
    scoring = inputs(label=(1,)) + layer("SoftmaxWithLoss", "ip2 label", "loss")
    net = caffe.Net(write(deploy.read_text() + scoring), caffe.TRAIN)
    net.save("lenet.caffemodel")
    arrays = {"data": random.random((6, 1, 28, 28)), "label": np.arange(6)}
    ours = float(fed(net, arrays).forward()["loss"])
    net.backward()

    caffe.export_torch(deploy, "lenet.caffemodel", "out", check=False, outputs=["ip2"])
    module, losses = load().train(), []
    optimizer = torch.optim.SGD(module.parameters(), lr=0.02, momentum=0.9)
    for step in range(25):
        optimizer.zero_grad()
        scores = module(*tensors(arrays["data"]))["ip2"]
        losses.append(torch.nn.functional.cross_entropy(scores, torch.arange(6)))
        losses[-1].backward()
        if not step:
            diffs = [blob.diff for blobs in net.params.values() for blob in blobs]
            for parameter, diff in zip(module.parameters(), diffs, strict=True):
                assert_close(parameter.grad.numpy(), diff, 1e-4)
        optimizer.step()
    assert losses[0].item() == pytest.approx(ours, rel=1e-5)
    assert losses[-1].item() < 0.2 * ours


def assert_same_gradients(files, module, x, random, pairs):
    """In training. `pairs` maps the module's parameters to our layers' blobs."""
    net = caffe.Net(*files, caffe.TRAIN)
    y = assert_same_results(module.train(), net, {"x": x})["y"]
    dy = random.normal(size=y.shape).astype(np.float32)
    net.backward(y=dy)
    y.backward(*tensors(dy))
    parameters = dict(module.named_parameters())
    assert list(parameters) == list(pairs)
    for key, (name, index) in pairs.items():
        diff = net.params[name][index].diff
        assert_close(parameters[key].grad.numpy().reshape(diff.shape), diff, 1e-4)
    return net


def test_a_chain_in_place_trains_as_ours_does(random):
    convolution = block("convolution", num_output=3, kernel_size=1, bias_term=False)
    text = "force_backward: true " + inputs(x=(4, 2, 3, 3))
    text += layer("Convolution", "x", "y", convolution, "conv") + layer("BatchNorm", "y", name="bn")
    text += layer("Scale", "y", "y", block("scale", bias_term=True))
    text += layer("PReLU", "y") + layer("Sigmoid", "y")
    files, module = exported(text, random)
    assert type(module.bn).__name__ == "BatchNorm2d" and not hasattr(module, "scale")
    pairs = {"conv.weight": ("conv", 0), "bn.weight": ("scale", 0), "bn.bias": ("scale", 1)}
    pairs["prelu.weight"] = "prelu", 0
    assert_same_gradients(files, module, random.normal(size=(4, 2, 3, 3)), random, pairs)


def dense(bottom, top, outputs, extra="", **options):
    options = block("inner_product", num_output=outputs, bias_term=False, **options)
    return layer("InnerProduct", bottom, top, f'param {{ name: "w" {extra} }} {options}', top)


@pytest.mark.parametrize(
    "layers",
    [
        dense("x", "h", 4) + dense("h", "y", 4),
        dense("x", "h", 3) + dense("h", "y", 4, transpose=True),
        dense("x", "h", 3) + dense("h", "y", 4, "share_mode: PERMISSIVE"),
    ],
    ids=["alike", "transposed", "reshaped"],
)
def test_a_shared_parameter_gets_the_sum_of_its_gradients(layers, random):
    files, module = exported("force_backward: true " + inputs(x=(2, 4)) + layers, random)
    module.double().float()  # As a move to another device does, this replaces tensors.
    assert_same_gradients(files, module, random.normal(size=(2, 4)), random, {"h.weight": ("h", 0)})


def twin_batch_norms(second_eps):
    names = "".join(f'param {{ name: "{name}" lr_mult: 0 }} ' for name in "mvc")
    text = inputs(x=(4, 2), z=(4, 2)) + layer("BatchNorm", "x", "x", names, "first") + SCALE
    return text + layer("BatchNorm", "z", "z", names + block("batch_norm", eps=second_eps), "twin")


def test_shared_statistics_stay_shared(random):
    files, module = exported(twin_batch_norms(1e-5), random)
    arrays = {name: random.normal(size=(4, 2)) for name in "xz"}
    assert_same_results(module, caffe.Net(*files, caffe.TEST), arrays)
    assert module.double().first.running_mean is module.twin.running_mean


def test_statistics_that_cannot_stay_shared_bring_a_warning(random, capfd):
    exported(twin_batch_norms(0.1), random)
    assert "'twin' shares statistics" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("stated", "batch_in_training", "batch_in_testing"),
    [("", True, False), ("use_global_stats: true", False, False), ("use_global_stats: 0", 1, 1)],
)
def test_batch_norm_uses_the_statistics_that_caffe_would(
    stated, batch_in_training, batch_in_testing, random
):
    options = f"batch_norm_param {{ moving_average_fraction: 0.75 {stated} }}"
    files, module = exported(inputs(x=(5, 2)) + layer("BatchNorm", options=options), random)
    mean, variance, count = (b.data for b in caffe.Net(*files, caffe.TEST).params["batchnorm"])
    x = random.normal(3, 2, size=(5, 2))
    stored, own = (mean / count, variance / count), (x.mean(0), x.var(0))
    for is_training, uses_batch in (False, batch_in_testing), (True, batch_in_training):
        centre, spread = own if uses_batch else stored
        y = module.train(is_training)(*tensors(x))["y"]
        assert_close(y.numpy(), (x - centre) / np.sqrt(spread + 1e-5))
    if not batch_in_testing:
        expected = 0.75 * stored[0] + 0.25 * own[0] if batch_in_training else stored[0]
        assert_close(module.batchnorm.running_mean.numpy(), expected)


@pytest.mark.parametrize(("scales", "kept", "tested"), [(True, 4, 1), (False, 1, 0.25)])
def test_dropout_drops_only_in_training(scales, kept, tested, random):
    options = block("dropout", dropout_ratio=0.75, scale_train=scales)
    _, module = exported(inputs(x=(1, 4)) + layer("Dropout", options=options), random)
    (x,) = tensors(np.ones((100, 40)))
    assert module(x)["y"].unique().tolist() == [tested]
    y = module.train()(x)["y"]
    assert y.unique().tolist() == [0, kept]
    assert (y == 0).float().mean() == pytest.approx(0.75, abs=0.05)


def test_a_rate_of_zero_freezes_a_parameter(random):
    fixed, options = "param { lr_mult: 0 } ", block("inner_product", num_output=2)
    text = inputs(x=(2, 2)) + layer("BatchNorm", "x", "x", name="bn")
    text += layer("Scale", "x", "x", "param { } " + fixed + block("scale", bias_term=True))
    text += layer("InnerProduct", "x", "a", fixed * 2 + options, "a")
    text += layer("InnerProduct", "a", "b", fixed + options, "b")
    parameters = exported(text, random)[1].named_parameters()
    assert [name for name, p in parameters if p.requires_grad] == ["bn.weight", "b.bias"]
