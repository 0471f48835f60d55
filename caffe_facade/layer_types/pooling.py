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
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter

_MAX_LEVELS = 16  # The next would have more bins than a blob has elements.


@register
class Pooling(Layer):
    """A second top, for MAX only, gets each maximum's position: row * width + column.

    A bottom of five axes holds clips: (num, channels, frames, height, width). Each frame is pooled,
    and then the results along the frames, which gives the same as one window over three axes.
    """

    reshape_only_sizes = True
    top_counts = (1, 2)
    obeys = frozenset(f"pooling_param.{name}" for name in ("kernel_sizes", "strides", "pads"))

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
        self._rank = 3 if len(bottoms[0].shape) == 5 else 2
        if self._rank == 3 and (len(tops) > 1 or options.pool == options.STOCHASTIC):
            raise DefinitionError("pooling over three axes takes MAX or AVE, and has one top.")
        self._along_frames = create_method(options.PoolMethod.Name(options.pool), self.training)
        self._pooled_frames, self._pooled_frame_grads = Tensor(), Tensor()
        self._kernel = self._per_axis("kernel_size", "kernel")
        self._stride, self._pad = self._per_axis("stride", "stride"), self._per_axis("pad", "pad")
        require_range("stride", self._stride, 1)
        if options.pool == options.STOCHASTIC and any(self._pad):
            raise DefinitionError(f"pad is {self._pad}, but STOCHASTIC pooling takes none.")
        if options.global_pooling:
            if any(self._kernel) or any(self._pad) or max(self._stride) > 1:
                raise DefinitionError("global_pooling takes no kernel size, stride or pad.")
        else:
            require_range("kernel_size", self._kernel, 1)
            if any(pad >= kernel for pad, kernel in zip(self._pad, self._kernel, strict=True)):
                raise DefinitionError(f"pad {self._pad} must be below the kernel {self._kernel}.")

    def _per_axis(self, name: str, stem: str) -> Shape:
        """An option given once, once for each of three axes, or as STEM_h and STEM_w."""
        options, pair = self._options, (f"{stem}_h", f"{stem}_w")
        listed = tuple(getattr(options, f"{name}s"))
        is_named = bool(listed) or options.HasField(name)
        if any(map(options.HasField, pair)):
            if self._rank == 3:
                raise DefinitionError(f"{' and '.join(pair)} are for two axes. Give {name}.")
            if is_named or not all(map(options.HasField, pair)):
                raise DefinitionError(f"give either {name}, or both {' and '.join(pair)}.")
            return tuple(getattr(options, field) for field in pair)
        if listed and (len(listed), self._rank) != (3, 3):
            other = "once for each of the three" if self._rank == 3 else f"as {' and '.join(pair)}"
            raise DefinitionError(
                f"{name} is given {len(listed)} times, and it pools over {self._rank} axes. "
                f"Give it once, or {other}."
            )
        return listed or (getattr(options, name),) * self._rank

    @property
    def windows(self) -> geometry.Pooling:
        """Those over each image, or each frame of a clip."""
        return self._method.windows

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = image_shape(bottoms[0]) if self._rank == 2 else _clip_shape(bottoms[0])
        kernel = shape[2:] if self._options.global_pooling else self._kernel
        stride, pad = self._stride, self._pad
        size = _pooled_size(shape, kernel, stride, pad, self.rounds_down)
        planes, area = prod(shape[:-2]), prod(size[-2:])
        self._method.reshape(_windows(planes, shape, size, kernel, stride, pad))
        # These windows see a clip as an image with a row for each pooled frame.
        self.frame_windows: geometry.Pooling | None = None
        if self._rank == 3 and (kernel[0], stride[0]) != (1, 1):
            rows = (shape[2], area), (size[0], area), (kernel[0], 1), (stride[0], 1), (pad[0], 0)
            self.frame_windows = _windows(prod(shape[:2]), *rows)
            self._along_frames.reshape(self.frame_windows)
            self._pooled_frames.reshape(self._method.out_shape)
            self._pooled_frame_grads.reshape(self._method.out_shape)
        for top in tops:
            top.reshape(*shape[:2], *size)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        method, x = self._method, bottoms[0].values
        y, *masks = (top.values.overwrite() for top in tops)
        keep = self.runs_backward or bool(masks)
        if self.frame_windows:
            _forward(ops, method, x, self._pooled_frames.overwrite(), keep)
            method, x = self._along_frames, self._pooled_frames
        _forward(ops, method, x, y, keep)
        if masks and isinstance(method, Maximum):
            ops.map(stored_integer, method.argmax.read(), out=masks[0].reshape(*method.out_shape))

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if not propagate_down[0]:
            return
        dy = tops[0].grads.read()
        if self.frame_windows:
            _backward(ops, self._along_frames, self._pooled_frames, dy, self._pooled_frame_grads)
            dy = self._pooled_frame_grads.read()
        _backward(ops, self._method, bottoms[0].values, dy, bottoms[0].grads)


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
            size = _pooled_size(shape, kernel, kernel, pad, rounds_down=False)
            level.reshape(_windows(images * channels, shape, size, kernel, kernel, pad))
            self._lengths.append(channels * prod(level.out_shape[1:]))
        # Caffe does not flatten a lone level.
        tops[0].reshape(images, sum(self._lengths), *(1, 1) * (len(self._levels) == 1))
        self._pooled.reshape((images * max(self._lengths),))
        self._level_grads.reshape(shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        for level, pooled, part in self._parts(tops[0].values.overwrite()):
            _forward(ops, level, bottoms[0].values, pooled, keep=self.runs_backward)
            ops.map(identity, pooled, out=part)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if not propagate_down[0]:
            return
        dx = bottoms[0].grads
        for number, (level, pooled, part) in enumerate(self._parts(tops[0].grads.read())):
            ops.map(identity, part, out=pooled)
            _backward(ops, level, bottoms[0].values, pooled, self._level_grads if number else dx)
            if number:
                ops.map(total, dx.read(), self._level_grads.read(), out=dx.modify())

    def _parts(self, top: Array) -> Iterator[tuple[Method, Array, Array]]:
        """Each level, with contiguous room for its outputs, and their columns in the top."""
        rows, start = top.reshape(*top.shape[:2]), 0
        for level, length in zip(self._levels, self._lengths, strict=True):
            part = rows[:, start : start + length]
            yield level, self._pooled.overwrite()[: part.size].reshape(*part.shape), part
            start += length


def image_shape(bottom: Blob) -> Shape:
    """The shape of a bottom that must be a batch of images."""
    if len(bottom.shape) != 4 or 0 in bottom.shape[2:]:
        raise ShapeError(
            f"it needs (num, channels, height, width) with some pixels, but the bottom is "
            f"{bottom.shape}."
        )
    return bottom.shape


def _clip_shape(bottom: Blob) -> Shape:
    if len(bottom.shape) != 5 or 0 in bottom.shape[2:]:
        raise ShapeError(
            f"it needs (num, channels, frames, height, width) with some pixels, but the bottom is "
            f"{bottom.shape}."
        )
    return bottom.shape


def _forward(ops: Ops, method: Method, x: Tensor, y: Array, keep: bool) -> None:
    method.forward(ops, x.read().reshape(*method.in_shape), y.reshape(*method.out_shape), keep)


def _backward(ops: Ops, method: Method, values: Tensor, dy: Array, out: Tensor) -> None:
    x, dx = (array.reshape(*method.in_shape) for array in (values.read(), out.overwrite()))
    method.backward(ops, x, dy.reshape(*method.out_shape), dx)


def _windows(planes: int, *sizes: Shape) -> geometry.Pooling:
    """Over the last two axes of the bottom, the top, the kernel, the stride and the pad."""
    return geometry.Pooling(planes, *(n for size in sizes for n in size[-2:]))


def _pooled_size(
    shape: Shape, kernel: Shape, stride: Shape, pad: Shape, rounds_down: bool
) -> Shape:
    def count(axis: int) -> int:
        size, step = shape[2 + axis], stride[axis]
        slack = size + 2 * pad[axis] - kernel[axis]
        last = slack // step if rounds_down else ceil_div(slack, step)
        # Caffe drops a window that starts past the image, but only if either axis is padded. The
        # forks that pool over three axes ask that of each axis alone.
        is_padded = any(pad) if len(pad) == 2 else pad[axis]
        return last if is_padded and last * step >= size + pad[axis] else last + 1

    counts = tuple(map(count, range(len(kernel))))
    if min(counts) < 1:
        raise ShapeError(f"its kernel {kernel} does not fit a bottom of shape {shape}.")
    return counts
