"""pycaffe's stopwatch."""

from time import perf_counter

from caffe_facade import runtime


class Timer:
    """Measures wall time. In GPU mode it waits for the device at both ends."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        """Begin, unless it is running already."""
        if self._started is None:
            runtime.active_device().synchronize()
            self._started = perf_counter()

    def stop(self) -> None:
        """End, if it is running."""
        if self._started is not None:
            runtime.active_device().synchronize()
            self._seconds, self._started = perf_counter() - self._started, None

    @property
    def ms(self) -> float:
        """The milliseconds between the latest start and stop. Reading them stops the timer."""
        self.stop()
        return 1000 * self._seconds
