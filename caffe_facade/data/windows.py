"""R-CNN's window files, and batches of windows drawn from them at random and warped to a square."""

import math
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade import rng
from caffe_facade.data import images
from caffe_facade.data.batches import Batch
from caffe_facade.data.lists import read_lines
from caffe_facade.data.parallel import map_images
from caffe_facade.data.sampler import UNSHARDED, Position, Shard
from caffe_facade.data.transform import read_mean
from caffe_facade.errors import DataError, DefinitionError, located
from caffe_facade.formats.files import read_bytes
from caffe_facade.ops.geometry import require_blob_shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import TransformationParameter, WindowDataParameter
from caffe_facade.util import glog

# The path runs to the end of its line, or to the numbers that end that line.
_HEADER = re.compile(r"#\s*\d+\s+(\S.*?)\s+(\d+)\s+\d+\s+\d+\s+(\d{1,9})(?!\S)")
_WINDOW = re.compile(
    r"\s+([+-]?\d{1,9})\s+([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)"
    + 4 * r"\s+([+-]?\d{1,9})"
    + r"(?!\S)"
)
_BLANKS = re.compile(r"\s*")


class WindowFile(NamedTuple):
    paths: list[str]
    channels: int
    windows: NDArray[np.int32]  # Rows of image, label, x1, y1, x2, y2. Corners are inclusive.
    overlaps: NDArray[np.float32]
    lines: list[int]  # Where each image's header starts.


def read_window_file(path: str) -> WindowFile:
    lines = read_lines(path)
    text, at = "\n".join(line for _, line in lines), 0

    def take(pattern: re.Pattern[str], needed: str) -> tuple[str, ...]:
        nonlocal at
        if not (found := pattern.match(text, at)):
            number, line = lines[text.count("\n", 0, at + 1)]
            raise DataError(f"{path}:{number}: {needed} is needed at or after {line!r}.")
        at = found.end()
        return found.groups()

    paths: list[str] = []
    windows, overlaps, starts, counted, index = [], [], [], 0, 0
    while at < len(text):
        index, counted = index + text.count("\n", counted, at), at
        starts.append(lines[index][0])
        name, channels, count = take(_HEADER, "`# INDEX PATH CHANNELS HEIGHT WIDTH WINDOWS`")
        rows = [take(_WINDOW, "`LABEL OVERLAP X1 Y1 X2 Y2`") for _ in range(int(count))]
        table = [(len(paths), int(label), *map(int, corners)) for label, _, *corners in rows]
        windows.append(np.array(table, np.int32).reshape(-1, 6))
        overlaps.append(np.array([float(row[1]) for row in rows], np.float32))
        paths.append(name)
        take(_BLANKS, "")
    return WindowFile(
        paths, int(channels), np.concatenate(windows), np.concatenate(overlaps), starts
    )


class _Span(NamedTuple):
    """Along one axis: the part of the image to take, and where it lies in the square."""

    source: slice
    target: slice


