"""Symbolic values whose arithmetic writes LLVM, for the kernels that are generated.

A generated kernel is a Python function that is called once, on these values. So Python's own `for`
and `if` run during that call, and unroll or specialize the code. `loop` and `when` stand for what
happens when the kernel runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from caffe_facade.backends.cpu.kernels.primitives import (
    F32,
    I32,
    I64,
    LANES,
    LLVM_VECTOR,
    LLVM_WORDS,
    emit_call,
    emit_call_address,
    emit_load,
    emit_mask,
    emit_splat,
    emit_store,
)

current_builder: ContextVar[Any] = ContextVar("current_builder")
builder = current_builder.get


class Symbol:
    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm

    def __bool__(self) -> bool:
        raise TypeError("its value is not known until the kernel runs; use when() or select()")

    def operand(self, other: Self | float) -> Any:
        return other.llvm if isinstance(other, Symbol) else self.llvm.type(other)


Kind = TypeVar("Kind", bound=Symbol)


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[[Kind, Kind | float], Kind]:
    def method(self: Kind, other: Kind | float) -> Kind:
        operands = (self.llvm, self.operand(other))[:: -1 if swapped else 1]
        return type(self)(getattr(builder(), instruction)(*operands))

    return method


def _comparison(instruction: str, relation: str) -> Callable[[Kind, Kind | float], Truth]:
    def method(self: Kind, other: Kind | float) -> Truth:
        return Truth(getattr(builder(), instruction)(relation, self.llvm, self.operand(other)))

    return method


class Truth(Symbol):
    """One, or one for each lane."""

    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")

    def __invert__(self) -> Truth:
        return Truth(builder().not_(self.llvm))


class Int(Symbol):
    """64 bits. Division rounds towards zero."""

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    __lt__, __le__, __gt__, __ge__, equals = (
        _comparison("icmp_signed", relation) for relation in ("<", "<=", ">", ">=", "==")
    )

    @classmethod
    def of(cls, number: Int | int) -> Int:
        return number if isinstance(number, Int) else cls(I64(number))

    def __divmod__(self, other: Int | int) -> tuple[Int, Int]:
        return self // other, self % other

    def parts_of(self, size: Int | int) -> Int:
        """How many of that size it takes to hold so many."""
        return (self + size - 1) // size

    def converted(self) -> Real:
        """As a float, in every lane."""
        return Real(builder().sitofp(self.llvm, F32)).in_every_lane()

    def bits(self) -> Real:
        """Its lower half as a float's bits, in every lane."""
        return Real(builder().bitcast(builder().trunc(self.llvm, I32), F32)).in_every_lane()

    def call(self, task: Int | int, scratch: Pointer, *arguments: Argument) -> None:
        """Run the kernel at this address."""
        self.call_with(task, scratch, table_of(*arguments))

    def call_with(self, task: Int | int, scratch: Pointer, words: Table) -> None:
        emit_call_address(builder(), self.llvm, Int.of(task).llvm, scratch.llvm, words.llvm)


def least(a: Int, b: Int | int) -> Int:
    return select(a < b, a, Int.of(b))


def greatest(a: Int, b: Int | int) -> Int:
    return select(a > b, a, Int.of(b))


class Real(Symbol):
    """A vector of LANES floats, unless it is said to be a single one."""

    __add__, __sub__ = _arithmetic("fadd"), _arithmetic("fsub")
    __mul__, __truediv__ = _arithmetic("fmul"), _arithmetic("fdiv")
    __lt__, __le__, __gt__, equals = (
        _comparison("fcmp_ordered", relation) for relation in ("<", "<=", ">", "==")
    )

    @classmethod
    def of(cls, number: Real | float) -> Real:
        if isinstance(number, Real):
            return number
        with np.errstate(over="ignore"):
            return cls(LLVM_VECTOR([float(np.float32(number))] * LANES))

    def operand(self, other: Real | float) -> Any:
        return Real.of(other).llvm

    def __neg__(self) -> Real:
        return Real(builder().fneg(self.llvm))

    def apply(self, function: str, *others: Real | float) -> Real:
        """One of LLVM's mathematical functions."""
        name, operands = f"llvm.{function}.v{LANES}f32", map(self.operand, others)
        return Real(emit_call(builder(), name, LLVM_VECTOR, self.llvm, *operands))

    def fma(self, factor: Real | float, term: Real | float) -> Real:
        """self * factor + term, in one instruction where the CPU has it."""
        return self.apply("fmuladd", factor, term)

    def in_every_lane(self) -> Real:
        """Of a single float."""
        return Real(emit_splat(builder(), self.llvm))

    @property
    def words(self) -> Any:
        """Its bits, as LLVM's integers."""
        return builder().bitcast(self.llvm, LLVM_WORDS)

    @classmethod
    def of_words(cls, words: Any) -> Real:
        return cls(builder().bitcast(words, LLVM_VECTOR))

    def first_lanes(self, count: Int | None) -> Real:
        """With zeros in the others."""
        if count is None:
            return self
        return select(Truth(emit_mask(builder(), count.llvm)), self, Real.of(0))


Count = Int | int | None  # Limits an access to the first lanes. None stands for all.


