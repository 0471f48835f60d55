"""Compiles kernels to C functions `void(task, scratch, arguments)`, cached as object files.

LLVM loads these directly, which spares a later run the setting up of Numba's compiler.
"""

import functools
import gc
import inspect
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_type_hints

import llvmlite
import numba
from llvmlite import binding
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from caffe_facade.backends.cache import cache_folder, cached, digest
from caffe_facade.backends.cpu.kernels import translation
from caffe_facade.backends.cpu.kernels.primitives import FLOATS, INTS, Floats, Ints, subroutine
from caffe_facade.util.fork_safety import cached_property, hold_over_forks, undisturbed

_UNPACK = {
    int: "arguments[{}]",
    float: "float_of_bits(arguments[{}])",
    Floats: "floats_at(arguments[{}])",
    Ints: "ints_at(arguments[{}])",
}
_HEADER = """\
import math
from numba import float32, float64, int64, types
from caffe_facade.backends.cpu.kernels.primitives import *
"""
_ENTRY = "def entry(task, scratch, arguments):\n"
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
            fields = ", ".join(map(expression, get_type_hints(kind).values()))
            return f"source.{kind.__name__}({fields})"
        return _UNPACK[kind].format(next(words))

    return [expression(kind) for kind in kinds]


def compile_entry(lines: Sequence[str], imports: str = "") -> int:
    """The address of an entry point with that body."""
    return _address(_HEADER + imports + _ENTRY + "".join(f"    {x}\n" for x in lines))


@functools.cache
def _address(source: str) -> int:
    # Numba goes on importing as it compiles, and LLVM's callbacks would swallow a Ctrl-C.
    with undisturbed(), global_compiler_lock:
        name, loader = f"kernel_{digest(source)}", _loader()
        if not loader.get_function_address(name):  # Another thread may have come first.
            code = cached(_folder() / f"{name}.o", lambda: _compile(source, name))
            loader.add_object_file(binding.ObjectFileRef.from_data(code))
            loader.finalize_object()
        return int(loader.get_function_address(name))


def _compile(source: str, name: str) -> bytes:
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    collects = gc.isenabled()
    gc.disable()  # Numba makes so many objects that the collector would run all the time.
    # NUMBA_DISABLE_JIT is for the user's functions. Kernels cannot run as Python, and with it
    # Numba could not compile the builtins that they call.
    config.reload_config()
    jit_was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    try:
        return translation.object_file(scope["entry"], (numba.int64, FLOATS, INTS), name)
    finally:
        config.DISABLE_JIT = jit_was_disabled
        if collects:
            gc.enable()


@functools.cache
def _loader() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), translation.new_machine())


@functools.cache
def _folder() -> Path:
    """Machines that share a home folder each get their own."""
    sources = [p.read_text("utf-8") for p in sorted(Path(__file__).parent.glob("kernels/*.py"))]
    versions = numba.__version__, llvmlite.__version__
    return cache_folder("cpu", digest(*versions, *translation.target_cpu(), *sources))
