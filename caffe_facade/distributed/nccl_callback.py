"""pycaffe's `NCCL`, for scripts that start a process for each GPU themselves. It needs no MPI."""

from caffe_facade import ranks
from caffe_facade.backends.cuda import nccl
from caffe_facade.backends.cuda.device import CudaDevice
from caffe_facade.blob.borrowers import publish_host_writes
from caffe_facade.distributed.comm.transports import Mean, OverNccl
from caffe_facade.distributed.strategies.parameters import describe, plan_buckets
from caffe_facade.errors import UsageError
from caffe_facade.ops.protocol import Access
from caffe_facade.solvers.solver import Solver, state_of


def has_nccl() -> bool:
    """Whether NVIDIA's NCCL library is installed."""
    return nccl.available()


class NCCL:
    """Averages a solver's gradients over `solver_count()` processes, which each make one.

    Give it to `solver.add_callback`. Given also to `net.after_backward`, it starts on the last
    layers while the first are still running.
    """

    def __init__(self, solver: Solver, uid: bytes) -> None:
        ranks.check()
        state = state_of(solver)
        device = state.executor.device
        if not isinstance(device, CudaDevice):
            raise UsageError("NCCL needs a solver on a GPU. Call set_mode_gpu() first.")
        self._state, self._device, count = state, device, ranks.solver_count()
        self._nccl = nccl.Nccl(device.context, uid, ranks.solver_rank(), count)
        self._count, self._executor_left = count, 0
        self._plan()

    @staticmethod
    def new_uid() -> bytes:
        """A name for one group, which the parent makes and hands to all its processes."""
        return nccl.unique_id()

    def bcast(self) -> None:
        """Give every process rank 0's weights."""
        publish_host_writes()
        for blob in (parameter.blob for parameter in self._state.graph.parameters.learnable):
            address = blob.values.storage.acquire(self._device, Access.READ | Access.WRITE)
            self._nccl.start_broadcast(address, blob.count, root=0)
        self._nccl.join()

    def on_start(self) -> None:
        """The solver calls this before an iteration."""
        self._executor_left = self._state.options.iter_size
        if describe(self._state.graph) != self._described:
            self._plan()

    def __call__(self, layer: int) -> None:
        """The net calls this after each layer's backward pass."""
        if self._executor_left == 1 and layer in self._ready:
            self._mean.start(self._device, self._ready[layer])
        self._executor_left -= layer == 0

    def on_gradients_ready(self) -> None:
        """The solver calls this before it updates."""
        self._mean.finish(self._device)

    def _plan(self) -> None:
        self._described = describe(self._state.graph)
        order, self._ready = plan_buckets(self._state.graph)
        grads = [parameter.blob.grads for parameter in order]
        self._mean = Mean(grads, OverNccl(lambda _: self._nccl), self._count)
