"""Net and solver files, brought to their current form."""

import os

from caffe_facade.errors import DefinitionError, WeightsError, located
from caffe_facade.formats.files import AnyPath, read_binary_message, read_text_message
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter

_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


def read_net(path: AnyPath) -> NetParameter:
    net = read_text_message(path, NetParameter)
    with located(os.fsdecode(path)):
        upgrade_net(net)
    return net


def read_weights(path: AnyPath) -> NetParameter:
    net = read_binary_message(path, NetParameter, "a caffemodel", WeightsError)
    with located(os.fsdecode(path)):
        _refuse_old_layers(net)
        if not net.layer:
            raise WeightsError("it holds no layers, so it is not a caffemodel.")
    return net


def read_solver(path: AnyPath) -> SolverParameter:
    solver = read_text_message(path, SolverParameter)
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise DefinitionError(f"{os.fsdecode(path)}: give type or solver_type, not both.")
        solver.type = _SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")
    return solver


def upgrade_net(net: NetParameter) -> None:
    """Replace the `input` fields by an Input layer."""
    _refuse_old_layers(net)
    if not net.input:
        return
    dims = net.input_dim
    shapes = [list(shape.dim) for shape in net.input_shape]
    shapes = shapes or [dims[start : start + 4] for start in range(0, len(dims), 4)]
    if len(dims) % 4 or len(shapes) not in (0, 1, len(net.input)):
        raise DefinitionError("each `input` needs one input_shape, or four input_dim values.")
    if shapes:
        layer = LayerParameter(name="input", type="Input", top=net.input)
        for shape in shapes:
            layer.input_param.shape.add(dim=shape)
        net.layer.insert(0, layer)
    for field in ("input", "input_shape", "input_dim"):
        net.ClearField(field)


def _refuse_old_layers(net: NetParameter) -> None:
    if net.layers:
        raise DefinitionError(
            "it has `layers` entries, a format older than 2015 that this version cannot read. "
            "Convert it with BVLC Caffe's upgrade_net_proto_text or upgrade_net_proto_binary."
        )
