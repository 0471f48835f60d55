"""A 1x1 convolution is a matrix product for each image, on the blobs as they lie."""

from math import prod

from caffe_facade.backends.cpu.convolutions.direct import grid_offsets
from caffe_facade.backends.cpu.gemm import Factor, Product, launch_turn
from caffe_facade.backends.cpu.kernels.epilogue import NO_EPILOGUE, EpilogueWords
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.resampling import sample
from caffe_facade.backends.cpu.program import ProgramBuilder, Weights
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.loops import ceil_div

_SAMPLED_PIXELS = 16384


class Pointwise:
    def __init__(self, program: ProgramBuilder, shape: Convolution) -> None:
        self._program, self._shape = program, shape
        self._inputs, self._outputs = shape.in_channels, shape.out_channels
        self._pixels = prod(shape.out_size)
        is_strided = shape.out_size != shape.in_size
        self._dense_floats = shape.images * self._inputs * self._pixels * is_strided

    @staticmethod
    def suits(shape: Convolution) -> bool:
        is_plain = prod(shape.kernel) == shape.groups == 1 and not any(shape.pad)
        return is_plain and prod(shape.out_size) >= 2 * LANES  # Pixels fill the lanes.

    def forward(self, x: int, weights: Weights, epilogue_words: EpilogueWords, y: int) -> None:
        if self._dense_floats:
            x = self._sample(x, self._program.workspace(self._dense_floats))
        self._apply(weights.address, x, self._inputs, self._outputs, y, epilogue_words)

    def input_grad(self, dy: int, weights: int, dx: int) -> None:
        turned, dense = self._program.workspaces(self._outputs * self._inputs, self._dense_floats)
        launch_turn(self._program, weights, self._outputs, self._inputs, turned)
        self._apply(turned, dy, self._outputs, self._inputs, dense if self._dense_floats else dx)
        if self._dense_floats:
            self._sample(dx, dense, is_backward=True)

    def weight_grad(self, x: int, dy: int, out: int, adds: bool) -> None:
        pixels = self._pixels
        product = Product(self._outputs, self._inputs, pixels, segments=self._shape.images)
        spare, dense = self._program.workspaces(product.workspace, self._dense_floats)
        if self._dense_floats:
            x = self._sample(x, dense)
        left = Factor(dy, pixels, 1, self._outputs * pixels)
        right = Factor(x, pixels, 1, self._inputs * pixels)
        product.launch(self._program, left, right, out, adds, spare=spare)

    def _apply(
        self,
        matrix: int,
        x: int,
        inputs: int,
        outputs: int,
        y: int,
        epilogue_words: EpilogueWords = NO_EPILOGUE,
    ) -> None:
        product = Product(outputs, self._pixels, inputs, self._shape.images)
        right = Factor(x, 1, self._pixels, item_step=inputs * self._pixels)
        product.launch(self._program, Factor(matrix, inputs, 1), right, y, False, epilogue_words)

    def _sample(self, whole: int, dense: int, is_backward: bool = False) -> int:
        shape, program = self._shape, self._program
        steps = [s * prod(shape.in_size[axis + 1 :]) for axis, s in enumerate(shape.stride)]
        planes, share = shape.images * self._inputs, ceil_div(_SAMPLED_PIXELS, prod(shape.in_size))
        program.launch(
            sample.address,
            ceil_div(planes, share),
            *(whole, dense, program.table(grid_offsets(shape.out_size, steps))),
            *(planes, share, prod(shape.in_size), self._pixels, is_backward),
        )
        return dense
