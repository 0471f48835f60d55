"""Bad labels, which kernels report through memory so that a step need not wait for the GPU."""

from caffe_facade.backends.protocol import Access, Array, Device, FaultSite
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DataError


class FaultLog:
    """One net's status block. While it holds a fault, the solver's updates change nothing."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._status = Tensor((3,))
        self._layers: list[str] = []
        self._unread = False

    def site(self, layer: str) -> FaultSite:
        if layer not in self._layers:
            self._layers.append(layer)
        return FaultSite(self._status.modify(), self._layers.index(layer) + 1)

    @property
    def code(self) -> Array:
        """Zero unless there has been a fault."""
        return Array(self._status, (), Access.READ)

    def after_pass(self, device: Device) -> None:
        self._unread = bool(self._layers)
        if device.is_host:
            self.check()

    def check(self) -> None:
        """Raise the recorded fault, once. On a GPU this waits for the work so far."""
        if not self._unread:
            return
        self._unread = False
        code, label, classes = self._status.peek().tolist()
        if code:
            self._status.host()[...] = 0
            raise DataError(
                f"{self._source}: layer {self._layers[int(code) - 1]!r}: label {label:g} is out of "
                f"range: there are {classes:.0f} classes, so labels run from 0 to "
                f"{classes - 1:.0f}. Check num_output, or set ignore_label."
            )
