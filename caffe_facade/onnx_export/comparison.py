"""Runs a model in ONNX Runtime beside the net. Only this module needs that package."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime

from caffe_facade.backends.cpu.threads import thread_count
from caffe_facade.deploy.comparison import Difference, decides, draw_inputs, measure
from caffe_facade.errors import ExportError
from caffe_facade.layer_types.recurrent import LSTM, RNN
from caffe_facade.net.net import Net, executor_of
from caffe_facade.onnx_export.translation import Translation
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray

_ONLY_FATAL = 4  # The others arrive as exceptions.


class Comparison:
    """Before a layer that decides, its bottoms are compared, and ours replaced by theirs.

    So both sides decide on the same numbers, and a near tie cannot pass for a wrong export.
    """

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
        with _runtime_errors():
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        differences: list[Difference] = []
        for shapes in trials:
            for name, shape in shapes.items():
                self._net.blobs[name].reshape(*shape)
            self._net.reshape()
            inputs = draw_inputs(executor_of(self._net).graph, random)
            with _runtime_errors():
                theirs = dict(zip(self.needed, session.run(self.needed, inputs), strict=True))
            differences += [
                Difference(blob, tuple(shapes.values()), *measure("ONNX Runtime", blob, *pair))
                for blob, *pair in self._pairs(inputs, theirs)
            ]
        return differences

    def _pairs(
        self, inputs: Mapping[str, HostArray], theirs: Mapping[str, HostArray]
    ) -> Iterator[tuple[str, HostArray, HostArray]]:
        net, start = self._net, 0
        for name, values in inputs.items():
            net.blobs[name].data[...] = values
        for index, node in enumerate(executor_of(net).graph.nodes):
            if isinstance(node.layer, LSTM | RNN):
                node.layer.forget()
            if self._taps.get(node):
                net._forward(start, index - 1)
                start = index
                for blob, name in self._taps[node].items():
                    ours = net.blobs[blob].data
                    yield name, ours, theirs[name]
                    if ours.shape == theirs[name].shape:
                        ours[...] = theirs[name]
        net._forward(start, len(net.layers) - 1)
        for blob, value in self._outputs.items():
            yield value.label.name, net.blobs[blob].data, theirs[value.label.name]


@contextmanager
def _runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions have no other common base.
        raise ExportError(
            f"ONNX Runtime cannot run the model, so nothing was written: {error}"
        ) from error
