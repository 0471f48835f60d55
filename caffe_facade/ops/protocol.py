"""What a back end provides.

Ops do not run when called. They are recorded into a `Program`, with sizes and addresses fixed,
which can then be run any number of times.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from caffe_facade.ops.array import Access as Access
from caffe_facade.ops.array import Array as Array
from caffe_facade.ops.array import DType
from caffe_facade.ops.formula import Formula
from caffe_facade.ops.geometry import Convolution, Lrn, Pooling, Regions, Shape, Taps

HostArray = NDArray[np.float32]
FLOAT_BYTES = 4
Operand = Array | float
Resolver = Callable[[Array], int]
Program = Callable[[], None]


class Row(NamedTuple):
    """The arguments of one of the calls that `Ops.map_each` stands for."""

    inputs: Sequence[Operand]
    outputs: Sequence[Array]


class Stage(NamedTuple):
    """The arguments of a `map`, or with `sums` of a `reduce`."""

    formula: Formula
    inputs: Sequence[Operand]
    outputs: Sequence[Array]
    sums: bool = False
    accumulate: bool = False

    @classmethod
    def of(
        cls, formula: Formula, inputs: Sequence[Operand], out: Array | Sequence[Array], **how: bool
    ) -> Stage:
        return cls(formula, inputs, [out] if isinstance(out, Array) else out, **how)

    @property
    def arrays(self) -> list[Array]:
        return [x for x in (*self.inputs, *self.outputs) if isinstance(x, Array)]

    def viewed(self, view: Callable[[Array], Array]) -> Stage:
        inputs = [view(x) if isinstance(x, Array) else x for x in self.inputs]
        return self._replace(inputs=inputs, outputs=list(map(view, self.outputs)))

    def broadcast(self) -> Stage:
        """With all its arrays in one shape. The next two need that."""
        shape = np.broadcast_shapes(*(array.shape for array in self.arrays))
        return self.viewed(lambda array: array.broadcast_to(shape))

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    def reshaped(self, shape: Shape) -> Stage | None:
        """The same elements in the same order under another shape, if strides can express that."""
        if shape == self.shape:
            return self
        views = {id(array): view for array in self.arrays if (view := array.viewed_as(shape))}
        if not all(id(array) in views for array in self.arrays):
            return None
        return self.viewed(lambda array: views[id(array)])


class Epilogue(NamedTuple):
    """What a convolution goes on to do: y * gain + bias for each channel, and then a ReLU."""

    bias: Array | None = None
    gain: Array | None = None
    slope: float | None = None  # Of the ReLU's negative side, or None for no ReLU.


class FaultSite(NamedTuple):
    """Where a kernel reports a bad index.

    `status` holds (code, value, limit). The first fault since `code` was zero fills all three.
    """

    status: Array
    code: int


class ForkOps(Protocol):
    """The ops that only the layers of forks need."""

    def resample(self, taps: Taps, x: Array, *, out: Array) -> None:
        """Along the middle one of three axes."""

    def unpool(self, x: Array, mask: Array, *, out: Array) -> None:
        """out[i, mask[i, j]] = x[i, j] if that is in range, and 0 elsewhere. The last j wins."""

    def unpool_grad(self, dy: Array, mask: Array, *, out: Array) -> None:
        """out[i, j] = dy[i, mask[i, j]], or 0 if that is out of range."""

    def roi_bins(
        self,
        shape: Regions,
        rois: Array,
        scale: float,
        rounds_first: bool,
        fault: FaultSite,
        *,
        out: Array,
    ) -> None:
        """Each box's bins: its image, then (start, stop) for each row, then for each column.

        Corners are scaled and rounded, in either order. All bins are empty if a corner is not
        finite, or if the image is out of range, which is also a fault.
        """

    def roi_max_pool(
        self, shape: Regions, x: Array, bins: Array, *, out: Array, argmax: Array | None
    ) -> None:
        """`argmax` gets the first maximum's position in its plane, or -1 for none."""

    def roi_max_pool_grad(
        self, shape: Regions, dy: Array, bins: Array, argmax: Array, *, out: Array
    ) -> None: ...

    def roi_average_pool(self, shape: Regions, x: Array, bins: Array, *, out: Array) -> None:
        """out[box, c] is the mean of channel c in one bin. Channels take the bins in turn."""

    def roi_average_pool_grad(
        self, shape: Regions, dy: Array, bins: Array, *, out: Array
    ) -> None: ...


