"""The methods of convolution. The choice never depends on a timing, so that runs repeat.

Each has `forward`, `input_grad` and `weight_grad`. Images are channels last, and filters and their
gradients in Caffe's order.
"""

from caffe_facade.backends.cpu.convolutions.depthwise import Depthwise
from caffe_facade.backends.cpu.convolutions.direct import Direct
from caffe_facade.backends.cpu.convolutions.winograd import Winograd, choose_tiles
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.ops.geometry import Convolution

Method = Direct | Depthwise | Winograd


def choose_method(
    program: ProgramBuilder, shape: Convolution, is_bf16: bool, is_forward: bool
) -> Method:
    if shape.is_depthwise:
        return Depthwise(program, shape)
    # bf16 doubles the speed of the direct forward pass, but hardly that of its gradients.
    # Winograd's transforms would magnify the rounding, so it stays float32.
    direct_speed = 2 if is_bf16 and is_forward else 1
    if not shape.direct and (axes := choose_tiles(shape, direct_speed)):
        return Winograd(program, shape, axes)
    return Direct(program, shape, is_bf16)
