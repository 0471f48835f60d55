"""Where each rank of a run stands in its data, its random streams and its smoothed loss."""

from collections.abc import Sequence

from caffe_facade.net import Net
from caffe_facade.net.marks import NetMark, mark_net, resume_net
from caffe_facade.proto.caffe_pb2 import SolverState
from caffe_facade.solvers.losses import LossWindow
from caffe_facade.solvers.team import Team

RankMark = SolverState.RankMark


class Marks:
    """All ranks of the team make each call."""

    def __init__(self, net: Net, test_nets: Sequence[Net], losses: LossWindow) -> None:
        self._net, self._test_nets, self._losses = net, test_nets, losses
        # Each holds one iteration at most, and so lapses when training goes on.
        self._before_test: dict[int, list[NetMark]] = {}
        self._restored: dict[int, list[bytes]] = {}

    def note_test(self, iteration: int, team: Team) -> None:
        """The loop is about to test. A run resumed at this iteration will do so again."""
        self._before_test = {iteration: self._mark_tests(team)}

    def gather(self, iteration: int, team: Team) -> list[RankMark]:
        tests = self._before_test.get(iteration) or self._mark_tests(team)
        losses, batches = self._losses.contents()
        own = RankMark(net=[mark_net(self._net), *tests], loss=losses, loss_batches=batches)
        return [RankMark.FromString(mark) for mark in team.gather(own.SerializeToString())]

    def resume(self, iteration: int, marks: Sequence[RankMark], team: Team) -> None:
        self._before_test = {}
        self._restored = {iteration: [mark.SerializeToString() for mark in marks]}
        self.resume_again(iteration, team)

    def resume_again(self, iteration: int, team: Team) -> None:
        """From the marks that rank 0 has restored, unless it has trained since."""
        ranks = team.gather(self._restored.get(iteration, []))
        if not (marks := ranks[0]):
            return
        is_same_team = len(marks) == len(ranks)
        own = RankMark.FromString(marks[team.rank if is_same_team else 0])
        self._losses.resume(own.loss, own.loss_batches)
        if not is_same_team:  # Workers read training data in step, but the rest is each one's own.
            del own.net[1:]
            for layer in (layer for net in own.net for layer in net.layer):
                del layer.carried[:]
        for net, mark in zip([self._net, *self._test_nets], own.net, strict=False):
            resume_net(net, mark)
        for index, mark in enumerate(own.net[1:]):
            team.dealt_batches[index] = mark.dealt_batches

    def _mark_tests(self, team: Team) -> list[NetMark]:
        marks = [mark_net(net) for net in self._test_nets]
        for index, mark in enumerate(marks):
            mark.dealt_batches = team.dealt_batches[index]
        return marks
