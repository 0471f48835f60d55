"""Lane-wise arithmetic, and the accesses that a loop needs for its last few elements."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, int64, types
from numba.extending import models, register_model

from caffe_facade.backends.cpu.kernels.primitives import (
    FLOATS,
    I32,
    I64,
    LANES,
    LLVM_VECTOR,
    VECTOR,
    Floats,
    emit_call,
    emit_splat,
    emit_store,
    load,
    load_first,
    primitive,
    store,
    subroutine,
)

LLVM_WORDS = ir.VectorType(I32, LANES)


class _MaskType(types.Type):  # type: ignore[misc]
    pass


MASK = _MaskType("caffe_facade.mask")
register_model(_MaskType)(
    lambda manager, t: models.PrimitiveModel(manager, t, ir.VectorType(ir.IntType(1), LANES))
)


def emit_function(builder: Any, name: str, *vectors: Any) -> Any:
    """One of LLVM's mathematical functions, in each lane."""
    return emit_call(builder, f"llvm.{name}.v{LANES}f32", LLVM_VECTOR, *vectors)


def _comparison(relation: str) -> Callable[..., Any]:
    return primitive(MASK(VECTOR, VECTOR))(
        lambda builder, a, b: builder.fcmp_ordered(relation, a, b)
    )


_unary, _binary = primitive(VECTOR(VECTOR)), primitive(VECTOR(VECTOR, VECTOR))
subtract = _binary(lambda builder, a, b: builder.fsub(a, b))
multiply = _binary(lambda builder, a, b: builder.fmul(a, b))
power = _binary(lambda builder, a, b: emit_function(builder, "pow", a, b))
negate = _unary(lambda builder, a: builder.fneg(a))
absolute = _unary(lambda builder, a: emit_function(builder, "fabs", a))
sqrt = _unary(lambda builder, a: emit_function(builder, "sqrt", a))
stored_integer = _unary(
    lambda builder, a: builder.sitofp(builder.bitcast(a, LLVM_WORDS), LLVM_VECTOR)
)
less, at_most, equal = _comparison("<"), _comparison("<="), _comparison("==")
both = primitive(MASK(MASK, MASK))(lambda builder, a, b: builder.and_(a, b))
either = primitive(MASK(MASK, MASK))(lambda builder, a, b: builder.or_(a, b))


@primitive(VECTOR(MASK, VECTOR, VECTOR))
def where(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(condition, if_true, if_false)


@primitive(VECTOR(VECTOR, int64))
def keep_first(builder: Any, vector: Any, count: Any) -> Any:
    """Zeros in the other lanes."""
    limit = emit_splat(builder, builder.trunc(count, I32))
    kept = builder.icmp_signed("<", LLVM_WORDS(list(range(LANES))), limit)
    return builder.select(kept, vector, LLVM_VECTOR(None))


@primitive(float32(VECTOR))
def sum_of_lanes(builder: Any, vector: Any) -> Any:
    for half in (LANES >> shift for shift in range(1, LANES.bit_length())):
        others = LLVM_WORDS([lane ^ half for lane in range(LANES)])
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, others))
    return builder.extract_element(vector, I32(0))


@primitive(types.void(FLOATS, int64, VECTOR, int64))
def store_first(builder: Any, pointer: Any, offset: Any, vector: Any, count: Any) -> None:
    emit_store(builder, pointer, offset, vector, count)


@subroutine
def load_some(pointer: Floats, offset: int, count: int) -> Any:
    """Up to a whole vector."""
    return load(pointer, offset) if count >= LANES else load_first(pointer, offset, count)


@subroutine
def store_some(pointer: Floats, offset: int, vector: Any, count: int) -> None:
    if count >= LANES:
        store(pointer, offset, vector)
    else:
        store_first(pointer, offset, vector, count)


def _emit_places(builder: Any, pointer: Any, index: Any, step: Any, count: Any) -> list[Any]:
    """The lanes from `count` on repeat the last place, so that nothing needs a branch."""
    last = builder.sub(count, I64(1))
    lanes = (emit_call(builder, "llvm.smin.i64", I64, I64(n), last) for n in range(LANES))
    return [builder.gep(pointer, [builder.mul(builder.add(index, n), step)]) for n in lanes]


@primitive(VECTOR(FLOATS, int64, int64, int64))
def gather(builder: Any, pointer: Any, index: Any, step: Any, count: Any) -> Any:
    """pointer[(index + lane) * step], for the first `count` lanes."""
    vector = LLVM_VECTOR(None)
    for lane, place in enumerate(_emit_places(builder, pointer, index, step, count)):
        vector = builder.insert_element(vector, builder.load(place), I32(lane))
    return vector


@primitive(types.void(FLOATS, int64, int64, VECTOR, int64))
def scatter(builder: Any, pointer: Any, index: Any, step: Any, vector: Any, count: Any) -> None:
    places = _emit_places(builder, pointer, index, step, count)
    for lane in reversed(range(LANES)):  # The lane that owns the repeated place writes it last.
        builder.store(builder.extract_element(vector, I32(lane)), places[lane])
