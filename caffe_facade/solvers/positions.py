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
    mark = NetMark()
    for layer in (node.layer for node in net.graph.nodes if node.layer.has_mark):
        layer.write_mark(mark.layer.add(name=layer.spec.name, type=layer.type))
    return mark


def restore_net_position(net: Executor, mark: NetMark) -> None:
    """Layers are matched by name and type. Those that the mark lacks stay where they are."""
    net.follow_seed()  # Or the next pass would do so, and undo this.
    saved: defaultdict[tuple[str, str], deque[LayerMark]] = defaultdict(deque)
    for layer_mark in mark.layer:
        saved[layer_mark.name, layer_mark.type].append(layer_mark)
    for node in net.graph.nodes:
        if node.layer.has_mark and (candidates := saved[node.name, node.layer.type]):
            node.layer.resume(candidates.popleft())


class Positions:
    """All ranks make each call."""

    def __init__(self, net: Executor, test_nets: Sequence[Executor], losses: LossWindow) -> None:
        self._net, self._test_nets, self._losses = net, test_nets, losses
        # Each holds one iteration at most, and so lapses when training goes on.
        self._before_test: dict[int, list[NetMark]] = {}
        self._restored: dict[int, list[bytes]] = {}

    def note_test(self, iteration: int, strategy: Strategy) -> None:
        """The loop is about to test. A run resumed at this iteration will do so again."""
        self._before_test = {iteration: self._mark_tests(strategy)}

    def gather(self, iteration: int, strategy: Strategy) -> list[RankMark]:
        tests = self._before_test.get(iteration) or self._mark_tests(strategy)
        losses, batches = self._losses.contents()
        own = RankMark(net=[net_position(self._net), *tests], loss=losses, loss_batches=batches)
        return [RankMark.FromString(mark) for mark in strategy.gather(own.SerializeToString())]

    def resume(self, iteration: int, marks: Sequence[RankMark], strategy: Strategy) -> None:
        self._before_test = {}
        self._restored = {iteration: [mark.SerializeToString() for mark in marks]}
        self.resume_again(iteration, strategy)

    def resume_again(self, iteration: int, strategy: Strategy) -> None:
        """From the marks that rank 0 has restored, unless it has trained since."""
        ranks = strategy.gather(self._restored.get(iteration, []))
        if not (marks := ranks[0]):
            return
        has_same_ranks = len(marks) == len(ranks)
        own = RankMark.FromString(marks[strategy.rank if has_same_ranks else 0])
        self._losses.resume(own.loss, own.loss_batches)
        if (
            not has_same_ranks
        ):  # Workers read training data in step, but the rest is each one's own.
            del own.net[1:]
            for layer in (layer for net in own.net for layer in net.layer):
                del layer.carried[:]
        for net, mark in zip([self._net, *self._test_nets], own.net, strict=False):
            restore_net_position(net, mark)
        for index, mark in enumerate(own.net[1:]):
            strategy.dealt_batches[index] = mark.dealt_batches

    def _mark_tests(self, strategy: Strategy) -> list[NetMark]:
        marks = [net_position(net) for net in self._test_nets]
        for index, mark in enumerate(marks):
            mark.dealt_batches = strategy.dealt_batches[index]
        return marks
