"""FlowNet's cost volume, which compares each patch of one image with nearby ones of another."""

from collections.abc import Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, require_range
from caffe_facade.layer_types.convolution import ZeroPad
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, identity, zero
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Array, Ops


def _scaled_product(a: Value, b: Value, factor: Value) -> Value:
    return a * b * factor


@register
class Correlation(Layer):
    """y[shift, p] is the mean, over the channels and the patch around p, of a[q] * b[q + shift].

    The top and each gradient are one sum over views with eight axes: images, channels, and then
    the rows and columns of the shifts, of a patch's taps, and of the places. The views are of
    canvases, which are planes with a margin of zeros that is wide enough for any of the three.
    """

    bottom_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.correlation_param
        if options.kernel_size % 2 == 0:
            raise DefinitionError(f"kernel_size is {options.kernel_size}, but must be odd.")
        if not options.HasField("max_displacement"):
            raise DefinitionError("it needs a max_displacement.")
        require_range("stride_1, stride_2", [options.stride_1, options.stride_2], 1)
        self._radius = options.max_displacement // options.stride_2  # In shifts, to each side.
        self._shifts, self._half_kernel = 2 * self._radius + 1, options.kernel_size // 2
        self._margin = max(options.pad, self._radius * options.stride_2 + self._half_kernel)
        # The row and the column, on a canvas, of the centre of the first output's patch.
        self._start = self._margin - options.pad + options.max_displacement + self._half_kernel
        self._paddings, self._grad_canvas = (ZeroPad(), ZeroPad()), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._shape = images, channels, height, width = image_shape(bottoms[0])
        if bottoms[1].shape != self._shape or not channels:
            shapes = [bottom.shape for bottom in bottoms]
            raise ShapeError(f"its bottoms must be alike and have channels, but are {shapes}.")
        options, size = self._options, (height, width)
        lost = 2 * (self._start - self._margin)
        self._out_size = tuple(ceil_div(n - lost, options.stride_1) for n in size)
        if min(self._out_size) < 1:
            raise ShapeError(
                f"max_displacement {options.max_displacement} and kernel_size "
                f"{options.kernel_size} do not fit bottoms of size {size} with pad {options.pad}."
            )
        tops[0].reshape(images, self._shifts**2, *self._out_size)
        self._canvas_size = tuple(n + 2 * self._margin for n in size)
        for padding in self._paddings:
            padding.reshape(images * channels, size, (self._margin,) * 2, self._canvas_size)
        self._factor = 1 / (channels * options.kernel_size**2)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        options, (a, b) = self._options, (self._canvas(ops, bottoms, n) for n in range(2))
        places = self._start, options.stride_1, self._out_size
        a, b = self._view(a, 0, 1, *places), self._view(b, options.stride_2, 1, *places)
        shape = self._shape[0], 1, self._shifts, self._shifts, 1, 1, *self._out_size
        y = tops[0].values.overwrite().reshape(*shape)
        ops.reduce(_scaled_product, a, b, self._factor, out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if not any(propagate_down):
            return
        (images, channels, *size), step = self._shape, self._options.stride_2
        dy, places = self._spread_grads(ops, tops[0].grads.read()), (self._margin, 1, tuple(size))
        # A pixel of a meets b one shift ahead. A pixel of b meets a, and dy, one shift back.
        for number, other_step, dy_step in (0, step, 0), (1, -step, -step):
            if propagate_down[number]:
                other = self._view(self._canvas(ops, bottoms, 1 - number), other_step, 0, *places)
                dx = bottoms[number].grads.overwrite().reshape(images, channels, 1, 1, 1, 1, *size)
                terms = self._view(dy, dy_step, 1, *places), other, self._factor
                ops.reduce(_scaled_product, *terms, out=dx)

    def _canvas(self, ops: Ops, bottoms: Blobs, number: int) -> Array:
        """A bottom's canvases, as (images, channels, 1, 1, rows, columns)."""
        planes = self._paddings[number].add(ops, bottoms[number].values.read())
        return planes.reshape(*self._shape[:2], 1, 1, *self._canvas_size)

    def _spread_grads(self, ops: Ops, dy: Array) -> Array:
        """Canvases (images, 1, shifts, shifts, rows, columns), with dy at its patches' centres."""
        planes, stride = dy.shape[:2], self._options.stride_1
        self._grad_canvas.reshape((*planes, *self._canvas_size))
        canvas = self._grad_canvas.overwrite()
        rows, columns = (slice(self._start, self._start + n * stride, stride) for n in dy.shape[2:])
        ops.map(zero, out=canvas)
        ops.map(identity, dy, out=canvas[:, :, rows, columns])
        shape = planes[0], 1, self._shifts, self._shifts, *self._canvas_size
        return self._grad_canvas.read().reshape(*shape)

    def _view(
        self, canvas: Array, shift_step: int, tap_step: int, start: int, stride: int, size: Shape
    ) -> Array:
        """The eight axes. The steps are the pixels by which each shift and each tap move on."""
        image, channel, shift_down, shift_across, _, _ = canvas.canonical_strides
        row, taps = self._canvas_size[1], self._options.kernel_size
        corner = start - self._radius * shift_step - self._half_kernel * tap_step
        return canvas.strided(
            (*canvas.shape[:2], self._shifts, self._shifts, taps, taps, *size),
            (
                *(image, channel, shift_down + shift_step * row, shift_across + shift_step),
                *(tap_step * row, tap_step, stride * row, stride),
            ),
            corner * (row + 1),
        )
