"""Where each rank of a run stands in its data, its random streams and its smoothed loss.

A solver state holds these positions as its `RankMark`s, so that a run resumes exactly.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from caffe_facade.layer_types.base import LayerMark
from caffe_facade.net.executor import Executor
from caffe_facade.proto.caffe_pb2 import SolverState
from caffe_facade.solvers.losses import LossWindow
from caffe_facade.solvers.strategy import Strategy

RankMark = SolverState.RankMark
NetMark = SolverState.NetMark


def net_position(net: Executor) -> NetMark:
    net.follow_seed()
    position = NetMark()
    for layer in (node.layer for node in net.graph.nodes if node.layer.has_state):
        layer.save_state(position.layer.add(name=layer.spec.name, type=layer.type))
    return position


def restore_net_position(net: Executor, position: NetMark) -> None:
    """Layers are matched by name and type. Those that `position` lacks stay where they are."""
    net.follow_seed()  # Or the next pass would do so, and undo this.
    saved: defaultdict[tuple[str, str], deque[LayerMark]] = defaultdict(deque)
    for layer_state in position.layer:
        saved[layer_state.name, layer_state.type].append(layer_state)
    for node in net.graph.nodes:
        if node.layer.has_state and (candidates := saved[node.name, node.layer.type]):
            node.layer.load_state(candidates.popleft())


class Positions:
    """All ranks make each call."""

    def __init__(self, net: Executor, test_nets: Sequence[Executor], losses: LossWindow) -> None:
        self._net, self._test_nets, self._losses = net, test_nets, losses
        # Each holds one iteration at most, and so lapses when training goes on.
        self._before_test: dict[int, list[NetMark]] = {}
        self._restored: dict[int, list[bytes]] = {}

    def note_test(self, iteration: int, strategy: Strategy) -> None:
        """The loop is about to test. A run resumed at this iteration will do so again."""
        self._before_test = {iteration: self._test_positions(strategy)}

    def gather(self, iteration: int, strategy: Strategy) -> list[RankMark]:
        tests = self._before_test.get(iteration) or self._test_positions(strategy)
        losses, batches = self._losses.contents()
        own = RankMark(net=[net_position(self._net), *tests], loss=losses, loss_batches=batches)
        return [
            RankMark.FromString(position) for position in strategy.gather(own.SerializeToString())
        ]

    def resume(self, iteration: int, positions: Sequence[RankMark], strategy: Strategy) -> None:
        self._before_test = {}
        self._restored = {iteration: [position.SerializeToString() for position in positions]}
        self.resume_again(iteration, strategy)

    def resume_again(self, iteration: int, strategy: Strategy) -> None:
        """From the positions that rank 0 has restored, unless it has trained since."""
        ranks = strategy.gather(self._restored.get(iteration, []))
        if not (positions := ranks[0]):
            return
        has_same_ranks = len(positions) == len(ranks)
        own = RankMark.FromString(positions[strategy.rank if has_same_ranks else 0])
        self._losses.resume(own.loss, own.loss_batches)
        if (
            not has_same_ranks
        ):  # Workers read training data in step, but the rest is each one's own.
            del own.net[1:]
            for layer in (layer for net in own.net for layer in net.layer):
                del layer.carried[:]
        for net, position in zip([self._net, *self._test_nets], own.net, strict=False):
            restore_net_position(net, position)
        for index, position in enumerate(own.net[1:]):
            strategy.dealt_batches[index] = position.dealt_batches

    def _test_positions(self, strategy: Strategy) -> list[NetMark]:
        positions = [net_position(net) for net in self._test_nets]
        for index, position in enumerate(positions):
            position.dealt_batches = strategy.dealt_batches[index]
        return positions
