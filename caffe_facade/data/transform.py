"""What `transform_param` does to images: subtract a mean, crop, mirror and scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade import rng
from caffe_facade.data.images import Colors
from caffe_facade.data.parallel import map_images
from caffe_facade.data.sampler import BatchSlice
from caffe_facade.errors import DataError, DefinitionError, located
from caffe_facade.formats.blobs import read_data
from caffe_facade.formats.messages import read_binary_message
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import BlobProto, TransformationParameter

Image = NDArray[Any]  # (channels, height, width), of bytes or floats.
Images = Sequence[Image] | NDArray[Any]  # Those of one shape may be stacked.


class Transform:
    _DRAWS = 3  # For each image: the crop's row and column, and whether to mirror.

    def __init__(self, options: TransformationParameter, training: bool) -> None:
        self._crop_fields = _crop_fields(options)
        sides = [getattr(options, name) for name in self._crop_fields]
        self._crop: tuple[int, int] | None = (sides[0], sides[-1]) if sides else None
        self._mirror, self._scale, self._reverses_flow = options.mirror, options.scale, options.flow
        self._training = training
        self._mean_file = options.mean_file if options.HasField("mean_file") else None
        self.mean = read_mean(options)
        if options.force_color and options.force_gray:
            raise DefinitionError("give force_color or force_gray, not both.")
        forced = Colors.COLOR if options.force_color else Colors.GRAY
        self.colors = forced if options.force_color or options.force_gray else Colors.STORED

    def output_shape(self, image: Shape) -> Shape:
        """Also checks that the transform can be applied to such an image."""
        channels, height, width = image
        if self._crop and (self._crop[0] > height or self._crop[1] > width):
            names = self._crop_fields
            crop = " and ".join(f"{name} {n}" for name, n in zip(names, self._crop, strict=False))
            raise DataError(f"its shape {image} is too small for {crop}.")
        check_mean(self.mean, self._mean_file, image)
        return channels, *(self._crop or (height, width))

    def apply(
        self, images: Images, shape: Shape, stream: rng.Stream, batch_slice: BatchSlice
    ) -> HostArray:
        """That slice of a batch, from images whose `output_shape` is `shape`."""
        batch = np.empty((len(images), *shape), np.float32)
        is_plain = not self._crop and not self._mirror
        if is_plain and isinstance(images, np.ndarray):
            self._convert(images, self.mean, batch)
            return batch
        choices = (
            stream.at(batch_slice.batch)
            .random((batch_slice.batch_size, self._DRAWS))[batch_slice.rows]
            .tolist()
        )

        def fill(row: int) -> None:
            pixels, mean = self._cropped(images[row], choices[row])
            if self._mirror and choices[row][2] < 0.5:  # Caffe mirrors in the TEST phase too.
                pixels, mean = pixels[:, :, ::-1], None if mean is None else mean[:, :, ::-1]
                if (reversed_channels := self._horizontal_flow(len(pixels))) is not None:
                    pixels = np.where(reversed_channels[:, None, None], 255 - pixels, pixels)
            self._convert(pixels, mean, batch[row])

        map_images(fill, range(len(batch)), batch[0].size)
        return batch

    def _cropped(self, image: Image, draws: Sequence[float]) -> tuple[Image, HostArray | None]:
        """A window of the image, and the mean to subtract from it."""
        height, width = self._crop or image.shape[1:]
        top = self._offset(image.shape[1] - height, draws[0])
        left = self._offset(image.shape[2] - width, draws[1])
        window, mean = np.s_[:, top : top + height, left : left + width], self.mean
        return image[window], mean if mean is None or self._mean_file is None else mean[window]

    def _horizontal_flow(self, channels: int) -> NDArray[np.bool_] | None:
        """Which channels hold a motion, about the middle of 0 to 255, that a mirror reverses."""
        return np.arange(channels) == 2 if self._reverses_flow else None

    def _convert(self, values: Image, mean: HostArray | None, out: HostArray) -> None:
        out[...] = values  # NumPy is slower to cast within a subtraction.
        if mean is not None:
            out -= mean
        if self._scale != 1:
            out *= self._scale

    def _offset(self, slack: int, chance: float) -> int:
        return int(chance * (slack + 1)) if self._training else slack // 2


def _crop_fields(options: TransformationParameter) -> list[str]:
    """Those that give the crop. Forks have two pairs of names for its sides, and crop_size wins."""
    if options.crop_size:
        return ["crop_size"]
    pairs = ["crop_h", "crop_w"], ["crop_height", "crop_width"]
    given = [name for pair in pairs for name in pair if getattr(options, name)]
    if given and given not in pairs:
        raise DefinitionError("give both crop_h and crop_w, or else crop_height and crop_width.")
    return given


def read_mean(options: TransformationParameter) -> HostArray | None:
    """It has three axes, the last two of size 1 for mean_value."""
    if options.HasField("mean_file"):
        if options.mean_value:
            raise DefinitionError("give mean_file or mean_value, not both.")
        return _read_mean_file(options.mean_file)
    return (
        np.array(options.mean_value, np.float32).reshape(-1, 1, 1) if options.mean_value else None
    )


def check_mean(mean: HostArray | None, mean_file: str | None, image: Shape) -> None:
    """Whether what `read_mean` gave can be subtracted from such an image."""
    if mean is None:
        return
    if mean_file and mean.shape != image:
        raise DataError(f"its shape is {image}, but {mean_file} is {mean.shape}.")
    if len(mean) not in (1, image[0]):
        raise DataError(f"it has {image[0]} channels, but mean_value has {len(mean)}.")


def _read_mean_file(path: str) -> HostArray:
    saved = read_binary_message(path, BlobProto, "a mean file", DataError)
    with located(f"mean file {path}"):
        mean = read_data(saved)
        if mean.ndim not in (3, 4) or mean.size == 0:
            raise DataError(f"it has shape {mean.shape}, not (1, channels, height, width).")
    return mean[0] if mean.ndim == 4 else mean
