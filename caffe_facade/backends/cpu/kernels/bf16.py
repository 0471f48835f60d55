"""AVX512-BF16 in generated kernels: rounding to bf16, storing it, and multiplying pairs of it."""

from typing import Any

from llvmlite import ir

from caffe_facade.backends.cpu.kernels.emitter import Count, Int, Pointer, Real, branches, builder
from caffe_facade.backends.cpu.kernels.primitives import (
    F32,
    I32,
    LANES,
    LLVM_VECTOR,
    LLVM_WORDS,
    emit_call,
    emit_mask,
)

_I16 = ir.IntType(16)
LLVM_HALVES = ir.VectorType(_I16, LANES)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's type for bf16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def rounded(x: Real) -> Any:
    """The bits of the nearest bf16, with ties to even, as `LLVM_HALVES`."""
    name, kind = "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFloat(), LANES)
    return builder().bitcast(emit_call(builder(), name, kind, x.llvm), LLVM_HALVES)


def dot_of_pairs(a: Real, b: Real, total: Real) -> Real:
    """To each lane of `total`, add the products of both halves."""
    pairs = (builder().bitcast(x.llvm, ir.VectorType(_BFloat(), 2 * LANES)) for x in (a, b))
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return Real(emit_call(builder(), name, LLVM_VECTOR, total.llvm, *pairs))


def paired(lower: Real, upper: Real) -> Real:
    """Each lane holds both, rounded."""
    order = [lane + half for lane in range(LANES) for half in (0, LANES)]
    lanes = ir.VectorType(I32, 2 * LANES)(order)
    return Real.of_words(builder().shuffle_vector(rounded(lower), rounded(upper), lanes))


def lower_halves(pairs: Real) -> Real:
    return Real.of_words(builder().and_(pairs.words, LLVM_WORDS([0xFFFF] * LANES)))


class NarrowPointer(Pointer):
    """To bf16, in which its offsets count. It can store floats, and load one pair."""

    @classmethod
    def at(cls, address: Int) -> "NarrowPointer":
        return cls(builder().inttoptr(address.llvm, _I16.as_pointer()))

    def __getitem__(self, index: Int | int) -> Real:
        """That element and the next, as the bits of a single float."""
        place = builder().bitcast((self + index).llvm, F32.as_pointer())
        return Real(builder().load(place, align=2))

    def store(self, vector: Real, count: Count = None) -> None:
        emit, halves = builder(), rounded(vector)
        place = emit.bitcast(self.llvm, LLVM_HALVES.as_pointer())
        for is_whole in [True] if count is None else branches(Int.of(count) >= LANES):
            if is_whole or count is None:
                emit.store(halves, place, align=2)
            else:
                name, mask = (
                    f"llvm.masked.store.v{LANES}i16.p0",
                    emit_mask(emit, Int.of(count).llvm),
                )
                emit_call(emit, name, ir.VoidType(), halves, place, I32(2), mask)


def narrow_if(is_bf16: bool, pointer: Pointer) -> Pointer:
    """A kernel's arguments point to floats until it says otherwise."""
    return NarrowPointer.at(pointer.address) if is_bf16 else pointer
