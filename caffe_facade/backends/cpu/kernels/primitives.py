"""What Numba lacks: pointer arithmetic, bit casts and SIMD vectors of the host's width."""

import functools
import platform
from collections.abc import Callable
from typing import Any, Protocol, cast

from llvmlite import ir
from numba import float32, int64, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from caffe_facade.backends.cpu.kernels.translation import subroutine as subroutine
from caffe_facade.backends.cpu.kernels.translation import target_cpu


def _vector_unit() -> tuple[int, int]:
    """Floats per register and the number of registers, for the CPU that Numba compiles for."""
    enabled = target_cpu().features.split(",")
    if "+avx512f" in enabled:
        return 16, 32
    if "+avx" in enabled:
        return 8, 16
    return 4, 32 if platform.machine().lower() in ("aarch64", "arm64") else 16


LANES, REGISTERS = _vector_unit()
HAS_BF16_DOT = LANES == 16 and "+avx512bf16" in target_cpu().features.split(",")


class Floats(Protocol):
    """A pointer to float32."""

    def __getitem__(self, index: int) -> float: ...
    def __setitem__(self, index: int, value: float) -> None: ...


class Ints(Protocol):
    """A pointer to int64."""

    def __getitem__(self, index: int) -> int: ...
    def __setitem__(self, index: int, value: int) -> None: ...


FLOATS, INTS = types.CPointer(float32), types.CPointer(int64)
I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
LLVM_VECTOR, LLVM_WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType("caffe_facade.vector")
register_model(_VectorType)(lambda manager, t: models.PrimitiveModel(manager, t, LLVM_VECTOR))


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)`, which writes LLVM, into a function that kernels call."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if signature.return_type is types.void else result

        @functools.wraps(emit)
        def typer(*_: Any) -> Any:
            return signature, generate

        return cast(Callable[..., Any], intrinsic(typer))

    return decorate


def emit_call(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    """Call one of LLVM's intrinsics."""
    signature = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_call_address(builder: Any, address: Any, *values: Any) -> None:
    """Call a C function that returns nothing."""
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, signature.as_pointer()), values)


def emit_splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(None)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, LANES)(None))


def emit_load(builder: Any, pointer: Any, offset: Any, count: Any = None) -> Any:
    """Load a vector; or only its first `count` lanes, leaving zeros in the others."""
    target = builder.bitcast(builder.gep(pointer, [offset]), LLVM_VECTOR.as_pointer())
    if count is None:
        return builder.load(target, align=4)
    mask, zeros = emit_mask(builder, count), LLVM_VECTOR(None)
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return emit_call(builder, name, LLVM_VECTOR, target, I32(4), mask, zeros)


def emit_store(builder: Any, pointer: Any, offset: Any, vector: Any, count: Any = None) -> None:
    target = builder.bitcast(builder.gep(pointer, [offset]), LLVM_VECTOR.as_pointer())
    if count is None:
        builder.store(vector, target, align=4)
    else:
        name = f"llvm.masked.store.v{LANES}f32.p0"
        emit_call(builder, name, ir.VoidType(), vector, target, I32(4), emit_mask(builder, count))


def emit_mask(builder: Any, count: Any) -> Any:
    lanes = ir.VectorType(I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lanes, emit_splat(builder, builder.trunc(count, I32)))


@primitive(FLOATS(int64))
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, F32.as_pointer())


@primitive(INTS(int64))
def ints_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@primitive(int64(FLOATS))
def address_of(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, I64)


@primitive(FLOATS(FLOATS, int64))
def at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset])


@primitive(INTS(INTS, int64))
def entries_from(builder: Any, table: Any, offset: Any) -> Any:
    return builder.gep(table, [offset])


@primitive(float32(int64))
def float_of_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, I32), F32)


@primitive(int64(float32))
def bits_of_float(builder: Any, value: Any) -> Any:
    """The bits as a signed number."""
    return builder.sext(builder.bitcast(value, I32), I64)


@primitive(VECTOR(FLOATS, int64))
def load(builder: Any, pointer: Any, offset: Any) -> Any:
    return emit_load(builder, pointer, offset)


@primitive(VECTOR(FLOATS, int64, int64))
def load_first(builder: Any, pointer: Any, offset: Any, count: Any) -> Any:
    return emit_load(builder, pointer, offset, count)


@primitive(types.void(FLOATS, int64, VECTOR))
def store(builder: Any, pointer: Any, offset: Any, vector: Any) -> None:
    emit_store(builder, pointer, offset, vector)


@primitive(types.void(FLOATS, int64, VECTOR, int64))
def store_first(builder: Any, pointer: Any, offset: Any, vector: Any, count: Any) -> None:
    emit_store(builder, pointer, offset, vector, count)


@primitive(VECTOR(float32))
def splat(builder: Any, value: Any) -> Any:
    return emit_splat(builder, value)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR))
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it."""
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", LLVM_VECTOR, a, b, c)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR))
def where_greater(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)


@subroutine
def clear(pointer: Floats, count: int) -> None:
    for i in range(count):
        pointer[i] = 0.0