class WindowReader:
    def __init__(self, options: WindowDataParameter, transform: TransformationParameter) -> None:
        self._options, self._side, self._mirror = options, transform.crop_size, transform.mirror
        if 2 * options.context_pad >= self._side:
            raise DefinitionError(
                f"transform_param's crop_size is {self._side}, but must be more than twice "
                f"context_pad, which is {options.context_pad}."
            )
        if not 0 <= options.fg_fraction <= 1:
            raise DefinitionError(f"fg_fraction is {options.fg_fraction:g}, but must be 0 to 1.")
        names, channels, windows, overlaps, self._lines = read_window_file(options.source)
        if channels not in (1, 3):
            raise DataError(f"{options.source} gives {channels} channels, but images have 1 or 3.")
        self._colors = images.Colors.COLOR if channels == 3 else images.Colors.GRAY
        self._paths = [options.root_folder + name for name in names]
        self._cache: list[bytes] = []
        for image, path in enumerate(self._paths if options.cache_images else ()):
            with located(self._describe(image)):
                self._cache.append(read_bytes(path))
        self.shape = options.batch_size, channels, self._side, self._side
        require_blob_shape(self.shape)
        self._mean = _centred_mean(transform, channels)
        self._stream, self._shard = rng.Stream(), UNSHARDED
        self.order_key, self.streams = self._stream.name, [self._stream]

        is_object = overlaps >= np.float32(options.fg_threshold)
        objects = windows[is_object]
        background = windows[~is_object & (overlaps < np.float32(options.bg_threshold))]
        background[:, 1] = 0
        self._pools = background, objects
        self._quotas(options.batch_size)
        if (lowest := objects[:, 1].min(initial=1)) < 1:
            raise DataError(
                f"{options.source} gives a foreground window the label {lowest}, not 1 or more."
            )
        glog.info(f"Number of images: {len(names)}")
        glog.info(f"class 0 has {len(background)} samples")
        for label, count in zip(*np.unique(objects[:, 1], return_counts=True), strict=True):
            glog.info(f"class {label} has {count} samples")

    def shard(self, shard: Shard) -> None:
        self._shard = shard
        self._stream.rename(shard.key)

    def read(self, position: Position) -> tuple[Batch, Position]:
        number, size, rows = self._shard.batch_slice(position.batches, self._options.batch_size)
        random, quotas = self._stream.at(number), zip(self._pools, self._quotas(size), strict=True)
        windows = np.concatenate([random.choice(pool, count) for pool, count in quotas if count])
        windows, flips = windows[rows], (random.random(size)[rows] < 0.5) & self._mirror
        batch = np.zeros(self.shape, np.float32)

        def cut_from(image: int) -> None:
            with located(self._describe(image)):
                content = self._cache[image] if self._cache else read_bytes(self._paths[image])
                pixels = images.decode(content, self._colors)
                for row in np.flatnonzero(windows[:, 0] == image):
                    self._warp(pixels, windows[row, 2:].tolist(), flips[row], batch[row])

        map_images(cut_from, np.unique(windows[:, 0]).tolist())
        batch *= self._options.scale  # Caffe ignores the scale in transform_param here.
        return Batch(batch, windows[:, 1].astype(np.float32)), Position(position.batches + 1)

    def _describe(self, image: int) -> str:
        return f"{self._paths[image]} in {self._options.source}:{self._lines[image]}"

    def _quotas(self, size: int) -> tuple[int, int]:
        """How many of a batch come from the background, and how many from the objects."""
        objects = int(np.float32(size) * np.float32(self._options.fg_fraction))
        quotas, kinds = (size - objects, objects), ("below bg", "of at least fg")
        for pool, count, kind in zip(self._pools, quotas, kinds, strict=True):
            if count and not len(pool):
                source = self._options.source
                raise DataError(f"{source} has no window with an overlap {kind}_threshold.")
        return quotas

    def _warp(self, pixels: images.Pixels, corners: list[int], flip: bool, out: HostArray) -> None:
        x1, y1, x2, y2 = corners
        _, height, width = pixels.shape
        fits = x1 <= x2 and y1 <= y2
        square = self._options.crop_mode == "square"
        if fits and (square or self._options.context_pad):
            longest = max(x2 - x1, y2 - y1) + 1
            x1, x2 = self._with_context(x1, x2, longest if square else x2 - x1 + 1)
            y1, y2 = self._with_context(y1, y2, longest if square else y2 - y1 + 1)
            fits = x1 < width and y1 < height and min(x2, y2) >= 0
        elif fits:
            fits = x2 < width and y2 < height and min(x1, y1) >= 0
        if not fits:
            raise DataError(f"the window {corners} is not within its {width} x {height} pixels.")
        down, across = self._span(y1, y2, height, False), self._span(x1, x2, width, flip)
        place = np.s_[:, down.target, across.target]
        if out[place].size:
            warped = images.resize(pixels[:, down.source, across.source], *out[place].shape[1:])
            out[place] = (warped[:, :, ::-1] if flip else warped) - self._mean[place]

    def _with_context(self, first: int, last: int, extent: int) -> tuple[int, int]:
        """Widen a window so that, once warped, it has context_pad pixels of its surroundings."""
        growth = np.float32(self._side) / np.float32(self._side - 2 * self._options.context_pad)
        centre, reach = np.float32((first + last + 1) / 2), np.float32(extent / 2) * growth
        return _round(centre - reach), _round(centre + reach)

    def _span(self, first: int, last: int, size: int, flip: bool) -> _Span:
        """What lies beyond the image becomes a margin of zeros."""
        before, after = max(0, -first), max(0, last + 1 - size)
        start, stop = first + before, last + 1 - after
        scale = np.float32(self._side) / np.float32(last + 1 - first)
        margin = _round(np.float32(after if flip else before) * scale)
        length = _round(np.float32(stop - start) * scale)
        return _Span(slice(start, stop), slice(margin, margin + length))


def _round(value: np.float32) -> int:
    """Halves go away from zero, as in C."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def _centred_mean(transform: TransformationParameter, channels: int) -> HostArray:
    side, mean = transform.crop_size, read_mean(transform)
    if mean is None:
        mean = np.zeros((1, 1, 1), np.float32)
    elif transform.HasField("mean_file"):
        margin = (mean.shape[2] - side) // 2  # Caffe takes the width's for both axes.
        if len(mean) != channels or margin < 0 or margin + side > mean.shape[1]:
            raise DataError(
                f"{transform.mean_file} is {mean.shape}, and has no centre of "
                f"{(channels, side, side)}."
            )
        mean = mean[:, margin : margin + side, margin : margin + side]
    elif len(mean) not in (1, channels):
        raise DataError(f"its images have {channels} channels, but mean_value has {len(mean)}.")
    return np.broadcast_to(mean, (channels, side, side))
