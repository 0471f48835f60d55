"""Builds the train and test nets that a solver definition names, with their starting weights."""

from collections.abc import Sequence
from typing import NamedTuple

from caffe_facade.engine.plan_cache import DeviceContext
from caffe_facade.errors import CaffeError, DefinitionError, located
from caffe_facade.formats.definitions import read_net, upgrade_net
from caffe_facade.net.fork_choice import choose_forks
from caffe_facade.net.net import Net, executor_of, net_from
from caffe_facade.net.weights import load_weight_files
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState, Phase, SolverParameter
from caffe_facade.solvers import paths
from caffe_facade.util import glog

TRAIN_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_Origin = tuple[str, str | NetParameter]  # A field's name, and the path or definition in it.


class NetSource(NamedTuple):
    """One of a solver's nets, as the solver names it."""

    field: str
    content: str | NetParameter  # A path, or the definition itself.
    phase: int
    overrides: NetState

    def __str__(self) -> str:
        return f"{self.field} file: {self.content}" if isinstance(self.content, str) else self.field

    def prepare(self, definition: NetParameter, solver_file: str) -> None:
        """Give the net's definition its state, and the paths at which its data is."""
        paths.find_inputs(definition, solver_file)
        state = NetState(phase=Phase.Name(self.phase))
        state.MergeFrom(definition.state)
        state.MergeFrom(self.overrides)
        definition.state.CopyFrom(state)


def net_sources(options: SolverParameter) -> list[NetSource]:
    """The training net, and then the test nets."""
    given = [name for name in TRAIN_FIELDS if options.HasField(name)]
    if len(given) != 1:
        raise DefinitionError(
            f"it needs exactly one of {', '.join(TRAIN_FIELDS)}, "
            f"but has {' and '.join(given) or 'none'}."
        )
    train = given[0], getattr(options, given[0])
    sources = [NetSource(*train, TRAIN, options.train_state)]
    for index, origin in enumerate(_test_origins(options, train)):
        state = options.test_state[index] if options.test_state else NetState()
        sources.append(NetSource(*origin, TEST, state))
    return sources


def build_nets(options: SolverParameter, solver_file: str) -> tuple[Net, list[Net]]:
    train, *tests = net_sources(options)
    context, weights = DeviceContext(), paths.weight_files(options, solver_file)
    glog.info(f"Creating training net from {train}")
    net, test_nets = _build(train, weights, context, solver_file), []
    for index, test in enumerate(tests):
        glog.info(f"Creating test net (#{index}) specified by {test}")
        test_nets.append(_build(test, weights, context, solver_file))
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


def _build(net: NetSource, weights: Sequence[str], context: DeviceContext, solver_file: str) -> Net:
    if isinstance(net.content, str):
        source = paths.find(net.content, solver_file)
        definition = read_net(source)
    else:
        source, definition = net.field, NetParameter()
        definition.CopyFrom(net.content)
        with located(source):
            upgrade_net(definition)
    net.prepare(definition, solver_file)
    choose_forks(definition, weights)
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
