"""Batches of frames from videos, sampled and cropped as Temporal Segment Networks do it."""

import os
import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade import rng
from caffe_facade.data.batches import ListReader
from caffe_facade.data.images import Colors, read_image, resize
from caffe_facade.data.labels import Label, label_vector
from caffe_facade.data.lists import read_lines
from caffe_facade.data.sampler import BatchSlice
from caffe_facade.data.transform import Image, Transform
from caffe_facade.errors import DataError, DefinitionError
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import TransformationParameter, VideoDataParameter
from caffe_facade.util import glog

_LINE = re.compile(r"(.*\S)\s+(\d{1,9})(?:\.0*)?\s+([+-]?\d{1,9})(?:\.0*)?", re.ASCII)
_SCALE_RATIOS = 1, 0.875, 0.75, 0.66
# Rows and columns, in quarters of the room that a crop leaves.
_CORNERS_AND_CENTRE = [*product((0, 4), repeat=2), (2, 2)]
_MORE_PLACES = [(0, 2), (4, 2), (2, 0), (2, 4), *product((1, 3), repeat=2)]


class Video(NamedTuple):
    folder: str
    frames: int
    label: int
    line: int
    draws: Sequence[float] = ()  # In training, where in each segment its frames start.


def read_video_list(path: str) -> list[Video]:
    videos = []
    for number, line in read_lines(path):
        if not (fields := _LINE.fullmatch(line)):
            raise DataError(
                f"{path}:{number}: the line is {line!r}, but needs a folder, its number of frames "
                "and an integer label, with spaces between them."
            )
        videos.append(Video(fields[1], int(fields[2]), int(fields[3]), number))
    return videos


def frame_pattern(options: VideoDataParameter) -> str:
    """A file's name, as a format for its number and, before that in a flow, the letter x or y."""
    is_flow = options.modality == options.FLOW
    usual = "flow_%c_%04d.jpg" if is_flow else "image_%04d.jpg"
    pattern, text = options.name_pattern or usual, "(?:[^%]|%%)*"
    if not re.fullmatch(rf"{text}{f'%c{text}' * is_flow}%\d{{0,2}}[diu]{text}", pattern):
        raise DefinitionError(
            f"name_pattern is {pattern!r}, but with modality {'FLOW' if is_flow else 'RGB'} it "
            f"must be like {usual!r}."
        )
    return pattern


class VideoReader(ListReader[Video]):
    """Cuts each video into equal segments, and stacks a run of frames from each as channels."""

    def __init__(self, options: VideoDataParameter, transform: Transform, training: bool) -> None:
        self._options, self._pattern = options, frame_pattern(options)
        glog.info(f"Opening file {options.source}")
        videos = read_video_list(options.source)
        glog.info(f"A total of {len(videos)} videos.")
        super().__init__(videos, options, transform)
        self._frame_stream = rng.Stream() if training else None
        self.streams += filter(None, [self._frame_stream])

    def _items(self, batch_slice: BatchSlice) -> list[Video]:
        videos = super()._items(batch_slice)
        if not self._frame_stream:
            return videos
        shape = batch_slice.batch_size, self._options.num_segments
        draws = self._frame_stream.at(batch_slice.batch).random(shape)[batch_slice.rows].tolist()
        return [video._replace(draws=row) for video, row in zip(videos, draws, strict=True)]

    def _describe(self, entry: Video) -> str:
        return f"{entry.folder!r} in {self._options.source}:{entry.line}"

    def _load(self, entry: Video) -> tuple[Image, Label]:
        options = self._options
        if os.path.isfile(entry.folder):
            raise DataError("it is a file, but VideoData needs a folder with the video's frames.")
        if entry.frames < options.new_length:
            raise DataError(
                f"the list gives it {entry.frames} frames, but new_length is {options.new_length}."
            )
        run = range(1, options.new_length + 1)  # Files count from 1.
        numbers = (start + n for start in self._starts(entry) for n in run)
        files = [file for number in numbers for file in self._read_frame(entry.folder, number)]
        if len(sizes := {file.shape[1:] for file in files}) > 1:
            raise DataError(f"its frames have sizes {sorted(sizes)}. Set new_height and new_width.")
        size = sizes.pop()
        clip = np.stack(files).reshape(options.num_segments, options.new_length, -1, *size)
        if options.length_first:
            clip = clip.swapaxes(1, 2)
        return clip.reshape(-1, *size), label_vector([entry.label])

    def _starts(self, video: Video) -> list[int]:
        """How many frames come before each segment's run."""
        segments = self._options.num_segments
        duration = video.frames // segments
        choices = duration - self._options.new_length + 1
        if choices < 1:
            return [0] * segments
        draws = video.draws or [0.5] * segments
        return [number * duration + int(draw * choices) for number, draw in enumerate(draws)]

    def _read_frame(self, folder: str, number: int) -> list[Image]:
        options = self._options
        is_flow = options.modality == options.FLOW
        fields = [("x", number), ("y", number)] if is_flow else [number]
        colors = Colors.GRAY if is_flow or options.grayscale else Colors.COLOR
        size = (options.new_height, options.new_width) if options.new_height else None
        return [read_image(f"{folder}/{self._pattern % each}", colors, size) for each in fields]


