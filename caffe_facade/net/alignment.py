"""Works out the offsets of the crops that have none, by tracing their bottoms to a common blob.

A crop from the forks of HED, RCF and early FCN gets those offsets. BVLC Caffe takes them to be 0,
so its Crop gets a warning. The arithmetic is that of `coord_map`, on layers that are built.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.blob import Blob
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.convolution import Convolution, Deconvolution, Im2col
from caffe_facade.layer_types.pooling import Pooling
from caffe_facade.layer_types.routing import Crop, Cutout
from caffe_facade.net.node import Node, in_layer
from caffe_facade.ops.geometry import Shape
from caffe_facade.util import glog

# Like elementwise layers, these move nothing along an axis whose size they keep.
_STATIONARY = {
    *("BatchNorm", "Bias", "BN", "Concat", "LRN", "MVN", "Normalize", "PReLU", "Scale"),
    *("Slice", "Softmax"),
}
_TOLERANCE = 1e-6


class _Map(NamedTuple):
    """Position x in a blob lies at `scale * x + shift` in an earlier one, for each axis.

    Along an axis where that is not known, both are NaN.
    """

    scale: NDArray[np.float64]
    shift: NDArray[np.float64]


class _Value(NamedTuple):
    """What one layer wrote to a blob. A layer in place makes another value of the same blob."""

    blob: Blob
    writer: Node


Warn = Callable[[Node, str], None]
_Sources = dict[_Value, list[tuple[_Value, _Map]]]  # What each is computed from.


def _log(node: Node, message: str) -> None:
    glog.warning(f"{node.label} {message}")


def align_crops(nodes: Sequence[Node], warn: Warn = _log) -> None:
    if not any(map(_crop_without_offsets, nodes)):
        return
    latest: dict[Blob, _Value] = {}
    sources: _Sources = {}
    first_inputs: dict[Shape, _Value] = {}
    for node in nodes:
        bottoms = [latest[blob] for blob in node.bottoms]
        advice: list[int] = []
        if crop := _crop_without_offsets(node):
            if crop.aligns_itself:
                with in_layer(node.spec):
                    crop.offsets = _own_offsets(crop, bottoms[0], bottoms[1], sources)
                node.reshape()
            else:
                # Later layers are judged as if the advice were taken, so all of it holds together.
                needed = _needed_offsets(bottoms[0], bottoms[1], sources)
                advice = _advise(node, needed[crop.axis :], warn)
        for position, top in enumerate(node.tops):
            latest[top] = value = _Value(top, node)
            sources[value] = [
                (bottom, step)
                for number, bottom in enumerate(bottoms)
                if (step := _step(node, position, number, advice))
            ]
            if not bottoms and (size := top.shape[2:]):
                # Inputs of one size, such as an image and its labels, lie over each other.
                first = first_inputs.setdefault(size, value)
                sources[value] = [(first, _identity(top))]


def _crop_without_offsets(node: Node) -> Crop | None:
    return node.layer if isinstance(node.layer, Crop) and not node.layer.offsets else None


def _own_offsets(crop: Crop, cropped: _Value, pattern: _Value, sources: _Sources) -> list[int]:
    """As in the forks, only each layer's first bottom is followed."""
    axes = range(crop.axis, len(cropped.blob.shape))
    # No layer has moved an input. `check` builds each layer alone, on inputs, to learn its shapes.
    if not (cropped.writer.bottoms or pattern.writer.bottoms):
        return [0 for _ in axes]
    first_sources = {value: steps[:1] for value, steps in sources.items()}
    everywhere = _needed_offsets(cropped, pattern, first_sources)
    # Items and channels have no positions to align.
    needed = np.array([everywhere[axis] if axis >= 2 else 0 for axis in axes])
    if np.isnan(needed).any():
        problem = (
            "do not derive from one blob at equal scales, through convolutions, pooling, crops and "
            "layers that move nothing"
        )
    elif needed.min() < -_TOLERANCE or np.abs(needed - needed.round()).max() > _TOLERANCE:
        problem = f"need the offsets {needed.tolist()}, which must be whole and not negative"
    else:
        return [round(offset) for offset in needed.tolist()]
    raise ShapeError(
        f"it cannot align itself, as its bottoms {problem}. Use a Crop with crop_param "
        "{ offset: N }."
    )


