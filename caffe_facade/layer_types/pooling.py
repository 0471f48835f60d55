"""Pooling over sliding windows, and over a pyramid of bins."""

from collections.abc import Container, Iterator, Sequence
from math import prod

from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, require_range
from caffe_facade.layer_types.pooling_methods import Maximum, Method, create_method
from caffe_facade.layer_types.registry import register
from caffe_facade.ops import geometry
from caffe_facade.ops.formula import identity, stored_integer, total
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter, PoolingParameter

Pair = tuple[int, int]
_MAX_LEVELS = 16  # The next would have more bins than a blob has elements.


@register
class Pooling(Layer):
    """A second top, for MAX only, gets each maximum's position: row * width + column."""

    reshape_only_sizes = True
    top_counts = (1, 2)

    @classmethod
    def independent_axes(cls, spec: LayerParameter, axes: range) -> Container[int]:
        return axes[:1]

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.pooling_param
        self._method = create_method(options.PoolMethod.Name(options.pool), self.training)
        self.streams += self._method.streams
        if len(tops) > 1 and options.pool != options.MAX:
            raise DefinitionError("only MAX pooling can have a second top.")
        # Forks have ceil_mode for what BVLC came to call round_mode.
        self.rounds_down = options.round_mode == options.FLOOR or not options.ceil_mode
        stated = options.HasField("round_mode") and options.HasField("ceil_mode")
        if stated and options.ceil_mode == (options.round_mode == options.FLOOR):
            raise DefinitionError("round_mode and ceil_mode contradict each other. Give one.")
        self._kernel = _pair(options, "kernel_size", "kernel")
        self._stride, self._pad = _pair(options, "stride", "stride"), _pair(options, "pad", "pad")
        require_range("stride", self._stride, 1)
        if options.pool == options.STOCHASTIC and any(self._pad):
            raise DefinitionError(f"pad is {self._pad}, but STOCHASTIC pooling takes none.")
        if options.global_pooling:
            if (self._kernel, self._stride, self._pad) != ((0, 0), (1, 1), (0, 0)):
                raise DefinitionError("global_pooling takes no kernel size, stride or pad.")
        else:
            require_range("kernel_size", self._kernel, 1)
            if any(pad >= kernel for pad, kernel in zip(self._pad, self._kernel, strict=True)):
                raise DefinitionError(f"pad {self._pad} must be below the kernel {self._kernel}.")

    @property
    def windows(self) -> geometry.Pooling:
        return self._method.windows

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, channels, height, width = shape = image_shape(bottoms[0])
        kernel = (height, width) if self._options.global_pooling else self._kernel
        windows = _windows(shape, kernel, self._stride, self._pad, self.rounds_down)
        self._method.reshape(windows)
        for top in tops:
            top.reshape(images, channels, windows.out_height, windows.out_width)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        method = self._method
        y, *masks = (top.values.overwrite().reshape(*method.out_shape) for top in tops)
        x = bottoms[0].values.read().reshape(*method.in_shape)
        method.forward(ops, x, y, keep=self.runs_backward or bool(masks))
        if masks and isinstance(method, Maximum):
            ops.map(stored_integer, method.argmax.read(), out=masks[0])

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            _backward(ops, self._method, bottoms[0], tops[0].grads.read(), bottoms[0].grads)