class _Address(Symbol):
    def __add__(self, elements: Int | int) -> Self:
        return type(self)(builder().gep(self.llvm, [Int.of(elements).llvm]))

    @property
    def address(self) -> Int:
        return Int(builder().ptrtoint(self.llvm, I64))


class Pointer(_Address):
    """To floats."""

    @classmethod
    def at(cls, address: Int) -> Pointer:
        return cls(builder().inttoptr(address.llvm, F32.as_pointer()))

    def load(self, count: Count = None) -> Real:
        """The other lanes hold zeros."""
        if not isinstance(count, int):
            return Real(
                emit_load(builder(), self.llvm, I64(0), None if count is None else count.llvm)
            )
        short = builder().load(self._to_short_vector(count), align=4)
        lanes = LLVM_WORDS([min(lane, count) for lane in range(LANES)])
        return Real(builder().shuffle_vector(short, short.type(None), lanes))

    def store(self, vector: Real, count: Count = None) -> None:
        if count is None:
            emit_store(builder(), self.llvm, I64(0), vector.llvm)
        elif isinstance(count, int):
            lanes = ir.VectorType(I32, count)(list(range(count)))
            short = builder().shuffle_vector(vector.llvm, vector.llvm, lanes)
            builder().store(short, self._to_short_vector(count), align=4)
        else:
            for is_whole in branches(count >= LANES):  # Masked stores are slow.
                emit_store(
                    builder(), self.llvm, I64(0), vector.llvm, None if is_whole else count.llvm
                )

    def _to_short_vector(self, count: int) -> Any:
        return builder().bitcast(self.llvm, ir.VectorType(F32, count).as_pointer())

    def __getitem__(self, index: Int | int) -> Real:
        """A single float."""
        return Real(builder().load((self + index).llvm))

    def __setitem__(self, index: Int | int, single: Real) -> None:
        builder().store(single.llvm, (self + index).llvm)

    def prefetch(self, cache: int = 1) -> None:
        """Start bringing its line to that level. Any address will do."""
        hints = I32(0), I32(4 - cache), I32(1)
        emit_call(builder(), "llvm.prefetch.p0", ir.VoidType(), self.llvm, *hints)

    def clear(self, count: Int) -> None:
        """It may run on to the end of a vector."""
        for i in loop(0, count, LANES):
            (self + i).store(Real.of(0))

    def as_table(self) -> Table:
        return Table(builder().bitcast(self.llvm, I64.as_pointer()))


class Table(_Address):
    """A pointer to integers."""

    @classmethod
    def at(cls, address: Int) -> Table:
        return cls(builder().inttoptr(address.llvm, I64.as_pointer()))

    def __getitem__(self, index: Int | int) -> Int:
        return Int(builder().load((self + index).llvm))

    def __setitem__(self, index: Int | int, number: Int | int) -> None:
        builder().store(Int.of(number).llvm, (self + index).llvm)


Argument = Int | int | Pointer | Table | Sequence["Argument"]


def table_of(*arguments: Argument) -> Table:
    """On the stack, with a word for each number or address."""
    words = list(_words(arguments))
    table = Table(cgutils.alloca_once(builder(), I64, len(words)))
    for index, word in enumerate(words):
        table[index] = word
    return table


def _words(argument: Argument) -> Iterator[Int | int]:
    if isinstance(argument, Sequence):
        for each in argument:
            yield from _words(each)
    elif isinstance(argument, _Address):
        yield argument.address
    else:
        yield argument


class Variable(Generic[Kind]):
    """Carries a value out of a branch, or from one round of a loop to the next."""

    def __init__(self, start: Kind) -> None:
        self._kind, self._slot = type(start), cgutils.alloca_once_value(builder(), start.llvm)

    @property
    def value(self) -> Kind:
        return self._kind(builder().load(self._slot))

    @value.setter
    def value(self, new: Kind) -> None:
        builder().store(new.llvm, self._slot)


def select(condition: Truth, if_true: Kind, if_false: Kind) -> Kind:
    return type(if_true)(builder().select(condition.llvm, if_true.llvm, if_false.llvm))


@contextmanager
def when(condition: Truth) -> Iterator[None]:
    with builder().if_then(condition.llvm):
        yield


def branches(condition: Truth) -> Iterator[bool]:
    """The body of a `for` over this is written twice: for the condition, and for its opposite."""
    with builder().if_else(condition.llvm) as blocks:
        for holds, block in zip((True, False), blocks, strict=True):
            with block:
                yield holds


@contextmanager
def as_long_as(condition: Callable[[], Truth]) -> Iterator[None]:
    test, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().llvm, body, end)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(end)


def loop(start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
    """As `range`, with a positive step. The body of the `for` is written once."""
    index = Variable(Int.of(start))
    with as_long_as(lambda: index.value < stop):
        yield (current := index.value)
        index.value = Int(builder().add(current.llvm, Int.of(step).llvm, flags=["nsw"]))


def vectors_of(length: Int) -> Iterator[tuple[Int, Int | None]]:
    """The start and `count` of each vector. The body is written again for an incomplete one."""
    whole = length // LANES * LANES
    for i in loop(0, whole, LANES):
        yield i, None
    with when(whole < length):
        yield whole, length - whole
