"""Max and average pooling."""

from collections.abc import Sequence

from caffe_facade.backends import geometry
from caffe_facade.backends.formula import stored_integer
from caffe_facade.backends.protocol import Ops
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, require_range
from caffe_facade.layer_types.registry import register
from caffe_facade.proto.caffe_pb2 import PoolingParameter

Pair = tuple[int, int]


@register
class Pooling(Layer):
    """A second top, for MAX only, gets each maximum's position: row * width + column."""

    top_counts = (1, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.pooling_param
        if options.pool == options.STOCHASTIC:
            raise DefinitionError("this version has MAX and AVE pooling, but not STOCHASTIC.")
        self._is_max = options.pool == options.MAX
        if len(tops) > 1 and not self._is_max:
            raise DefinitionError("only MAX pooling can have a second top.")
        self._kernel = _pair(options, "kernel_size", "kernel")
        self._stride, self._pad = _pair(options, "stride", "stride"), _pair(options, "pad", "pad")
        self._argmax = Tensor()
        require_range("stride", self._stride, 1)
        if options.global_pooling:
            if (self._kernel, self._stride, self._pad) != ((0, 0), (1, 1), (0, 0)):
                raise DefinitionError("global_pooling takes no kernel size, stride or pad.")
        else:
            require_range("kernel_size", self._kernel, 1)
            if any(pad >= kernel for pad, kernel in zip(self._pad, self._kernel, strict=True)):
                raise DefinitionError(f"pad {self._pad} must be below the kernel {self._kernel}.")

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].shape
        if len(shape) != 4:
            raise ShapeError(f"it needs (num, channels, height, width), but the bottom is {shape}.")
        images, channels, height, width = shape
        kernel = (height, width) if self._options.global_pooling else self._kernel
        out_height, out_width = map(self._pooled, shape[2:], kernel, self._stride, self._pad)
        if min(height, width, out_height, out_width) < 1:
            raise ShapeError(f"its kernel {kernel} does not fit a bottom of shape {shape}.")
        self._shape = geometry.Pooling(
            images * channels,
            height,
            width,
            out_height,
            out_width,
            *kernel,
            *self._stride,
            *self._pad,
        )
        for top in tops:
            top.reshape(images, channels, out_height, out_width)
        self._argmax.reshape(tops[0].shape)

    def _pooled(self, size: int, kernel: int, stride: int, pad: int) -> int:
        slack = size + 2 * pad - kernel
        rounds_down = self._options.round_mode == self._options.FLOOR
        count = (slack if rounds_down else slack + stride - 1) // stride + 1
        # Caffe drops a window that starts past the image, but only if either axis is padded.
        return count - 1 if any(self._pad) and (count - 1) * stride >= size + pad else count

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, y = bottoms[0].values.read(), tops[0].values.overwrite()
        if not self._is_max:
            ops.average_pool(self._shape, x, out=y)
            return
        ops.max_pool(self._shape, x, out=y, argmax=self._argmax.overwrite())
        if len(tops) > 1:
            ops.map(stored_integer, self._argmax.read(), out=tops[1].values.overwrite())

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        if not wanted[0]:
            return
        dy, dx = tops[0].grads.read(), bottoms[0].grads.overwrite()
        if self._is_max:
            ops.max_pool_grad(self._shape, dy, self._argmax.read(), out=dx)
        else:
            ops.average_pool_grad(self._shape, dy, out=dx)


def _pair(options: PoolingParameter, name: str, stem: str) -> Pair:
    """An option given once for both axes, or as STEM_h and STEM_w."""
    given = [options.HasField(field) for field in (name, f"{stem}_h", f"{stem}_w")]
    if not any(given[1:]):
        return getattr(options, name), getattr(options, name)
    if given != [False, True, True]:
        raise DefinitionError(f"give either {name}, or both {stem}_h and {stem}_w.")
    return getattr(options, f"{stem}_h"), getattr(options, f"{stem}_w")
