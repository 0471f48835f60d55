"""Makes `caffe` and its submodules the very same objects as `caffe_facade` and its own."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "caffe_facade"


def bind_caffe() -> None:
    if not any(isinstance(finder, _Alias) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Alias())
    sys.modules["caffe"] = sys.modules[_PACKAGE]


class _Alias(Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("caffe.") and importlib.util.find_spec(_real_name(name)):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The import system returns whatever stands under the name afterwards.
        sys.modules[module.__name__] = importlib.import_module(_real_name(module.__name__))


def _real_name(name: str) -> str:
    return _PACKAGE + name.removeprefix("caffe")
