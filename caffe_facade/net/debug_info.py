"""The lines of `debug_info`: the mean magnitude of whatever a layer has just written."""

from collections.abc import Sequence

import numpy as np

from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.net.node import Node
from caffe_facade.util import glog


def log_forward(node: Node) -> None:
    start = f"    [Forward] Layer {node.name},"
    for name, top in zip(node.top_names, node.tops, strict=True):
        glog.info(f"{start} top blob {name} data: {_magnitude(top.values):g}")
    names = dict(enumerate(param.name for param in node.spec.param))
    for index, blob in enumerate(node.layer.blobs):
        glog.info(
            f"{start} param blob {names.get(index) or index} data: {_magnitude(blob.values):g}"
        )


def log_backward(node: Node) -> None:
    start = f"    [Backward] Layer {node.name},"
    for name, bottom, wanted in zip(
        node.spec.bottom, node.bottoms, node.propagate_down, strict=True
    ):
        if wanted:
            glog.info(f"{start} bottom blob {name} diff: {_magnitude(bottom.grads):g}")
    for index, learns in enumerate(node.layer.needs_param_grad):
        if learns:
            glog.info(
                f"{start} param blob {index} diff: {_magnitude(node.layer.blobs[index].grads):g}"
            )


def log_norms(parameters: Sequence[Blob]) -> None:
    sides = [blob.values.peek() for blob in parameters], [blob.grads.peek() for blob in parameters]
    l1 = [sum(np.abs(array).sum(dtype=np.float64) for array in side) for side in sides]
    l2 = [sum(np.square(array, dtype=np.float64).sum() for array in side) ** 0.5 for side in sides]
    glog.error(
        f"    [Backward] All net params (data, diff): L1 norm = ({l1[0]:g}, {l1[1]:g}); "
        f"L2 norm = ({l2[0]:g}, {l2[1]:g})"
    )


def _magnitude(tensor: Tensor) -> float:
    return float(np.abs(tensor.peek()).sum(dtype=np.float64)) / max(1, tensor.count)