class Ops(ForkOps, Protocol):
    """Records one program. Ops write into memory that the caller owns."""

    def map(self, formula: Formula, *inputs: Operand, out: Array | Sequence[Array]) -> None:
        """out = formula(*inputs), with NumPy's broadcasting. An output may be an input."""

    def map_each(self, formula: Formula, rows: Sequence[Row]) -> None:
        """`map` for many rows at once. Arrays have their row's shape, or one element."""

    def reduce(
        self,
        formula: Formula,
        *inputs: Operand,
        out: Array | Sequence[Array],
        accumulate: bool = False,
    ) -> None:
        """Sum formula(*inputs) over the axes along which `out` would have to be broadcast."""

    def by_channel(self, stages: Sequence[Stage]) -> None:
        """The stages in turn. No channel depends on another, so each may run ahead.

        Each has its arrays broadcast to (images, channels, pixels), or to (1, channels, 1).
        """

    def gemm(
        self,
        a: Array,
        b: Array,
        *,
        out: Array,
        transpose_a: bool = False,
        transpose_b: bool = False,
        accumulate: bool = False,
        direct: bool = False,
    ) -> None:
        """The product of two matrices. With `direct`, a CPU sums a row alike among any others."""

    def convolve(
        self, shape: Convolution, x: Array, weights: Array, epilogue: Epilogue, *, out: Array
    ) -> None: ...

    def convolve_input_grad(
        self, shape: Convolution, dy: Array, weights: Array, *, out: Array
    ) -> None: ...

    def convolve_weight_grad(
        self, shape: Convolution, x: Array, dy: Array, *, out: Array, accumulate: bool
    ) -> None: ...

    def max_pool(self, shape: Pooling, x: Array, *, out: Array, argmax: Array | None) -> None:
        """`argmax` gets int32 bits: the first maximum's position in its plane, or -1 for none."""

    def max_pool_grad(self, shape: Pooling, dy: Array, argmax: Array, *, out: Array) -> None: ...

    def average_pool(self, shape: Pooling, x: Array, *, out: Array) -> None:
        """Divides by an area that includes the padding, but not the overhang beyond it."""

    def average_pool_grad(self, shape: Pooling, dy: Array, *, out: Array) -> None: ...

    def sample_pool(
        self, shape: Pooling, x: Array, chances: Array, *, out: Array, argmax: Array
    ) -> None:
        """Pick the element at which a window's running sum reaches `chances` times its total.

        `argmax` is as `max_pool`'s. If there is no such element, `out` gets 0.
        """

    def lrn(self, lrn: Lrn, x: Array, *, out: Array) -> None:
        """Normalise along the middle one of three axes."""

    def lrn_grad(self, lrn: Lrn, x: Array, y: Array, dy: Array, *, out: Array) -> None: ...

    def softmax(self, x: Array, *, out: Array) -> None:
        """Along the middle one of three axes. `out` may be `x`."""

    def gather_labels(
        self,
        x: Array,
        labels: Array,
        ignore: int | None,
        fault: FaultSite,
        *,
        out: Array,
        classes: Array,
    ) -> None:
        """out[i, j] = x[i, labels[i, j], j], and `classes` gets the labels as whole numbers.

        An ignored label gives 0 and class -1. So does one out of range, which is also a fault.
        """

    def gather(self, table: Array, indices: Array, *, out: Array) -> None:
        """out[i] = table[indices[i]], for matrices. An index out of range gives zeros."""

    def check_indices(self, indices: Array, count: int, fault: FaultSite) -> None:
        """Any that does not truncate to a number from 0 to `count` - 1 is a fault."""

    def scatter_add(self, terms: Array, indices: Array, *, out: Array) -> None:
        """out[indices[i]] += terms[i], in the order of i. An index out of range adds nothing."""

    def top_k(self, x: Array, *, out: Array, argmax: Array) -> None:
        """The greatest values along the middle one of three axes, in order, and their indices.

        As many are taken as `out` has room for. A tie goes to the last, and NaN counts as infinity.
        """

    def uniform(self, state: Array, *, out: Array) -> None:
        """Draw from [0, 1) by Philox4x32-10, the same numbers on every back end.

        `state` holds uint32 bits: two words of key, then a 64-bit count of draws, which advances.
        """

    def finish(self) -> Program: ...


class Engine(Protocol):
    """The workspace and library handles of one net or solver. Its programs run one at a time."""

    def record(self, resolve: Resolver) -> Ops: ...


class DeviceMemory(Protocol):
    """Floats on a GPU. Every transfer is ordered with the device's programs."""

    starts_as_zeros: bool

    @property
    def address(self) -> int: ...

    def upload(self, values: HostArray) -> None:
        """Overwrite the first elements, and wait."""

    def feed(self, values: HostArray) -> None:
        """As `upload`, for repeated use: goes through pinned memory, and does not wait."""

    def stage(self, values: HostArray) -> None:
        """Upload them beside the running work, for a `feed` of this very array, unchanged."""

    def download(self, out: HostArray) -> None: ...

    def fill(self, value: float) -> None: ...


class Preferences(NamedTuple):
    """What a device wants of the passes over a list of ops."""

    channels_last: DType | None  # The type of the activations, if they are to lie so.
    # The CPU's kernels take any convolution or pooling, pack the filters themselves, and go on to
    # compute any map. cuDNN and the GPU's kernels need the passes to work within their limits.
    has_general_kernels: bool = False
    # Of products, to bf16. No pass asks, but it keeps the two precisions' plans apart in the cache.
    rounds_factors: bool = False


class Device(Protocol):
    is_host: ClassVar[bool]

    def preferences(self) -> Preferences:
        """For the present precision."""

    def allocate(self, count: int) -> DeviceMemory:
        """Never asked of the host, which computes on the arrays that Python sees."""

    def new_engine(self) -> Engine: ...

    def synchronize(self) -> None:
        """Wait for all work that has been started."""
