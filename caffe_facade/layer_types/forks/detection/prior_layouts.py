"""The priors that each fork puts around one cell, and which fork a net's predictions fit."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from caffe_facade.layer_types.evidence import Guess
from caffe_facade.proto.caffe_pb2 import LayerParameter, PriorBoxParameter

FORKS = "faceboxes", "textboxes"
_SAME_RATIO = 1e-6
# FaceBoxes repeats its small priors, moved by so many pixels along each axis.
_FACE_SHIFTS = {32: (-16, -8, 0, 8), 64: (-16, 0)}


class Prior(NamedTuple):
    """In pixels. It is moved from its cell's centre, or if `is_lowered` from the lower edge."""

    width: float
    height: float
    right: float = 0
    down: float = 0
    is_lowered: bool = False


def is_first_textboxes(options: PriorBoxParameter, fork: str) -> bool:
    """TextBoxes++ has the field, and is otherwise as SSD. TextBoxes forked from an older SSD."""
    return fork == "textboxes" and not options.HasField("denser_prior_boxes")


def priors_of_a_cell(options: PriorBoxParameter, fork: str) -> list[Prior]:
    priors = list(map(Prior, options.width, options.height)) or list(_by_size(options, fork))
    if options.denser_prior_boxes or is_first_textboxes(options, fork):
        return [prior._replace(is_lowered=low) for prior in priors for low in (False, True)]
    return priors


def _by_size(options: PriorBoxParameter, fork: str) -> Iterator[Prior]:
    ratios = [1.0]
    for ratio in options.aspect_ratio:
        if all(abs(ratio - known) >= _SAME_RATIO for known in ratios):
            ratios += [ratio, 1 / ratio] if options.flip else [ratio]
    read = float if is_first_textboxes(options, fork) else int  # SSD truncates the sizes.
    for number, size in enumerate(map(read, options.min_size)):
        if fork == "faceboxes":
            shifts = _FACE_SHIFTS.get(int(size), (0,))
            yield from (Prior(size - 1, size - 1, x, y) for y, x in product(shifts, shifts))
        else:
            yield Prior(size, size)
        for most in options.max_size[number : number + 1]:
            side = math.sqrt(size * read(most))
            yield Prior(side, side)
        for root in map(math.sqrt, ratios[1:]):
            yield Prior(size * root, size / root)


def guess_by_locations(spec: LayerParameter, layers: Sequence[LayerParameter]) -> Guess | None:
    """Each convolution that predicts locations has 4 outputs for each prior of a cell."""
    for index, user in enumerate(layers):
        if user.type not in ("DetectionOutput", "MultiBoxLoss") or len(user.bottom) < 3:
            continue
        makers = _makers(layers[:index], user.bottom[2], ("PriorBox",))
        heads = _makers(layers[:index], user.bottom[0], ("Convolution",))
        all_options = [maker.prior_box_param for maker in makers]
        if spec not in makers or not all(map(_has_usable_sizes, all_options)):
            continue
        outputs = sorted(head.convolution_param.num_output for head in heads)
        for fork in "", *FORKS:
            counts = sorted(len(priors_of_a_cell(options, fork)) for options in all_options)
            if outputs == [count * locations_of_a_prior(user) for count in counts]:
                reason = "only its priors fit the convolutions that predict locations"
                return Guess(fork, reason) if fork else None
    return None


def locations_of_a_prior(user: LayerParameter) -> int:
    """How many numbers a DetectionOutput or a MultiBoxLoss takes for each."""
    is_loss = user.type == "MultiBoxLoss"
    options = user.multibox_loss_param if is_loss else user.detection_output_param
    slots = 1 if options.share_location else options.num_classes
    return slots * (12 if not is_loss and user.detection_output_param.use_polygon else 4)


def _makers(
    layers: Sequence[LayerParameter], blob: str, types: tuple[str, ...]
) -> list[LayerParameter]:
    """The nearest layers of those types from which a blob derives."""
    wanted, found = {blob}, []
    for layer in reversed(layers):
        if wanted.intersection(layer.top):
            wanted.difference_update(layer.top)
            if layer.type in types:
                found.append(layer)
            else:
                wanted.update(layer.bottom)
    return found


def _has_usable_sizes(options: PriorBoxParameter) -> bool:
    """The layer will report those that are not."""
    sizes = *options.min_size, *options.max_size, *options.aspect_ratio
    return all(0 < size < math.inf for size in sizes)
