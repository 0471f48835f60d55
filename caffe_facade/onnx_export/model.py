"""Writes a translation as an ONNX model, which can be tried before its files are put in place."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from onnx import helper, numpy_helper

from caffe_facade.deploy.axes import Axes
from caffe_facade.errors import FileError
from caffe_facade.formats.files import file_errors, write_bytes
from caffe_facade.onnx_export.builder import FLOAT, Body, Builder, Label, Operation, Value
from caffe_facade.onnx_export.translation import Translation
from caffe_facade.util.atomic_write import copy_permissions, partial_folder, publish

OPSET, _IR_VERSION = 17, 8
_SMALL_BYTES = 1024  # Shape inference must be able to read such constants, so they stay inside.
_ALIGNMENT = 2**16  # Lets any system map the weights into memory.


def make_model(
    translation: Translation, axes: Axes, name: str, weights_file: Path | None
) -> onnx.ModelProto:
    """If there is a `weights_file`, the weights are written to it and left out of the model."""

    def describe(blob: str, value: Value) -> onnx.ValueInfoProto:
        sizes = (axes.names.get((blob, axis), size) for axis, size in enumerate(value.shape))
        return helper.make_tensor_value_info(value.label.name, FLOAT, [s or None for s in sizes])

    graph = helper.make_graph(
        list(map(_node, translation.builder.operations)),
        name,
        [describe(*named) for named in translation.inputs.items()],
        [describe(*named) for named in translation.outputs.items()],
    )
    model = helper.make_model(
        graph,
        producer_name="caffe_facade",
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
    )
    if weights_file is None:
        _add_constants(model.graph, translation.builder, None)
    else:
        with weights_file.open("xb") as stream:
            _add_constants(model.graph, translation.builder, stream)
            stream.flush()
            os.fsync(stream.fileno())
    return model


def _add_constants(graph: onnx.GraphProto, builder: Builder, stream: BinaryIO | None) -> None:
    for label, array in builder.constants.items():
        if stream is None or array.nbytes < _SMALL_BYTES:
            graph.initializer.append(numpy_helper.from_array(array, label.name))
            continue
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = graph.initializer.add(name=label.name, data_type=kind, dims=array.shape)
        tensor.data_location = tensor.EXTERNAL
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        place = {
            "location": Path(stream.name).name,
            "offset": stream.tell(),
            "length": array.nbytes,
        }
        for key, setting in place.items():
            tensor.external_data.add(key=key, value=str(setting))
        stream.write(array.astype(array.dtype.newbyteorder("<"), order="C", copy=False).data)


def _node(operation: Operation) -> onnx.NodeProto:
    attributes: dict[str, Any] = {
        key: _subgraph(setting, operation.name) if isinstance(setting, Body) else setting
        for key, setting in operation.attributes.items()
    }
    inputs, outputs = ([x.name for x in side] for side in (operation.inputs, operation.outputs))
    return helper.make_node(operation.kind, inputs, outputs, operation.name, **attributes)


def _subgraph(body: Body, name: str) -> onnx.GraphProto:
    def describe(labels: Sequence[Label]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(label.name, FLOAT, None) for label in labels]

    return helper.make_graph(
        list(map(_node, body.operations)), name, describe(body.inputs), describe(body.outputs)
    )


MAX_INSIDE = 2**31 - 2**26  # A protobuf message ends at 2 GiB, and the graph needs room too.


@dataclass(frozen=True)
class Draft:
    model: onnx.ModelProto
    target: Path
    weights: Path | None  # Their own file, if they need one, in a hidden folder by the target.

    def with_outputs(self, names: Iterable[str]) -> bytes | Path:
        """The model as ONNX Runtime takes it, had it these outputs too."""
        outputs, count = self.model.graph.output, len(self.model.graph.output)
        extra = sorted(set(names) - {output.name for output in outputs})
        outputs.extend(onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in extra)
        trial = self._stage(self.weights) if self.weights else self.model.SerializeToString()
        del outputs[count:]
        return trial

    def publish(self) -> list[Path]:
        if not self.weights:
            write_bytes(self.target, self.model.SerializeToString())
            return [self.target]
        staged, beside = self._stage(self.weights), self.target.with_name(self.weights.name)
        copy_permissions(self.target, staged)
        copy_permissions(beside, self.weights)
        self.target.unlink(missing_ok=True)  # An older model must never meet these weights.
        publish(self.weights, beside)
        publish(staged, self.target)
        return [self.target, beside]

    def _stage(self, weights: Path) -> Path:
        path = weights.with_name(self.target.name)
        write_bytes(path, self.model.SerializeToString())
        return path


@contextmanager
def drafted(translation: Translation, axes: Axes, name: str, target: Path) -> Iterator[Draft]:
    if sum(array.nbytes for array in translation.builder.constants.values()) <= MAX_INSIDE:
        yield Draft(make_model(translation, axes, name, None), target, None)
        return
    if target.exists() and not target.is_file():
        raise FileError(f"Cannot write {target}: so large a model needs two plain files.")
    with file_errors("write", target), partial_folder(target) as folder:
        weights = folder / f"{target.name}.data"
        yield Draft(make_model(translation, axes, name, weights), target, weights)