class VideoTransform(Transform):
    """All the frames of a video get one crop and one mirror."""

    _DRAWS = 4  # The last picks the crop's size.

    def __init__(self, options: TransformationParameter, training: bool, flow_run: int) -> None:
        """A flow's x and y take turns, in runs of `flow_run` channels."""
        ratios = list(options.scale_ratios or _SCALE_RATIOS)
        if options.multi_scale and not options.crop_size:
            raise DefinitionError("multi_scale needs a crop_size, to which it resizes its crops.")
        if options.multi_scale and (options.max_distort < 0 or not all(0 < r <= 1 for r in ratios)):
            raise DefinitionError(
                f"scale_ratios are {ratios} and max_distort is {options.max_distort}, but the "
                "ratios must be above 0 and at most 1, and max_distort at least 0."
            )
        self._options, self._flow_run = options, flow_run
        self._ratio_pairs = [
            np.array([down, across], np.float32)
            for (row, down), (column, across) in product(enumerate(ratios), repeat=2)
            if abs(row - column) <= options.max_distort
        ]
        self._places = _CORNERS_AND_CENTRE + _MORE_PLACES * options.more_fix_crop
        super().__init__(options, training)

    def output_shape(self, image: Shape) -> Shape:
        """The first call repeats a short list of mean values over the channels."""
        if self.mean is not None and self._mean_file is None and not image[0] % len(self.mean):
            self.mean = np.resize(self.mean, (image[0], 1, 1))
        return super().output_shape(image)

    def _cropped(self, image: Image, draws: Sequence[float]) -> tuple[Image, HostArray | None]:
        if not self._crop:
            return image, self.mean
        options, size = self._options, self._crop
        if self._training and options.multi_scale:
            ratios = self._ratio_pairs[int(draws[3] * len(self._ratio_pairs))]
            height, width = (max(1, int(n)) for n in ratios * np.float32(min(image.shape[1:])))
            size = _snapped(height, self._crop[0]), _snapped(width, self._crop[1])
        room = image.shape[1] - size[0], image.shape[2] - size[1]
        if self._training and options.fix_crop:
            down, across = self._places[int(draws[0] * len(self._places))]
            top, left = room[0] // 4 * down, room[1] // 4 * across
        else:
            top, left = self._offset(room[0], draws[0]), self._offset(room[1], draws[1])
        pixels, mean = image[:, top : top + size[0], left : left + size[1]], self.mean
        if mean is not None and self._mean_file is not None:
            # With multi_scale the fork takes the mean's top left corner, in either phase.
            top, left = (0, 0) if options.multi_scale else (top, left)
            mean = mean[:, top : top + self._crop[0], left : left + self._crop[1]]
        return resize(pixels, *self._crop), mean

    def _horizontal_flow(self, channels: int) -> NDArray[np.bool_] | None:
        return np.arange(channels) // self._flow_run % 2 == 0 if self._options.is_flow else None


def _snapped(side: int, crop: int) -> int:
    return crop if abs(side - crop) <= 2 else side
