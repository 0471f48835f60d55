"""What `batch_sampler` does: it draws windows until some suit the image's boxes, and picks one."""

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from caffe_facade.data.ssd.boxes import Corners, area, shared_area
from caffe_facade.data.ssd.options import require_rising
from caffe_facade.errors import DefinitionError, located
from caffe_facade.proto.caffe_pb2 import BatchSampler

_MEASURES = ("jaccard_overlap", "sample_coverage", "object_coverage")
_MOST_TRIALS = 100_000  # All are drawn at once, for every image.
_TINY = np.finfo(np.float32).tiny


class WindowSampler:
    """The trials of all samplers make one array, as a loop over them would outlast the net."""

    def __init__(self, samplers: Sequence[BatchSampler]) -> None:
        for number, sampler in enumerate(samplers, 1):
            with located(f"batch_sampler {number}"):
                _check(sampler)
        trials = [sampler.max_trials * sampler.use_original_image for sampler in samplers]
        # For each trial: the number of its sampler, and that sampler's settings.
        self._owners = owners = np.repeat(np.arange(len(samplers)), trials)
        self._quotas = np.array([_field(s, "max_sample", np.inf) for s in samplers])[owners]
        self._least, self._most = (
            np.array([_shape_bounds(sampler, end) for sampler in samplers], np.float32)[owners].T
            for end in ("min", "max")
        )
        self._floors, self._ceilings = (
            np.array([_measure_bounds(sampler, end) for sampler in samplers], np.float32)[owners].T
            for end in ("min", "max")
        )
        is_free = [not sampler.sample_constraint.ListFields() for sampler in samplers]
        self._is_free = np.array(is_free)[owners]

    def draw(self, boxes: Corners, random: np.random.Generator) -> Corners | None:
        """None if no trial was accepted."""
        windows = self._windows(random)
        accepted = np.flatnonzero(self._is_free | self._suit(windows, boxes))
        owners = self._owners[accepted]
        found_before = np.arange(len(owners)) - owners.searchsorted(owners)
        pooled = accepted[found_before < self._quotas[accepted]]
        return windows[pooled[random.integers(len(pooled))]] if len(pooled) else None

    def _windows(self, random: np.random.Generator) -> Corners:
        draws = random.random((4, len(self._owners)), np.float32)
        scale, ratio = self._least + (self._most - self._least) * draws[:2]
        # The ratio is limited so that neither side is longer than the image's.
        stretch = np.sqrt(ratio).clip(scale, 1 / scale)
        sides = np.minimum([scale * stretch, scale / stretch], 1)
        origins = (1 - sides) * draws[2:]
        windows: Corners = np.concatenate([origins, origins + sides]).T
        return windows

    def _suit(self, windows: Corners, boxes: Corners) -> NDArray[np.bool_]:
        """For each window, whether some box is within all of its sampler's bounds."""
        shared = shared_area(windows, boxes[:, None])
        window_areas, box_areas = area(windows), area(boxes)[:, None]
        divisors = window_areas + box_areas - shared, window_areas, box_areas
        is_within = np.ones(shared.shape, bool)
        for divisor, floor, ceiling in zip(divisors, self._floors, self._ceilings, strict=True):
            measure = shared / np.maximum(divisor, _TINY)
            is_within &= (floor <= measure) & (measure <= ceiling)
        return np.asarray(is_within.any(axis=0))


def _field(options: Message, name: str, absent: float) -> float:
    return float(getattr(options, name)) if options.HasField(name) else absent


def _shape_bounds(sampler: BatchSampler, end: str) -> list[float]:
    return [getattr(sampler.sampler, f"{end}_{name}") for name in ("scale", "aspect_ratio")]


def _measure_bounds(sampler: BatchSampler, end: str) -> list[float]:
    absent = -np.inf if end == "min" else np.inf
    return [_field(sampler.sample_constraint, f"{end}_{name}", absent) for name in _MEASURES]


def _check(sampler: BatchSampler) -> None:
    if not sampler.use_original_image:  # That switches it off.
        return
    shape, constraint = sampler.sampler, sampler.sample_constraint
    require_rising(sampler, "max_trials", _MOST_TRIALS)
    require_rising(shape, "min_scale", "max_scale", 1)
    require_rising(shape, "min_aspect_ratio", "max_aspect_ratio")
    for name in "min_scale", "min_aspect_ratio":
        if getattr(shape, name) <= 0:
            raise DefinitionError(f"{name} is {getattr(shape, name):g}, but must be above 0.")
    for name in _MEASURES:
        require_rising(constraint, *filter(constraint.HasField, [f"min_{name}", f"max_{name}"]))
