"""The methods of convolution. The choice depends on the shape alone, so that runs repeat.

Each has `forward`, `input_grad` and `weight_grad`. Images are channels last, and filters and their
gradients in Caffe's order.
"""

from caffe_facade.backends.cpu.convolutions.depthwise import Depthwise
from caffe_facade.backends.cpu.convolutions.direct import Direct
from caffe_facade.backends.cpu.convolutions.winograd import Winograd, choose_tiles
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.ops.geometry import Convolution

Method = Direct | Depthwise | Winograd


def choose_method(program: ProgramBuilder, shape: Convolution, is_bf16: bool) -> Method:
    if shape.is_depthwise:
        return Depthwise(program, shape)
    if not shape.direct and (axes := choose_tiles(shape, is_bf16)):
        return Winograd(program, shape, axes)
    return Direct(program, shape, is_bf16)
