"""Classifies image files, and saves the scores."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import DataError, FileError, located
from caffe_facade.formats.files import file_errors, write_bytes
from caffe_facade.formats.messages import read_binary_message
from caffe_facade.io import blobproto_to_array, load_image
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import BlobProto
from caffe_facade.util import glog
from caffe_facade.util.progress import progress_bar

Images = Iterable[NDArray[Any]]


def read_mean(path: str | None) -> NDArray[Any] | None:
    """A .npy or a binaryproto file. The empty path asks for no mean."""
    if path is None:
        glog.warning("No mean is subtracted. Give --mean_file if the net was trained with one.")
    if not path:
        return None
    if path.endswith(".npy"):
        mean = _read_array(path)
    else:
        saved = read_binary_message(path, BlobProto, "a mean file", DataError)
        with located(path):
            mean = blobproto_to_array(saved)
    return mean[0] if mean.ndim == 4 and len(mean) == 1 else mean


def classify_files(
    predict: Callable[[Images], HostArray], source: str, extension: str, color: bool, output: str
) -> str:
    """`source` is an image, a folder or a .npy array of images. Returns what to tell the user."""
    names, images = _find_images(os.path.expanduser(source), extension, color)
    with progress_bar("Classifying", len(names)) as advance:
        scores = predict(_counted(images, advance))
    output = output.removesuffix(".npy") + ".npy"
    content = io.BytesIO()
    np.save(content, scores)
    write_bytes(output, content.getvalue())
    lines = [
        f"{name}: class {row.argmax()} ({row.max():.4f})"
        for name, row in zip(names, scores, strict=True)
    ]
    return "\n".join([*lines, f"Saved scores of shape {scores.shape} to {output}"])


def _find_images(source: str, extension: str, color: bool) -> tuple[Sequence[str], Images]:
    if source.endswith(".npy"):
        array = _read_array(source)
        if array.ndim != 4:
            raise DataError(f"{source} is {array.shape}, not (images, height, width, channels).")
        return [f"{source}[{index}]" for index in range(len(array))], array
    names = [source]
    if os.path.isdir(source):
        with file_errors("list", source):
            names = sorted(
                str(path)
                for path in Path(source).iterdir()
                if path.name.endswith(f".{extension}") and not path.name.startswith(".")
            )
        if not names:
            raise FileError(f"{source} holds no .{extension} files. --ext names another kind.")
    return names, (_read_image(name, color) for name in names)


def _counted(images: Images, advance: Callable[[], None]) -> Iterator[NDArray[Any]]:
    for image in images:
        yield image
        advance()


def _read_image(path: str, color: bool) -> HostArray:
    with file_errors("read", path):
        return load_image(path, color)


def _read_array(path: str) -> NDArray[Any]:
    with file_errors("read", path), open(path, "rb") as stream:
        try:
            return np.lib.format.read_array(stream).astype(np.float32, copy=False)
        except (TypeError, ValueError) as error:
            raise DataError(f"{path} is not a NumPy array of numbers: {error}") from None
