"""Python functions to object files: Numba writes LLVM, which is linked and then optimized once.

`numba.njit` would optimize each subroutine twice and generate its machine code, and then do all of
that again in every caller.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from llvmlite import binding, ir
from numba import types
from numba.core import compiler
from numba.core.codegen import CodeLibrary
from numba.core.registry import cpu_target
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def subroutine(function: Function) -> Function:
    """Make a function callable from kernels."""

    def typer(_: Any, *arguments: Any) -> Any:
        translated = _translate_once(function, tuple(map(types.unliteral, arguments)))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([translated.library])
            return _call(context, builder, translated, values)

        return translated.signature, generate

    context = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [context, *inspect.signature(function).parameters.values()]
    vars(typer)["__signature__"] = inspect.Signature(parameters)
    typer.__name__ = function.__name__
    return cast(Function, intrinsic(typer))


class Cpu(NamedTuple):
    triple: str
    name: str
    features: str


def target_cpu() -> Cpu:
    """The host's, unless Numba's settings name another."""
    return Cpu(*cpu_target.target_context.codegen().magic_tuple())


def new_machine() -> Any:
    triple, name, features = target_cpu()
    # These are the relocation models that LLVM's loader handles, and that Numba picks.
    relocation = {"x86": "static", "ppc": "pic", "pow": "pic"}.get(triple[:3], "default")
    return binding.Target.from_triple(triple).create_target_machine(
        name, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def object_file(function: Callable[..., None], arguments: tuple[Any, ...], name: str) -> bytes:
    """Its one public symbol, `name`, is a C function with arguments of those Numba types."""
    context, translated = cpu_target.target_context, _translate(function, arguments)
    entry = context.create_module(name)
    signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(a) for a in arguments])
    builder = ir.IRBuilder(ir.Function(entry, signature, name).append_basic_block())
    _call(context, builder, translated, builder.function.args)
    builder.ret_void()

    module = binding.parse_assembly(str(entry))
    for text in dict.fromkeys(_texts(translated.library)):
        module.link_in(binding.parse_assembly(text))
    for symbol in [*module.functions, *module.global_variables]:
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    return machine_code(module, transforms_loops=True)


def machine_code(module: Any, transforms_loops: bool) -> bytes:
    """An object file. Generated kernels are vectorized and unrolled as far as they should be."""
    module.verify()
    machine, options = new_machine(), binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.loop_unrolling = transforms_loops
    options.loop_interleaving, options.slp_vectorization = transforms_loops, False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


class _Collector(CodeLibrary):  # type: ignore[misc]
    """Takes the place of a library that would compile what Numba adds to it."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.texts: list[str] = []

    def add_ir_module(self, module: Any) -> None:
        self.texts.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.texts += _texts(library)

    def finalize(self) -> None:
        """`object_file` does the linking."""

    def _unavailable(self, *_: Any) -> None:
        raise TypeError("a subroutine has no code of its own")

    get_function = get_llvm_str = get_asm_str = _unavailable


def _texts(library: Any) -> list[str]:
    return library.texts if isinstance(library, _Collector) else [library.get_llvm_str()]


def _translate(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _Collector(function.__name__)
    return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library)


_translate_once = functools.cache(_translate)


def _call(context: Any, builder: Any, translated: Any, values: Any) -> Any:
    """Kernels raise nothing, so the status is dropped."""
    call = context.call_internal_no_propagate
    _, result = call(builder, translated.fndesc, translated.signature, values)
    return result
