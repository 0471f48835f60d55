"""The methods of convolution. The choice depends on the shape alone, so that runs repeat."""

from caffe_facade.backends.cpu.convolutions.depthwise import Depthwise
from caffe_facade.backends.cpu.convolutions.direct import Direct
from caffe_facade.backends.cpu.convolutions.pointwise import Pointwise
from caffe_facade.backends.cpu.convolutions.winograd import Winograd, choose_tiles
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.ops.geometry import Convolution

Method = Direct | Depthwise | Pointwise | Winograd


def choose_method(program: ProgramBuilder, shape: Convolution) -> Method:
    if not shape.images:
        return Direct(program, shape)
    if Depthwise.suits(shape):
        return Depthwise(program, shape)
    if Pointwise.suits(shape):
        return Pointwise(program, shape)
    if not shape.direct and (axes := choose_tiles(shape)):
        return Winograd(program, shape, axes)
    return Direct(program, shape)
