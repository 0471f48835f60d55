"""Has the normalising layers of a training net take their statistics over all workers' batches."""

from collections.abc import Sequence
from functools import partial

from caffe_facade.distributed.comm.buffers import RawArray
from caffe_facade.distributed.comm.group import Group
from caffe_facade.engine.recorder import Recorder
from caffe_facade.net.executor import Executor
from caffe_facade.ops.protocol import Array, Device, Ops, Program


def share_batch_statistics(executor: Executor, comm: Group | None) -> None:
    """From now on every rank of `comm` must run each pass. With None, the net is alone again."""
    for node in executor.graph.nodes:
        node.layer.share_batch_statistics(partial(_record_sum, comm) if comm else None)
    executor.plans.forget()


def _record_sum(comm: Group, ops: Ops, arrays: Sequence[Array]) -> None:
    def bind(device: Device, addresses: Sequence[int]) -> Program:
        parts = [RawArray(address, shape) for address, shape in zip(addresses, shapes, strict=True)]
        return partial(comm.sum_of(parts).finish, device)

    assert isinstance(ops, Recorder)
    shapes = [array.shape for array in arrays]
    ops.call_host(bind, arrays)
