"""The strategy in which every rank applies the mean gradient."""

import zlib
from collections.abc import Iterator
from functools import partial

from caffe_facade.distributed.strategies.parameters import plan_buckets
from caffe_facade.distributed.strategies.worker import Worker
from caffe_facade.errors import UsageError
from caffe_facade.net.executor import Step


class AllReduce(Worker):
    def _prepare(self) -> None:
        order, ready = plan_buckets(self._state.graph)
        self._ready = ready if self._state.options.layer_wise_reduce else {}
        self._grads = [parameter.blob.grads for parameter in order]
        self._mean = self._comm.mean_of(self._grads, self._options.fp16)
        self._exact_mean = self._comm.mean_of(self._grads) if self._options.fp16 else self._mean
        self._agreed_versions: list[int | None] = []
        self._lone_passes = self._executor.lone_backward_passes

    def note_diffs(self) -> None:
        self._agreed_versions = [grad.storage.version() for grad in self._grads]

    def before_update_by_hand(self, subtracts_only: bool = False) -> None:
        """Averaging diffs that were the same already changes nothing but their rounding."""
        super().before_update_by_hand()
        versions = [grad.storage.version() for grad in self._grads]
        if any(self.gather(None in versions or versions != self._agreed_versions)):
            # What `update` subtracts has been multiplied by the rate, and is too small for fp16.
            (self._exact_mean if subtracts_only else self._mean).finish(self._device)
        self._lone_passes = self._executor.lone_backward_passes

    def _after_own_rule(self, updates: range) -> None:
        before, self._lone_passes = self._lone_passes, self._executor.lone_backward_passes
        if not any(self.gather(before != self._lone_passes)):
            return
        sums = [zlib.crc32(tensor.peek().tobytes()) for tensor in self._weights]
        if any(theirs != sums for theirs in self.gather(sums)):
            raise UsageError(
                "The ranks' weights have drifted apart: under allreduce, an update rule of your "
                "own exchanges nothing. Get the gradients from solver.forward_backward()."
            )

    def backward_steps(self, sets_grads: bool) -> Iterator[Step]:
        stop = None
        for layer, count in self._ready.items():
            if not self._executor.logs_debug_info:  # Which reports on a whole pass.
                yield from self._executor.backward_steps(layer, stop, sets_grads)
                yield partial(self._mean.start, self._device, count)
                stop = layer
        yield from self._executor.backward_steps(0, stop, sets_grads)
        yield partial(self._mean.finish, self._device)
