"""Lets scikit-cuda 0.5.3, its last release, import on current Python and CUDA.

As shipped it needs `pkg_resources`, looks for libraries under names that NVIDIA's wheels do not
use, and opens a context just to ask cuBLAS its version. Its own source still runs, unedited:
the few modules concerned see different answers to those three questions.
"""

import builtins
import ctypes
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

from caffe_facade.backends.cuda import cublas, driver

_MODULES = {
    f"{package}.{module}"
    for package in ("skcuda", "scikits.cuda")
    for module in ("version", "cudadrv", "cudart", "cublas")
}


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)


def _import(
    name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0
) -> object:
    if name == "pkg_resources":
        from importlib.metadata import distribution

        return SimpleNamespace(require=lambda project: [distribution(project)])
    module = builtins.__import__(name, scope, local, names, level)
    if module is ctypes:
        loader = SimpleNamespace(LoadLibrary=_load_library)
        return _Overlay(ctypes, cdll=loader, windll=loader)
    if level and names == ("utils",):
        answers = _Overlay(module.utils, find_lib_path=str, get_soname=_versioned_name)
        return SimpleNamespace(utils=answers)
    return module


class _Overlay:
    """A module with some of its attributes replaced, for one importer alone."""

    def __init__(self, module: ModuleType, **replacements: object) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _load_library(file_name: str) -> ctypes.CDLL:
    for library in ("cublas", "cudart"):
        if library in file_name:
            return driver.load_library(library)
    # The unversioned name comes only with development packages.
    return ctypes.CDLL("libcuda.so.1" if file_name == "libcuda.so" else file_name)


def _versioned_name(library: str) -> str:
    return "lib{}.so.{}.{}".format(library, *cublas.version())
