"""Builds the train and test nets that a solver definition names, with their starting weights."""

from collections.abc import Sequence

from caffe_facade.engine.plan_cache import DeviceContext
from caffe_facade.errors import CaffeError, DefinitionError, located
from caffe_facade.formats.definitions import read_net, upgrade_net
from caffe_facade.net.net import Net, executor_of, net_from
from caffe_facade.net.weights import load_weight_files
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState, SolverParameter
from caffe_facade.solvers import paths
from caffe_facade.util import glog

_TRAIN_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_Origin = tuple[str, str | NetParameter]  # A field's name, and the path or definition in it.


def build_nets(options: SolverParameter, solver_file: str) -> tuple[Net, list[Net]]:
    given = [name for name in _TRAIN_FIELDS if options.HasField(name)]
    if len(given) != 1:
        raise DefinitionError(
            f"it needs exactly one of {', '.join(_TRAIN_FIELDS)}, "
            f"but has {' and '.join(given) or 'none'}."
        )
    train = given[0], getattr(options, given[0])
    tests = _test_origins(options, train)
    context = DeviceContext()
    glog.info(f"Creating training net from {_describe(train)}")
    net = _build(train, NetState(phase=TRAIN), options.train_state, context, solver_file)
    test_nets = []
    for index, origin in enumerate(tests):
        glog.info(f"Creating test net (#{index}) specified by {_describe(origin)}")
        state = options.test_state[index] if options.test_state else NetState()
        test_nets.append(_build(origin, NetState(phase=TEST), state, context, solver_file))
    return net, test_nets


def _test_origins(options: SolverParameter, train: _Origin) -> list[_Origin]:
    origins: list[_Origin] = [("test_net_param", net) for net in options.test_net_param]
    origins += [("test_net", path) for path in options.test_net]
    if train[0] in ("net", "net_param"):  # It serves for each test_iter that is left over.
        origins += [train] * (len(options.test_iter) - len(origins))
    if len(options.test_iter) != len(origins):
        raise DefinitionError(
            f"it has {len(options.test_iter)} test_iter values for {len(origins)} test nets."
        )
    if len(options.test_state) not in (0, len(origins)):
        raise DefinitionError(
            f"it has {len(options.test_state)} test_state entries for {len(origins)} test nets."
        )
    if origins and options.test_interval < 1:
        raise DefinitionError("it has test nets, so it needs a positive test_interval.")
    return origins


def _describe(origin: _Origin) -> str:
    field, content = origin
    return f"{field} file: {content}" if isinstance(content, str) else field


def _build(
    origin: _Origin, state: NetState, overrides: NetState, context: DeviceContext, solver_file: str
) -> Net:
    source, content = origin
    if isinstance(content, str):
        source = paths.find(content, solver_file)
        definition = read_net(source)
    else:
        definition = NetParameter()
        definition.CopyFrom(content)
        with located(source):
            upgrade_net(definition)
    paths.find_inputs(definition, solver_file)
    state.MergeFrom(definition.state)
    state.MergeFrom(overrides)
    definition.state.CopyFrom(state)
    return net_from(definition, source, context)


def load_starting_weights(nets: Sequence[Net], paths: Sequence[str]) -> None:
    """`nets` are the training net, and then the test nets."""
    for path in paths:
        glog.info(f"Finetuning from {path}")
    if paths:
        load_weight_files([executor_of(net).graph for net in nets], paths)


def reload_untrained_layers(net: Net, test_nets: Sequence[Net], paths: Sequence[str]) -> None:
    """Before resuming, as no snapshot holds the weights that only a test net has."""
    if any(name not in net.params for test_net in test_nets for name in test_net.params):
        try:
            load_starting_weights([net, *test_nets], paths)
        except CaffeError as error:  # Training itself does not need them.
            glog.warning(f"The layers that only a test net has will start afresh. {error}")
