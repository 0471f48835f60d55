"""Batches of images with label maps, which hold a label for each pixel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade import rng
from caffe_facade.data.batches import in_order, shapes_like
from caffe_facade.data.images import Colors, Pixels, read_image, resize
from caffe_facade.data.lists import Pair
from caffe_facade.data.parallel import map_images
from caffe_facade.data.sampler import UNSHARDED, BatchSlice, Order, Position, Shard
from caffe_facade.data.transform import check_mean, read_mean
from caffe_facade.errors import DataError, located
from caffe_facade.ops.geometry import Shape, require_blob_shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import (
    DenseImageDataParameter,
    ImageDataParameter,
    TransformationParameter,
)
from caffe_facade.util import glog

Size = tuple[int, int]  # A height and a width.
ListOptions = DenseImageDataParameter | ImageDataParameter


@dataclass(frozen=True)
class Recipe:
    """What is done to an image and its label map. The forks' readers differ only in this."""

    new_size: Size | None
    crop: Size | None
    crops_at_random: bool  # Or else in the centre.
    mirrors: bool
    scale_factors: tuple[float, ...] = ()  # One is drawn, to resize by before the crop.
    padding_label: int | None = None  # If given, what is smaller than the crop is padded.
    label_divisor: int = 1  # How many times smaller than its image a label map is.
    # For maps of the strength of edges, which may be interpolated: the target for each grey value.
    targets: HostArray | None = None
    has_mean_of_crop: bool = False  # Whether a mean file is for the crop, or the whole image.


class _Draws(NamedTuple):
    """An item's random numbers, from 0 to 1."""

    down: float
    across: float
    mirror: float
    scale: float


class Batch(NamedTuple):
    images: HostArray
    labels: HostArray
    sizes: HostArray  # Of each image before it was scaled or padded, but at most the top's.


