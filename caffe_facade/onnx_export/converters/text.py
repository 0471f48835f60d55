"""The layers around a text reader's recurrent ones."""

import numpy as np

from caffe_facade.deploy.options import takes_labels
from caffe_facade.onnx_export.builder import END, FLOAT, Value
from caffe_facade.onnx_export.registry import Site, converts, refuses

refuses("CtcLoss LabelsequenceAccuracy WarpCTCLoss", "it scores a net against labels. Remove it.")


@converts("Transpose", any_size=True)
def transpose(site: Site, x: Value) -> Value:
    return x.transpose(*site.layer.order) if x.shape else x


@converts("Flip", "Reverse", any_size=True)
def reverse(site: Site, x: Value) -> Value:
    axes = site.layer.reversed_axes
    back = [-1] * len(axes)
    return x.op("Slice", back, [-END] * len(axes), axes, back) if axes else x


@converts("ContinuationIndicator", any_size=True)
def continuation_indicator(site: Site) -> Value:
    cont = np.ones(site.top_shape, np.float32)
    cont[0] = 0
    return site.builder.constant(cont)


@converts("CTCGreedyDecoder", unless=takes_labels, any_size=True)
def ctc_greedy_decoder(site: Site, scores: Value) -> Value:
    paths = scores.merge(2, len(scores.shape)).op("ArgMax", axis=2, keepdims=0).transpose(1, 0)
    dropped = paths.op("Equal", site.layer.blank)
    if site.spec.ctc_decoder_param.ctc_merge_repeated:
        before = paths.op("Pad", [0, 1, 0, 0], -1).slice(1, 0, -1)
        dropped = dropped.op("Or", paths.op("Equal", before))
    # TopK keeps equal values in their order, so it moves the dropped steps to the end.
    inputs = dropped.cast(FLOAT), site.builder.vector([scores.size(0)])
    _, order = site.builder.ops("TopK", inputs, 2, axis=1, largest=0)
    texts = dropped.op("Where", -1.0, paths.cast(FLOAT)).op("GatherElements", order, axis=1)
    return texts.op("Unsqueeze", [2, 3])
