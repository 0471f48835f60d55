"""Compiles kernels to C functions `void(task, scratch, arguments)`, cached as object files.

LLVM loads these directly, which spares a later run the setting up of Numba's compiler.
"""

import functools
import gc
import inspect
import itertools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, get_type_hints

import llvmlite
import numba
from llvmlite import binding, ir
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from caffe_facade.backends.cache import cache_folder, cached, digest
from caffe_facade.backends.cpu.kernels import translation
from caffe_facade.backends.cpu.kernels.emitter import Int, Pointer, Real, Table, current_builder
from caffe_facade.backends.cpu.kernels.primitives import (
    F32,
    FLOATS,
    I64,
    INTS,
    Floats,
    Ints,
    subroutine,
)
from caffe_facade.util.fork_safety import cached_property, hold_over_forks, undisturbed

_UNPACK = {
    int: "arguments[{}]",
    float: "float_of_bits(arguments[{}])",
    Floats: "floats_at(arguments[{}])",
    Ints: "ints_at(arguments[{}])",
}
_ENTRY = """\
import {module} as source
from caffe_facade.backends.cpu.kernels.primitives import float_of_bits, floats_at, ints_at
body = source.{name}.body
def entry(task, scratch, arguments):
    body(task, scratch, {arguments})
"""
_SYMBOLS: dict[type, Callable[[Int], Any]] = {
    Int: lambda word: word,
    Real: Int.bits,
    Pointer: Pointer.at,
    Table: Table.at,
}
hold_over_forks(global_compiler_lock)  # The user's own kernels take it too.


class Kernel:
    """Decorates `function(task, scratch, ...)`, whose annotations give its argument types.

    A kernel does one numbered task, serially. `scratch` is private to its thread. Each further
    argument takes one word of the launch, and a named tuple one for each field.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self.body = subroutine(function)

    @cached_property
    def address(self) -> int:
        function, words = self._function, itertools.count()

        def expression(kind: type) -> str:
            if issubclass(kind, tuple):
                fields = ", ".join(map(expression, get_type_hints(kind).values()))
                return f"source.{kind.__name__}({fields})"
            return _UNPACK[kind].format(next(words))

        arguments = ", ".join(expression(p.annotation) for p in _arguments_of(function))
        source = _ENTRY.format(
            module=function.__module__, name=function.__name__, arguments=arguments
        )
        return _address(function, source, functools.partial(_compile, source))


class Generated:
    """As `Kernel`, for a function of the symbols in `emitter`. It is far quicker to compile.

    Its keyword-only arguments are constants, and each set of them has code of its own. A starred
    argument gets the table of the remaining words.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._addresses: dict[Hashable, int] = {}

    def address(self, **constants: Hashable) -> int:
        if (key := tuple(constants.items())) not in self._addresses:
            emit = functools.partial(self._emit, constants)
            self._addresses[key] = _address(self._function, repr(key), emit)
        return self._addresses[key]

    def _emit(self, constants: dict[str, Hashable], name: str) -> bytes:
        module = cpu_target.target_context.create_module(name)
        signature = ir.FunctionType(ir.VoidType(), [I64, F32.as_pointer(), I64.as_pointer()])
        entry = ir.Function(module, signature, name)
        # Without these, LLVM would split AVX-512's vectors, and turn loops into library calls.
        set.update(entry.attributes, {'"min-legal-vector-width"="512"', '"no-builtins"'})
        builder, numbers = ir.IRBuilder(entry.append_basic_block()), itertools.count()
        task, scratch, words = Int(entry.args[0]), Pointer(entry.args[1]), Table(entry.args[2])

        def symbol(kind: Any) -> Any:
            if issubclass(kind, tuple):
                return kind(*map(symbol, get_type_hints(kind).values()))
            return _SYMBOLS[kind](words[next(numbers)])

        token = current_builder.set(builder)
        try:
            arguments = [
                words + next(numbers) if p.kind is p.VAR_POSITIONAL else symbol(p.annotation)
                for p in _arguments_of(self._function)
            ]
            self._function(task, scratch, *arguments, **constants)
        finally:
            current_builder.reset(token)
        builder.ret_void()
        return translation.machine_code(binding.parse_assembly(str(module)), transforms_loops=False)


def _arguments_of(function: Callable[..., None]) -> list[inspect.Parameter]:
    """Those that come from a launch's words."""
    parameters = list(inspect.signature(function).parameters.values())[2:]
    return [p for p in parameters if p.kind is not p.KEYWORD_ONLY]


def _address(function: Callable[..., None], variant: str, build: Callable[[str], bytes]) -> int:
    """`build` takes the symbol's name, and makes its object file."""
    name = f"{function.__name__}_{digest(function.__module__, variant)}"
    # Numba goes on importing as it compiles, and LLVM's callbacks would swallow a Ctrl-C.
    with undisturbed(), global_compiler_lock:
        loader = _loader()
        if not loader.get_function_address(name):  # Another thread may have come first.
            code = cached(_folder() / f"{name}.o", lambda: build(name))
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
    files = [Path(__file__), *sorted(Path(__file__).parent.glob("kernels/*.py"))]
    sources = [path.read_text("utf-8") for path in files]
    versions = numba.__version__, llvmlite.__version__
    return cache_folder("cpu", digest(*versions, *translation.target_cpu(), *sources))
