"""Bad values, which kernels report through memory so that a step need not wait for the GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import CaffeError, DataError
from caffe_facade.ops.protocol import Access, Array, Device, FaultSite

_BAD_LABEL = (
    "label {index} is out of range: there are {count} classes, so labels run from 0 to {last}. "
    "Check num_output, or set ignore_label."
)


# Makes the error, from the value and the limit that the kernel noted.
Explanation = Callable[[float, float], CaffeError]


@dataclass(frozen=True)
class _BadIndex:
    place: str
    message: str

    def __call__(self, index: float, count: float) -> DataError:
        shown = int(index) if index.is_integer() and abs(index) < 2**32 else f"{index:.7g}"
        cause = self.message.format(index=shown, count=int(count), last=int(count) - 1)
        return DataError(f"{self.place}: {cause}")


class FaultLog:
    """Three floats on a net's device, in which kernels note the first fault: where, value, limit.

    While it holds a fault, the solver's updates change nothing.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._status = Tensor((3,))
        self._status.storage.keeps_checks = False
        self._sites: list[Explanation] = []
        self._unread = self._has_raised = False

    def site(self, layer: str, message: str = _BAD_LABEL) -> FaultSite:
        """`message` may name the {index} found, the {count} of valid ones, and the {last}."""
        return self.site_for(_BadIndex(f"{self._source}: layer {layer!r}", message))

    def site_for(self, explain: Explanation) -> FaultSite:
        if explain not in self._sites:
            self._sites.append(explain)
        return FaultSite(self._status.modify(), self._sites.index(explain) + 1)

    @property
    def code(self) -> Array:
        """Zero unless there has been a fault."""
        return Array(self._status, (), Access.READ)

    def after_pass(self, device: Device) -> None:
        self._unread, self._has_raised = bool(self._sites), False
        if device.is_host:
            self.check()

    def check(self) -> None:
        """Raise the recorded fault, once. On a GPU this waits for the work so far."""
        if not self._unread:
            return
        self._unread = False
        code, value, limit = self._status.peek().tolist()
        if code:
            self._status.host()[...], self._has_raised = 0, True
            raise self._sites[int(code) - 1](value, limit)

    def check_backward(self) -> None:
        """As `check`, after a backward pass, which meets again what made the forward one raise."""
        if self._has_raised:
            self._status.host()[...] = 0
        else:
            self._unread = bool(self._sites)
            self.check()
