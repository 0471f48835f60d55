import numpy as np
import pytest

from caffe_facade.errors import DefinitionError
from tests.support import assert_close, inputs, layer, make_net

WEIGHTS = [0.5, 2.0, 0.0, 1.25]
WEIGHED = f"weight_by_label_freqs: true class_weighting: {WEIGHTS}"


@pytest.mark.torch
@pytest.mark.parametrize(
    ("shape", "axis", "smoothing", "options", "divisor", "spread"),
    [
        ((6, 4), 1, 0.1, "", 6, 2),
        ((6, 4), 1, 0.1, "", 6, 200),  # Most probabilities underflow.
        ((6, 4), 1, 1.0, "normalization: NONE", 1, 2),
        ((2, 4, 3), 1, 0.2, f"ignore_label: 255 {WEIGHED}", 5, 2),
        ((2, 3, 4), -1, 0.2, "ignore_label: 255 normalization: FULL", 6, 2),
        ((2, 4, 3), 1, 0.2, f"normalization: BATCH_SIZE {WEIGHED}", 2, 2),
    ],
)
def test_it_is_pytorchs_cross_entropy(
    device, random, shape, axis, smoothing, options, divisor, spread
):
    import torch

    x = (spread * random.standard_normal(shape)).astype(np.float32)
    labels = np.reshape([0, 1, 2, 3, 255 if "ignore" in options else 1, 3], np.delete(shape, axis))
    options = f"loss_param {{ label_smoothing: {smoothing} {options} }}"
    options += f" softmax_param {{ axis: {axis} }} loss_weight: [3, 0, 0]"
    loss = layer("SoftmaxWithLoss", "x labels", "loss p each", options)
    net = make_net("force_backward: true " + inputs(x=shape, labels=labels.shape) + loss)
    outputs = net.forward(x=x, labels=labels)
    net.backward()

    scores = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    each = torch.nn.functional.cross_entropy(
        scores.movedim(axis, 1),
        torch.tensor(labels),
        torch.tensor(WEIGHTS).double() if WEIGHED in options else None,
        ignore_index=255,
        reduction="none",
        label_smoothing=smoothing,
    )
    (3 * each.sum() / divisor).backward()
    assert_close(outputs["each"], each.detach())
    assert_close(outputs["loss"], each.detach().sum() / divisor)
    assert_close(outputs["p"], scores.detach().softmax(axis))
    assert_close(net.blobs["x"].diff, scores.grad)


@pytest.mark.parametrize(
    ("kind", "smoothing", "options", "cause"),
    [
        ("SoftmaxWithLoss", "1.5", "", "label_smoothing is 1.5"),
        ("SoftmaxWithLoss", "-0.1", "", "label_smoothing is -0.1"),
        ("SoftmaxWithLoss", "nan", "", "label_smoothing is nan"),
        ("SoftmaxWithLoss", "0.1", "softmax_param { normalize_type: 'L2' }", "needs a softmax"),
        *[
            (kind, "0.1", "", "label_smoothing asks for .* not implemented in this type")
            for kind in ("SigmoidCrossEntropyLoss", "InfogainLoss", "HingeLoss", "EuclideanLoss")
        ],
    ],
)
def test_what_cannot_be_smoothed_is_refused(kind, smoothing, options, cause):
    options += f" loss_param {{ label_smoothing: {smoothing} }}"
    with pytest.raises(DefinitionError, match=cause):
        make_net(inputs(x=(2, 1), labels=(2, 1)) + layer(kind, "x labels", "loss", options))
