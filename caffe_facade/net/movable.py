"""Moving a net, or a solver with its nets, to a device of its own."""

from typing import Any, Self, cast

from caffe_facade import runtime
from caffe_facade.engine.plan_cache import Engines


class Movable:
    _engines: Engines

    @property
    def device(self) -> str:
        """Where the next pass will run: "cpu" or "cuda:N"."""
        return cast(str, vars(self).get("device", str(self._engines.placement.mode)))

    @device.setter
    def device(self, value: Any) -> None:
        # pycaffe has no such member, so scripts keep their own under this name. It moves nothing.
        vars(self)["device"] = value

    def to(self, device: object) -> Self:
        """Run on "cpu", "cuda", "cuda:N" or GPU number N from now on, whatever the mode.

        A solver and its nets always move together, with all their values.
        """
        self._engines.move(runtime.parse_device(device))
        return self

    def cuda(self, index: int | None = None) -> Self:
        """Move to a GPU: by default the one of `set_device`."""
        return self.to("cuda" if index is None else f"cuda:{index}")

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.to("cpu")
