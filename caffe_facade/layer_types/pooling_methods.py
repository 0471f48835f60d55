"""The ways to pool one set of windows, which Pooling and SPP share."""

from abc import ABC, abstractmethod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.layer_types.device_rng import DeviceRng
from caffe_facade.ops.formula import Value, identity, quotient, square, where
from caffe_facade.ops.geometry import Pooling
from caffe_facade.ops.protocol import Array, Ops


class Method(ABC):
    """The arrays that it is given are contiguous, with the shapes `in_shape` and `out_shape`."""

    streams: tuple[DeviceRng, ...] = ()

    def reshape(self, windows: Pooling) -> None:
        self.windows = windows
        self.in_shape = windows.planes, windows.height, windows.width
        self.out_shape = windows.planes, windows.out_height, windows.out_width

    @abstractmethod
    def forward(self, ops: Ops, x: Array, y: Array, keep: bool) -> None:
        """`keep` says whether `backward`, or the caller, needs to know what it chose."""

    @abstractmethod
    def backward(self, ops: Ops, x: Array, dy: Array, dx: Array) -> None: ...


class Average(Method):
    def forward(self, ops: Ops, x: Array, y: Array, keep: bool) -> None:
        if area := self._whole_area:
            ops.reduce(identity, x, out=y)
            ops.map(quotient, y, area, out=y)
        else:
            ops.average_pool(self.windows, x, out=y)

    def backward(self, ops: Ops, x: Array, dy: Array, dx: Array) -> None:
        if area := self._whole_area:
            ops.map(quotient, dy, area, out=dx)
        else:
            ops.average_pool_grad(self.windows, dy, out=dx)

    @property
    def _whole_area(self) -> int:
        """The size of a plane if that is the only window, and else 0."""
        windows, (_, height, width) = self.windows, self.in_shape
        kernel = windows.kernel_height, windows.kernel_width
        is_whole = kernel == (height, width) and not (windows.pad_height or windows.pad_width)
        return height * width * is_whole


class Choice(Method):
    """Passes on one element of each window, and keeps its place."""

    def __init__(self) -> None:
        self.argmax = Tensor()

    def reshape(self, windows: Pooling) -> None:
        super().reshape(windows)
        self.argmax.reshape(self.out_shape)

    def backward(self, ops: Ops, x: Array, dy: Array, dx: Array) -> None:
        ops.max_pool_grad(self.windows, dy, self.argmax.read(), out=dx)


class Maximum(Choice):
    def forward(self, ops: Ops, x: Array, y: Array, keep: bool) -> None:
        ops.max_pool(self.windows, x, out=y, argmax=self.argmax.overwrite() if keep else None)


class Sample(Choice):
    """Stochastic pooling in training: an element's chance is its share of the window's sum."""

    def __init__(self) -> None:
        super().__init__()
        self._chances = DeviceRng()
        self.streams = (self._chances,)

    def reshape(self, windows: Pooling) -> None:
        super().reshape(windows)
        self._chances.values.reshape(self.out_shape)

    def forward(self, ops: Ops, x: Array, y: Array, keep: bool) -> None:
        chances = self._chances.draw(ops)
        ops.sample_pool(self.windows, x, chances, out=y, argmax=self.argmax.overwrite())


def _over_mean(value: Value, mean: Value) -> Value:
    return where(mean > 0.0, value / mean, 0.0)


def _through_mean(dy: Value, mean_square: Value, mean: Value) -> Value:
    return _over_mean(-dy * (mean_square / mean), mean)


def _add_through_square(so_far: Value, x: Value, d_square: Value) -> Value:
    return so_far + 2.0 * x * d_square


class Expectation(Method):
    """Stochastic pooling in testing: what `Sample` gives on average, sum(x²) / sum(x)."""

    def __init__(self) -> None:
        self._squares, self._terms = Tensor(), Tensor()
        self._means, self._mean_squares = Tensor(), Tensor()

    def reshape(self, windows: Pooling) -> None:
        super().reshape(windows)
        self._squares.reshape(self.in_shape)
        for tensor in self._terms, self._means, self._mean_squares:
            tensor.reshape(self.out_shape)

    def forward(self, ops: Ops, x: Array, y: Array, keep: bool) -> None:
        squares = self._squares.overwrite()
        means, mean_squares = self._means.overwrite(), self._mean_squares.overwrite()
        ops.map(square, x, out=squares)
        ops.average_pool(self.windows, squares, out=mean_squares)
        ops.average_pool(self.windows, x, out=means)
        ops.map(_over_mean, mean_squares, means, out=y)

    def backward(self, ops: Ops, x: Array, dy: Array, dx: Array) -> None:
        means = self._means.read()
        terms, d_squares = self._terms.overwrite(), self._squares.overwrite()
        ops.map(_over_mean, dy, means, out=terms)
        ops.average_pool_grad(self.windows, terms, out=d_squares)
        ops.map(_through_mean, dy, self._mean_squares.read(), means, out=terms)
        ops.average_pool_grad(self.windows, terms, out=dx)
        ops.map(_add_through_square, dx, x, d_squares, out=dx)


def create_method(name: str, training: bool) -> Method:
    """`name` is one of the schema's PoolMethod."""
    methods = {"MAX": Maximum, "AVE": Average, "STOCHASTIC": Sample if training else Expectation}
    return methods[name]()
