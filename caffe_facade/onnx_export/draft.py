"""A model that can be tried before its files are put in place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx

from caffe_facade.errors import FileError
from caffe_facade.formats.files import file_errors, write_bytes
from caffe_facade.onnx_export.axes import Axes
from caffe_facade.onnx_export.builder import FLOAT
from caffe_facade.onnx_export.model import make_model
from caffe_facade.onnx_export.translation import Translation
from caffe_facade.partials import copy_permissions, partial_folder, publish

MOST_INSIDE = 2**31 - 2**26  # A protobuf message ends at 2 GiB, and the graph needs room too.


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
    if sum(array.nbytes for array in translation.builder.constants.values()) <= MOST_INSIDE:
        yield Draft(make_model(translation, axes, name, None), target, None)
        return
    if target.exists() and not target.is_file():
        raise FileError(f"Cannot write {target}: so large a model needs two plain files.")
    with file_errors("write", target), partial_folder(target) as folder:
        weights = folder / f"{target.name}.data"
        yield Draft(make_model(translation, axes, name, weights), target, weights)
