"""What can be known of the libraries that tests compare with, without importing them."""

import importlib.util
from pathlib import Path


def torch_is_for_cuda() -> bool:
    """Such a build needs the real cuBLAS, so it cannot be loaded over the simulator."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_cuda*")))
