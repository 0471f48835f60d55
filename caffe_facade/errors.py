"""Everything the package raises about its input or its machine derives from `CaffeError`."""


class CaffeError(Exception):
    """Base of the package's errors. The message names the place, the cause and the remedy."""


class FileError(CaffeError, OSError):
    """A file or database cannot be opened, read or written."""


class DefinitionError(CaffeError, ValueError):
    """A net or solver definition is malformed or contradicts itself."""


class ShapeError(CaffeError, ValueError):
    """Arrays do not fit each other, or the layer that they are given to."""


class WeightsError(CaffeError, ValueError):
    """Saved weights or a solver state are malformed, or do not fit the net."""


class DataError(CaffeError, ValueError):
    """A record or a label is malformed or out of range."""


class DivergenceError(CaffeError, FloatingPointError):
    """Training has stopped at `iteration`, as the loss or the weights are NaN or infinite.

    `layer` names the first layer to go bad, or is None if a rerun found none.
    """

    iteration: int
    layer: str | None


class UsageError(CaffeError, ValueError):
    """A function or command was given an argument that it cannot take."""


class ExportError(CaffeError, ValueError):
    """A net cannot be written in another format, or gives other results there."""


class DeviceError(CaffeError, RuntimeError):
    """The GPU is missing, out of memory, or has failed."""


class HostMemoryError(CaffeError, MemoryError):
    """The host has too little memory. The message says how much was needed."""


# A class, because `contextmanager` is slow enough to show in a small net's pass.
class located:
    """Put `place` before the message of a package error, so that inner code need not know it.

    A library's `MemoryError` becomes a package error here. NumPy's gives the size.
    """

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CaffeError):
            error.args = (f"{self._place}: {error}",)
        elif isinstance(error, MemoryError):
            message = f"{self._place}: the host is out of memory. {error}"
            raise HostMemoryError(message.rstrip()) from error
