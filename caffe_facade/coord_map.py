"""Relates positions in the blobs of a NetSpec, so that one blob can be cropped to another.

A map is (axis, scale, shift): position x in one blob lies at `scale * x + shift` in the other.
`axis` is the channel axis, after which the positions come, or None for a map that suits any.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.net_spec import Function, Top, layers

CoordMap = tuple[int | None, Any, Any]

# Types that move nothing. Scripts append their own.
PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "Clip", "ELU", "Exp", "Log", "Power", "PReLU", "ReLU", "Sigmoid"),
    *("Swish", "TanH", "Threshold"),
    *("BatchNorm", "Bias", "Dropout", "Eltwise", "LRN", "MVN", "Scale", "Split"),
]
_IDENTITY: CoordMap = (None, 1, 0)


class UndefinedMapException(Exception):
    """A layer's top has no positions that correspond to its bottom's."""


class AxisMismatchException(Exception):
    """Two maps start at different axes."""


def conv_params(fn: Function) -> tuple[int, NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The axis, stride, dilated kernel size and padding of a convolution or a pooling layer."""
    options = _options(fn, "pooling_param" if fn.type_name == "Pooling" else "convolution_param")
    kernel = _per_axis(options, "kernel_size", "kernel", None)
    reach = np.atleast_1d(options.get("dilation", 1)) * (kernel - 1) + 1
    stride, pad = _per_axis(options, "stride", "stride", 1), _per_axis(options, "pad", "pad", 0)
    return options.get("axis", 1), stride, reach, pad


def crop_params(fn: Function) -> tuple[int, NDArray[Any]]:
    """The first axis that a Crop layer crops, and its offsets."""
    options = _options(fn, "crop_param")
    return options.get("axis", 2), np.atleast_1d(options.get("offset", 0))


def _options(fn: Function, message: str) -> Mapping[str, Any]:
    return {**fn.params, **fn.params.get(message, {})}


def _per_axis(options: Mapping[str, Any], name: str, stem: str, default: Any) -> NDArray[Any]:
    sides = (f"{stem}_h", f"{stem}_w")
    if any(side in options for side in sides):
        return np.array([options.get(side, default) for side in sides])
    return np.array(options[name] if default is None else options.get(name, default), ndmin=1)


def coord_map(fn: Function) -> CoordMap:
    """The map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        first_cropped, offset = crop_params(fn)
        return first_cropped - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"A {fn.type_name} layer does not map positions.")
    axis, stride, reach, pad = conv_params(fn)
    first_centre = (reach - 1) / 2 - pad
    if fn.type_name == "Deconvolution":
        return axis, stride, first_centre
    return axis, 1 / stride, -first_centre / stride


def compose(base_map: CoordMap, next_map: CoordMap) -> CoordMap:
    """The map that applies `next_map`, and then `base_map`."""
    (axis, scale, shift), (next_axis, next_scale, next_shift) = base_map, next_map
    if axis is not None and next_axis not in (None, axis):
        raise AxisMismatchException(f"One map is after axis {axis}, and one after {next_axis}.")
    return next_axis if axis is None else axis, scale * next_scale, scale * next_shift + shift


def inverse(coord_map: CoordMap) -> CoordMap:
    """The map in the other direction."""
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> CoordMap:
    """The map between two blobs, by way of a blob that both derive from."""
    to_source = dict(_ancestors(top_from))
    for ancestor, to_target in _ancestors(top_to):
        if ancestor in to_source:
            return compose(to_target, inverse(to_source[ancestor]))
    raise RuntimeError("The two tops share no ancestor through layers that map positions.")


def _ancestors(top: Top) -> Iterator[tuple[Top, CoordMap]]:
    """Each blob that `top` derives from, nearest first, with the map from it to `top`."""
    maps, queue = {top: _IDENTITY}, [top]
    for blob in queue:
        yield blob, maps[blob]
        try:
            step = coord_map(blob.fn)
        except UndefinedMapException:
            continue
        # A Crop layer's second bottom lends only its size.
        for bottom in blob.fn.inputs[: 1 if blob.fn.type_name == "Crop" else None]:
            if bottom not in maps:
                maps[bottom] = compose(maps[blob], step)
                queue.append(bottom)


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts from `top_from` the part that lies over `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = -np.atleast_1d(shift)
    # pycaffe asserts these, and scripts catch that.
    if not np.allclose(scale, 1, rtol=1e-9, atol=0):
        raise AssertionError(f"Cannot crop between blobs whose scales differ by {scale}.")
    if (offsets < -1e-9).any() or not np.allclose(offsets, offsets.round(), rtol=0, atol=1e-9):
        raise AssertionError(f"Cannot crop at offset {offsets}: it is negative or not whole.")
    options = {"axis": 2 if axis is None else axis + 1, "offset": list(map(round, offsets))}
    cropped: Top = layers.Crop(top_from, top_to, crop_param=options)
    return cropped
