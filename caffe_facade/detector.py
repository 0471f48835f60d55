"""A net that classifies windows of images, as R-CNN does."""

import importlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe_facade import io
from caffe_facade.errors import DefinitionError, UsageError
from caffe_facade.formats.files import AnyPath
from caffe_facade.io.transformer import transformer_for_images
from caffe_facade.net import Net
from caffe_facade.proto.caffe_pb2 import TEST


class Detector(Net):
    """Warps each window to the input's size and scores it.

    `context_pad` is the border, in the input's pixels, that shows a window's surroundings.
    The other options are those of `io.Transformer`, which `transformer` holds.
    """

    def __init__(
        self,
        model_file: AnyPath,
        pretrained_file: AnyPath,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs:
            raise DefinitionError(f"{self._graph.source} has no input. Give a deploy prototxt.")
        name = self.inputs[0]
        scales = {"input_scale": input_scale, "raw_scale": raw_scale}
        self.transformer = transformer_for_images(
            name, self.blobs[name].shape, mean=mean, channel_swap=channel_swap, **scales
        )
        self.configure_crop(context_pad)

    def detect_windows(
        self, images_windows: Iterable[tuple[AnyPath, Iterable[ArrayLike]]]
    ) -> list[dict[str, Any]]:
        """Score the windows in pairs of (file, windows).

        Returns a dict of `filename`, `window` and `prediction` for each window.
        """
        name, detections, batch = self.inputs[0], [], []
        for filename, windows in images_windows:
            image = io.load_image(filename, color=self.blobs[name].shape[1] != 1)
            for window in windows:
                batch.append(self.transformer.preprocess(name, self.crop(image, window)))
                detections.append({"window": window, "filename": filename})
        if not detections:
            return []
        scores = self.forward_all(**{name: np.array(batch)})[self.outputs[0]]
        return [found | {"prediction": row} for found, row in zip(detections, scores, strict=True)]

    def detect_selective_search(self, image_fnames: Iterable[str]) -> list[dict[str, Any]]:
        """Score the windows that the package `selective_search_ijcv_with_python` proposes."""
        proposals = importlib.import_module("selective_search_ijcv_with_python")
        files = [os.path.abspath(name) for name in image_fnames]  # It runs in another folder.
        windows = proposals.get_windows(files, cmd="selective_search_rcnn")
        return self.detect_windows(zip(files, windows, strict=True))

    def crop(self, im: NDArray[Any], window: ArrayLike) -> NDArray[Any]:
        """Cut (ymin, xmin, ymax, xmax) from an image. With context, it is also warped."""
        box = np.asarray(window)
        if box.shape != (4,):
            raise UsageError(f"A window is (ymin, xmin, ymax, xmax), not {window!r}.")
        if not self.context_pad:
            return _cut(im, box[:2], box[2:], window)
        size = self.crop_dims[:2]
        # pycaffe counts a window's last row and column in its extent, but does not cut them out.
        half = (box[2:] - box[:2] + 1) / 2
        reach = half * (size / (size - 2 * self.context_pad))
        first, last = np.round(box[:2] + half - reach), np.round(box[:2] + half + reach)
        zoom = size / (last - first + 1)
        corner = np.round(np.maximum(0, -first) * zoom).astype(int)
        first, last = first.clip(0, im.shape[:2]), last.clip(0, im.shape[:2])
        extent = np.minimum(np.round((last - first + 1) * zoom).astype(int), size - corner)
        canvas = np.broadcast_to(self.crop_mean, self.crop_dims).astype(np.float32)
        inside = tuple(map(slice, corner, corner + extent))
        canvas[inside] = io.resize_image(_cut(im, first, last, window), extent)
        return canvas

    def configure_crop(self, context_pad: int | None) -> None:
        """Set the context. Beyond the image it is `crop_mean`, which preprocessing makes zero."""
        name, transformer = self.inputs[0], self.transformer
        channels, height, width = self.blobs[name].shape[1:]
        if context_pad and 2 * context_pad >= min(height, width):
            raise UsageError(f"context_pad {context_pad} fills the {height} x {width} input.")
        self.context_pad = context_pad
        self.crop_dims = np.array([height, width, channels])
        self.crop_mean = transformer.deprocess(name, np.zeros((channels, height, width)))


def _cut(
    image: NDArray[Any], first: NDArray[Any], last: NDArray[Any], window: ArrayLike
) -> NDArray[Any]:
    part = image[int(first[0]) : int(last[0]), int(first[1]) : int(last[1])]
    if not part.size:
        raise UsageError(f"The window {window!r} holds nothing of an image of {image.shape}.")
    return part
