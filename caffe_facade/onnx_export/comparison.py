"""Runs a model in ONNX Runtime beside the net. Only this module needs that package."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from caffe_facade.backends.cpu.threads import thread_count
from caffe_facade.deploy.comparison import (
    Difference,
    decides,
    draw_inputs,
    errors_of,
    measure,
    run_beside,
)
from caffe_facade.net.net import Net, executor_of
from caffe_facade.net.node import Node
from caffe_facade.onnx_export.translation import Translation
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray

_ONLY_FATAL = 4  # The others arrive as exceptions.
_PEER = "ONNX Runtime"


class Comparison:
    def __init__(self, net: Net, translation: Translation) -> None:
        self._net, self._outputs = net, translation.outputs
        live = {label for op in translation.builder.operations for label in op.outputs}
        self._taps = {
            node: {
                name: value.label.name
                for name, value in zip(node.spec.bottom, values, strict=True)
                if value.label in live
            }
            for node, values in translation.bottoms.items()
            if decides(node)
        }
        tapped = {name for names in self._taps.values() for name in names.values()}
        self.needed = sorted(tapped | {value.label.name for value in self._outputs.values()})

    def run(self, model: bytes | Path, trials: list[dict[str, Shape]]) -> list[Difference]:
        """`model` has the `needed` outputs. A trial gives the inputs' shapes."""
        options, random = onnxruntime.SessionOptions(), np.random.default_rng(0)
        options.log_severity_level = _ONLY_FATAL
        options.intra_op_num_threads = thread_count()
        with errors_of(_PEER):
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        differences: list[Difference] = []
        for shapes in trials:
            for name, shape in shapes.items():
                self._net.blobs[name].reshape(*shape)
            self._net.reshape()
            inputs = draw_inputs(executor_of(self._net).graph, random)
            with errors_of(_PEER):
                theirs = dict(zip(self.needed, session.run(self.needed, inputs), strict=True))
            differences += [
                Difference(blob, tuple(shapes.values()), *measure(_PEER, blob, *pair))
                for blob, *pair in self._pairs(inputs, theirs)
            ]
        return differences

    def _pairs(
        self, inputs: Mapping[str, HostArray], theirs: Mapping[str, HostArray]
    ) -> Iterator[tuple[str, HostArray, HostArray]]:
        def bottoms(node: Node) -> list[tuple[str, str, HostArray]]:
            return [(blob, name, theirs[name]) for blob, name in self._taps.get(node, {}).items()]

        yield from run_beside(self._net, inputs, bottoms)
        for blob, value in self._outputs.items():
            yield value.label.name, self._net.blobs[blob].data, theirs[value.label.name]
