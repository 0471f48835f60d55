"""The contender that trains with caffe_facade."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from recipe import DECAY, MOMENTUM, RATE, fill_weights, random_batch

import caffe_facade as caffe


def trainer(prototxt: str, gpu: bool = False, bf16: bool = False) -> Callable[[int], float]:
    caffe.init_log(2)
    if gpu:
        caffe.set_mode_gpu()
    caffe.set_precision("bf16" if bf16 else "tf32" if gpu else "float32")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "solver.prototxt")
        path.write_text(
            f'base_lr: {RATE} momentum: {MOMENTUM} weight_decay: {DECAY} lr_policy: "fixed" '
            f"solver_mode: {'GPU' if gpu else 'CPU'} net_param {{ {prototxt} }}"
        )
        solver = caffe.get_solver(path).reuse_memory()  # As `caffe train` does.
    net = solver.net
    if net.inputs:
        images, labels = net.blobs["data"], net.blobs["label"]
        images.data[...], labels.data[...] = random_batch(tuple(images.shape))
    for name, layer in net.layer_dict.items():
        if layer.type in ("Convolution", "InnerProduct"):
            fill_weights(name, layer.blobs[0].data)
            for bias in layer.blobs[1:]:
                bias.data[...] = 0

    def step(count: int) -> float:
        solver.step(count)
        return float(net.blobs["loss"].data)

    return step