class LabelMapReader:
    def __init__(
        self,
        options: ListOptions,
        transform: TransformationParameter,
        recipe: Recipe,
        read_list: Callable[[str], list[Pair]],
    ) -> None:
        self._options, self._recipe, self._scale = options, recipe, transform.scale
        self._mean = read_mean(transform)
        self._mean_file = transform.mean_file
        glog.info(f"Opening file {options.source}")
        self._pairs = read_list(options.source)
        if options.shuffle:
            glog.info("Shuffling data")
        glog.info(f"A total of {len(self._pairs)} images.")
        # Streams are named in turn, so `shard` can derive the last one's name from the order's.
        self._stream, self._order = rng.Stream(), Order(options.shuffle)
        self._skip_stream = rng.Stream()
        self._shard, self.order_key = UNSHARDED, self._stream.name + 1
        self.streams = [self._stream, *self._order.streams, self._skip_stream]
        self._image_size = 0  # The latest one tells whether threads will pay.

    def shard(self, shard: Shard) -> None:
        self._shard = shard
        self._order.follow(shard.key)
        self._skip_stream.rename(shard.key + self._options.shuffle)

    def first_shapes(self) -> list[Shape]:
        return shapes_like(self._batch(UNSHARDED.batch_slice(0, 1)), self._options.batch_size)

    def read(self, position: Position) -> tuple[Batch, Position]:
        batch = self._batch(self._shard.batch_slice(position.batches, self._options.batch_size))
        return batch, Position(position.batches + 1)

    def _chosen_pairs(self, batch_slice: BatchSlice) -> list[Pair]:
        skipped = int(self._skip_stream.at(0).integers(self._options.rand_skip or 1))
        return list(in_order(self._pairs, self._order, batch_slice, skipped))

    def _batch(self, batch_slice: BatchSlice) -> Batch:
        pairs = self._chosen_pairs(batch_slice)
        random = self._stream.at(batch_slice.batch)
        draws = random.random((batch_slice.batch_size, 4))[batch_slice.rows].tolist()

        def load(row: int) -> Batch:
            with located(self._describe(pairs[row])):
                return self._transformed(*self._read(pairs[row]), _Draws(*draws[row]))

        items = map_images(load, range(len(pairs)), self._image_size)
        self._image_size = items[0].images.size
        for pair, item in zip(pairs, items, strict=True):
            if item.images.shape != items[0].images.shape:
                raise DataError(
                    f"{self._describe(pair)}: its shape is {item.images.shape}, but its batch "
                    f"began with {items[0].images.shape}. Set new_height and new_width, a crop, "
                    "or batch_size: 1."
                )
        return Batch(*map(np.stack, zip(*items, strict=True)))

    def _describe(self, pair: Pair) -> str:
        return f"{pair.image!r} in {self._options.source}:{pair.line}"

    def _read(self, pair: Pair) -> tuple[Pixels, HostArray]:
        recipe, root = self._recipe, self._options.root_folder
        colors = Colors.COLOR if self._options.is_color else Colors.GRAY
        image = read_image(root + pair.image, colors, recipe.new_size)
        height, width = (side // recipe.label_divisor for side in image.shape[1:])
        if isinstance(pair.label, int):
            return image, np.full((1, height, width), pair.label, np.float32)
        grey = read_image(root + pair.label, Colors.GRAY)
        if recipe.new_size:
            grey = (_resize_nearest if recipe.targets is None else resize)(grey, height, width)
        if grey.shape[1:] != (height, width):
            raise DataError(
                f"its label map {pair.label!r} has height and width {grey.shape[1:]}, but the "
                f"image needs {(height, width)}."
            )
        return image, grey.astype(np.float32) if recipe.targets is None else recipe.targets[grey]

    def _transformed(self, image: Pixels, labels: HostArray, draws: _Draws) -> Batch:
        """One item, without the batch's axis."""
        recipe, size = self._recipe, image.shape[1:]
        if factors := recipe.scale_factors:
            factor = np.float32(factors[int(draws.scale * len(factors))])
            height, width = (max(1, int(np.float32(side) * factor)) for side in size)
            require_blob_shape((len(image), height, width), DataError)
            image, labels = resize(image, height, width), _resize_nearest(labels, height, width)
        values = image if recipe.has_mean_of_crop else self._normalized(image)
        if recipe.crop:
            values, labels = self._cropped(values, labels, recipe.crop, draws)
        if recipe.mirrors and draws.mirror < 0.5:  # In the TEST phase too, as Caffe's readers do.
            values, labels = values[..., ::-1], labels[..., ::-1]
        if recipe.has_mean_of_crop:
            values = self._normalized(values)
        sizes = np.minimum(size, values.shape[1:]).astype(np.float32)
        return Batch(np.asarray(values, np.float32), labels, sizes.reshape(1, 1, 2))

    def _normalized(self, image: NDArray[Any]) -> HostArray:
        check_mean(self._mean, self._mean_file, image.shape)
        values = image.astype(np.float32)
        if self._mean is not None:
            values -= self._mean
        values *= self._scale
        return values

    def _cropped(
        self, image: NDArray[Any], labels: HostArray, crop: Size, draws: _Draws
    ) -> tuple[NDArray[Any], HostArray]:
        recipe, slack = self._recipe, np.subtract(image.shape[1:], crop)
        if slack.min() < 0:
            if recipe.padding_label is None:
                raise DataError(f"its shape {image.shape} is too small for a crop of {crop}.")
            # The mean has been subtracted, so zeros stand for it.
            padding = [(0, 0), *((0, max(-spare, 0)) for spare in slack)]
            image = np.pad(image, padding)
            labels = np.pad(labels, padding, constant_values=recipe.padding_label)
            slack = slack.clip(min=0)
        drawn = ((slack + 1) * (draws.down, draws.across)).astype(int)
        top, left = drawn if recipe.crops_at_random else slack // 2
        window = np.s_[:, top : top + crop[0], left : left + crop[1]]
        return image[window], labels[window]


def _resize_nearest(planes: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """As OpenCV does it, by each new pixel's top left corner. Pillow goes by its centre."""
    for axis, new in (1, height), (2, width):
        places = np.arange(new) * (1 / (new / planes.shape[axis]))
        planes = planes.take(places.astype(np.intp), axis, mode="clip")
    return planes