def _advise(node: Node, needed: NDArray[np.float64], warn: Warn) -> list[int]:
    """Warn if the bottoms are a whole position apart. Returns the offsets that are suggested."""
    # No offset can make up for half a position, so that is dropped.
    needed = np.nan_to_num(needed)
    offsets = [int(offset + np.sign(offset) * _TOLERANCE) for offset in needed]
    if not any(offsets):
        return []
    shown = offsets[0] if len(set(offsets)) == 1 else offsets
    remedy = (
        f"Add crop_param {{ offset: {shown} }} to align them, or have all crops align themselves "
        'with -fork hed (fork="hed" in Python)'
        if min(offsets) >= 0
        else "Its first bottom needs more padding to be aligned"
    )
    warn(
        node,
        f"has no offset, but its bottoms are not aligned, so its top is shifted by "
        f"{shown}. Some forks work offsets out, but here, as in BVLC Caffe, they are 0. {remedy}. "
        "If the shift is meant, give offset: 0.",
    )
    return [max(offset, 0) for offset in offsets]


def _needed_offsets(cropped: _Value, pattern: _Value, sources: _Sources) -> NDArray[np.float64]:
    """Where `pattern` starts in `cropped`, by way of the nearest value that both derive from.

    It is NaN along the axes where that is not known.
    """
    ours: dict[_Value, _Map] = {}
    theirs: dict[_Value, _Map] = {}
    for steps in zip_longest(
        _ancestors(cropped, ours, sources), _ancestors(pattern, theirs, sources)
    ):
        for value in steps:
            if value in ours and value in theirs:
                own, other = ours[value], theirs[value]
                is_same_scale = np.isclose(own.scale, other.scale, rtol=_TOLERANCE, atol=0)
                return np.where(is_same_scale, (other.shift - own.shift) / own.scale, np.nan)
    return np.full(len(cropped.blob.shape), np.nan)


def _ancestors(start: _Value, maps: dict[_Value, _Map], sources: _Sources) -> Iterator[_Value]:
    """Nearest first. `maps` gets the map from `start` to each."""
    maps[start], queue = _identity(start.blob), [start]
    for value in queue:
        yield value
        scale, shift = maps[value]
        for source, step in sources[value]:
            if source not in maps:
                maps[source] = _Map(step.scale * scale, step.scale * shift + step.shift)
                queue.append(source)


def _step(node: Node, top: int, bottom: int, advice: Sequence[int]) -> _Map | None:
    """The map from one of a layer's tops to one of its bottoms, if their positions correspond."""
    layer, shape = node.layer, node.tops[top].shape
    if len(shape) != len(node.bottoms[bottom].shape):
        return None
    scale, shift = _identity(node.tops[top])
    if isinstance(layer, Cutout) and not bottom:  # A second lends only its size.
        shift[:] = layer.starts
        shift[len(shape) - len(advice) :] = advice
    elif isinstance(layer, Convolution | Deconvolution | Im2col) and top == bottom:
        first = len(shape) - len(layer.geometry.kernel)
        scale[first:], shift[first:] = _windows(
            layer.geometry.reach, layer.geometry.stride, layer.geometry.pad
        )
        if isinstance(layer, Deconvolution):
            scale, shift = 1 / scale, -shift / scale
        scale[first - 1] = shift[first - 1] = np.nan
    elif isinstance(layer, Pooling) and not node.spec.pooling_param.global_pooling:
        if len(shape) != 4:
            return None
        windows = layer.windows
        scale[2:], shift[2:] = _windows(
            (windows.kernel_height, windows.kernel_width),
            (windows.stride_height, windows.stride_width),
            (windows.pad_height, windows.pad_width),
        )
    elif layer.is_elementwise or node.spec.type in _STATIONARY:
        resized = np.not_equal(shape, node.bottoms[bottom].shape)
        scale[resized] = shift[resized] = np.nan
    else:
        return None
    return _Map(scale, shift)


def _identity(blob: Blob) -> _Map:
    return _Map(np.ones(len(blob.shape)), np.zeros(len(blob.shape)))


def _windows(reach: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> _Map:
    """An output lies at the centre of its window."""
    return _Map(np.array(stride, float), (np.array(reach, float) - 1) / 2 - pad)