@register
class SPP(Layer):
    """Spatial pyramid pooling. Level n has 2**n bins a side, and the levels stand side by side."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.spp_param
        if not 1 <= options.pyramid_height <= _MAX_LEVELS:
            raise DefinitionError(
                f"pyramid_height is {options.pyramid_height}, but must be from 1 to {_MAX_LEVELS}."
            )
        name = options.PoolMethod.Name(options.pool)
        self._levels = [create_method(name, self.training) for _ in range(options.pyramid_height)]
        self.streams += [stream for level in self._levels for stream in level.streams]
        self._pooled, self._level_grads = Tensor(), Tensor()

    @property
    def windows(self) -> list[geometry.Pooling]:
        return [level.windows for level in self._levels]

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, channels, height, width = shape = image_shape(bottoms[0])
        self._lengths = []
        for number, level in enumerate(self._levels):
            bins = 2**number
            kernel = ceil_div(height, bins), ceil_div(width, bins)
            pad = ceil_div(kernel[0] * bins - height, 2), ceil_div(kernel[1] * bins - width, 2)
            if pad[0] >= kernel[0] or pad[1] >= kernel[1]:
                raise ShapeError(
                    f"a bottom of shape {shape} leaves some of {bins} x {bins} bins empty. "
                    f"Lower pyramid_height to {number}, or give it larger images."
                )
            level.reshape(_windows(shape, kernel, kernel, pad, rounds_down=False))
            self._lengths.append(channels * prod(level.out_shape[1:]))
        # Caffe does not flatten a lone level.
        tops[0].reshape(images, sum(self._lengths), *(1, 1) * (len(self._levels) == 1))
        self._pooled.reshape((images * max(self._lengths),))
        self._level_grads.reshape(shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        for level, pooled, part in self._parts(tops[0].values.overwrite()):
            x = bottoms[0].values.read().reshape(*level.in_shape)
            level.forward(ops, x, pooled.reshape(*level.out_shape), keep=self.runs_backward)
            ops.map(identity, pooled, out=part)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if not propagate_down[0]:
            return
        dx = bottoms[0].grads
        for number, (level, pooled, part) in enumerate(self._parts(tops[0].grads.read())):
            ops.map(identity, part, out=pooled)
            _backward(ops, level, bottoms[0], pooled, self._level_grads if number else dx)
            if number:
                ops.map(total, dx.read(), self._level_grads.read(), out=dx.modify())

    def _parts(self, top: Array) -> Iterator[tuple[Method, Array, Array]]:
        """Each level, with contiguous room for its outputs, and their columns in the top."""
        rows, start = top.reshape(*top.shape[:2]), 0
        for level, length in zip(self._levels, self._lengths, strict=True):
            part = rows[:, start : start + length]
            yield level, self._pooled.overwrite()[: part.size].reshape(*part.shape), part
            start += length


def image_shape(bottom: Blob) -> geometry.Shape:
    """The shape of a bottom that must be a batch of images."""
    if len(bottom.shape) != 4 or 0 in bottom.shape[2:]:
        raise ShapeError(
            f"it needs (num, channels, height, width) with some pixels, but the bottom is "
            f"{bottom.shape}."
        )
    return bottom.shape


def _backward(ops: Ops, method: Method, bottom: Blob, dy: Array, out: Tensor) -> None:
    x, dx = (array.reshape(*method.in_shape) for array in (bottom.values.read(), out.overwrite()))
    method.backward(ops, x, dy.reshape(*method.out_shape), dx)


def _windows(
    shape: geometry.Shape, kernel: Pair, stride: Pair, pad: Pair, rounds_down: bool
) -> geometry.Pooling:
    def count(axis: int) -> int:
        size, step = shape[2 + axis], stride[axis]
        slack = size + 2 * pad[axis] - kernel[axis]
        last = slack // step if rounds_down else ceil_div(slack, step)
        # Caffe drops a window that starts past the image, but only if either axis is padded.
        return last if any(pad) and last * step >= size + pad[axis] else last + 1

    images, channels, height, width = shape
    if min(count(0), count(1)) < 1:
        raise ShapeError(f"its kernel {kernel} does not fit a bottom of shape {shape}.")
    sizes = height, width, count(0), count(1)
    return geometry.Pooling(images * channels, *sizes, *kernel, *stride, *pad)


def _pair(options: PoolingParameter, name: str, stem: str) -> Pair:
    """An option given once for both axes, or as STEM_h and STEM_w."""
    given = [options.HasField(field) for field in (name, f"{stem}_h", f"{stem}_w")]
    if not any(given[1:]):
        return getattr(options, name), getattr(options, name)
    if given != [False, True, True]:
        raise DefinitionError(f"give either {name}, or both {stem}_h and {stem}_w.")
    return getattr(options, f"{stem}_h"), getattr(options, f"{stem}_w")
