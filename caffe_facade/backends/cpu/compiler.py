"""Compiles kernels to C functions `void(task, scratch, arguments)`, cached on disk.

Each entry point is a small generated module in the cache folder. Numba keeps its machine code
beside that module, so the package itself may be read-only.
"""

import functools
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

from caffe_facade.backends.cache import cache_folder, digest, store
from caffe_facade.backends.cpu.kernels.primitives import LANES, Floats, Ints, subroutine
from caffe_facade.backends.exclusion import cached_property, hold_over_forks, undisturbed

_UNPACK = {
    int: "arguments[{}]",
    float: "float_of_bits(arguments[{}])",
    Floats: "floats_at(arguments[{}])",
    Ints: "ints_at(arguments[{}])",
}
_HEADER = """\
import math
from numba import cfunc, float32, float64, int64, types
from caffe_facade.backends.cpu.kernels.primitives import *
"""
_ENTRY = """
@cfunc(types.void(int64, FLOATS, INTS), cache=True, error_model="numpy")
def entry(task, scratch, arguments):
"""
hold_over_forks(global_compiler_lock)  # The user's own kernels take it too.


class Kernel:
    """Decorates `function(task, scratch, ...)`, whose annotations give its argument types.

    A kernel does one numbered task, serially. `scratch` is private to its thread.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self.body = subroutine(function)

    @cached_property
    def address(self) -> int:
        function = self._function
        kinds = [p.annotation for p in inspect.signature(function).parameters.values()][2:]
        imports = (
            f"import {function.__module__} as source\nbody = source.{function.__name__}.body\n"
        )
        return compile_entry([f"body(task, scratch, {', '.join(unpack(kinds))})"], imports)


def unpack(kinds: Sequence[type]) -> list[str]:
    """An expression for each argument of an entry point. A named tuple takes a word a field."""
    words = itertools.count()

    def expression(kind: type) -> str:
        if issubclass(kind, tuple):
            fields = ", ".join(map(expression, kind.__annotations__.values()))
            return f"source.{kind.__name__}({fields})"
        return _UNPACK[kind].format(next(words))

    return [expression(kind) for kind in kinds]


def compile_entry(lines: Sequence[str], imports: str = "") -> int:
    """The address of an entry point with that body."""
    return _address(_HEADER + imports + _ENTRY + "".join(f"    {x}\n" for x in lines))


@functools.cache
def _address(source: str) -> int:
    # Numba goes on importing as it compiles, and LLVM's callbacks would swallow a Ctrl-C.
    with undisturbed():
        return int(_load(source).address)


@functools.cache
def _load(source: str) -> Any:
    name = f"caffe_facade_kernel_{digest(source)}"
    path = _folder() / f"{name}.py"
    if not path.exists():
        store(path, source.encode())
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    # Numba imports a function's module by name when it loads cached code.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.entry


@functools.cache
def _folder() -> Path:
    # Numba notices edits only to an entry's own file, not to the kernels that it calls.
    sources = [p.read_text("utf-8") for p in sorted(Path(__file__).parent.glob("kernels/*.py"))]
    return cache_folder("cpu", digest(numba.__version__, str(LANES), *sources))
