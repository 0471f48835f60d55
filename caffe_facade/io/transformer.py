"""The steps between an image and a net's input."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.io.resizing import resize_image
from caffe_facade.ops.protocol import HostArray


class Transformer:
    """Turns images into a net's input and back. `inputs` maps blob names to their shapes.

    The steps are: resize, transpose, swap channels, multiply by the raw scale, subtract the mean,
    multiply by the input scale. Each but the first applies once its setter has been called.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: ArrayLike) -> HostArray:
        """A (height, width, channels) image as one item of the blob `in_`. `data` is unchanged."""
        size = self._shape(in_)[2:]
        image = np.array(data, np.float32)
        if image.shape[:2] != size:
            image = resize_image(image, size)
        if (axes := self.transpose.get(in_)) is not None:
            image = image.transpose(axes)
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image[channels, :, :]
        if (raw_scale := self.raw_scale.get(in_)) is not None:
            image *= raw_scale
        if (mean := self.mean.get(in_)) is not None:
            image -= mean
        if (input_scale := self.input_scale.get(in_)) is not None:
            image *= input_scale
        return image

    def deprocess(self, in_: str, data: ArrayLike) -> NDArray[Any]:
        """Undo every step of `preprocess` but the resizing."""
        self._shape(in_)
        image = np.array(data)
        # pycaffe drops every axis of size 1, and then cannot transpose a grey image.
        keeps_axes = in_ in self.transpose and image.size == prod(image.shape[-3:])
        image = image.reshape(image.shape[-3:]) if keeps_axes else image.squeeze()
        if (input_scale := self.input_scale.get(in_)) is not None:
            image /= input_scale
        if (mean := self.mean.get(in_)) is not None:
            image += mean
        if (raw_scale := self.raw_scale.get(in_)) is not None:
            image /= raw_scale
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image[np.argsort(channels)]
        if (axes := self.transpose.get(in_)) is not None:
            image = image.transpose(np.argsort(axes))
        return image

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Reorder an image's axes. (2, 0, 1) puts the channels first."""
        if len(order) != (axes := len(self._shape(in_)) - 1):
            raise UsageError(f"An item of {in_!r} has {axes} axes, but the order is {order}.")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the channels, once they come first. (2, 1, 0) turns RGB into BGR."""
        if len(order) != (channels := self._shape(in_)[1]):
            raise UsageError(f"{in_!r} has {channels} channels, but their order is {order}.")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Multiply before the mean is subtracted. 255 suits nets that were trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """Subtract a value for each channel, or a (channels, height, width) image."""
        item, given = self._shape(in_)[1:], np.asarray(mean)
        planes = given[np.newaxis] if given.ndim == 2 else given
        if planes.ndim not in (1, 3) or len(planes) != item[0]:
            raise ShapeError(
                f"The mean has shape {given.shape}, but {in_!r} needs {item[:1]} or {item}."
            )
        if given.ndim == 1:
            given = given[:, np.newaxis, np.newaxis]
        elif planes.shape != item:
            given = resize_image(planes.transpose(1, 2, 0), item[1:]).transpose(2, 0, 1)
        self.mean[in_] = given

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Multiply after the mean is subtracted."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise UsageError(f"{name!r} is not one of the net inputs: {list(self.inputs)}.")
        return tuple(self.inputs[name])


def transformer_for_images(name: str, shape: Sequence[int], **settings: Any) -> Transformer:
    """One for channels-last images, with a setter called for each setting that is not None."""
    if len(shape) != 4:
        raise ShapeError(f"Images need an input of four axes, but {name!r} is {shape}.")
    transformer = Transformer({name: shape})
    for setting, value in {"transpose": (2, 0, 1), **settings}.items():
        if value is not None:
            getattr(transformer, f"set_{setting}")(name, value)
    return transformer
