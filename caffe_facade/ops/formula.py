"""Elementwise formulas, written once and turned into each back end's source.

A formula is a plain function of `Value`s that returns one or several. Calling it on symbols
records its arithmetic, so formulas compose by calling each other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


def _binary(operation: str, swapped: bool = False) -> Callable[[Value, Term], Value]:
    def method(self: Value, other: Term) -> Value:
        return Value(operation, (other, self) if swapped else (self, other))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """One float32 element, or the truth of a comparison."""

    operation: str
    operands: tuple[Term, ...] = ()

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __pow__, __rpow__ = _binary("power"), _binary("power", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("at_most"), _binary("at_most", swapped=True)
    __and__, __or__ = _binary("and"), _binary("or")

    def __neg__(self) -> Value:
        return Value("negate", (self,))

    def __abs__(self) -> Value:
        return Value("abs", (self,))

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its data; use where()")


Term = Value | float
Formula = Callable[..., Term | tuple[Term, ...]]


def where(condition: Value, if_true: Term, if_false: Term) -> Value:
    return Value("where", (condition, if_true, if_false))


def equal(a: Term, b: Term) -> Value:
    return Value("equal", (a, b))


def indicator(condition: Value) -> Value:
    return where(condition, 1.0, 0.0)


def sign(x: Value) -> Value:
    return indicator(x > 0.0) - indicator(x < 0.0)


def maximum(a: Value, b: Term) -> Value:
    """Keeps a NaN in `a`, as C++'s std::max does."""
    return where(a < b, b, a)


def minimum(a: Value, b: Term) -> Value:
    return where(a > b, b, a)


def relu(x: Value, slope: Value) -> Value:
    """A convolution can apply this very formula to its outputs."""
    return maximum(x, 0.0) + slope * minimum(x, 0.0)


def exp(x: Value) -> Value:
    return Value("exp", (x,))


def tanh(x: Value) -> Value:
    return Value("tanh", (x,))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def log1p(x: Value) -> Value:
    return Value("log1p", (x,))


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), without overflow."""
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


def log(x: Value) -> Value:
    return Value("log", (x,))


def sqrt(x: Value) -> Value:
    return Value("sqrt", (x,))


def stored_integer(x: Value) -> Value:
    """The int32 that an op stored in a float's bits, as a number."""
    return Value("stored_integer", (x,))


def identity(*values: Value) -> tuple[Value, ...]:
    return values


def zero() -> float:
    return 0.0


def product(a: Value, b: Value) -> Value:
    return a * b


def quotient(a: Value, b: Value) -> Value:
    return a / b


def difference(a: Value, b: Value) -> Value:
    return a - b


def square(x: Value) -> Value:
    return x * x


def total(first: Value, *others: Value) -> Value:
    return sum(others, first)


def as_tuple(results: Term | tuple[Term, ...]) -> tuple[Term, ...]:
    return results if isinstance(results, tuple) else (results,)


def as_value(term: Term) -> Value:
    return term if isinstance(term, Value) else Value("copy", (term,))


def trace_formula(formula: Formula, count: int) -> tuple[list[Value], set[Value]]:
    """Symbols for so many arguments, and every value that the formula's results are made from."""
    arguments = [Value("argument") for _ in range(count)]
    left = list(as_tuple(formula(*arguments)))
    used: set[Value] = set()
    while left:
        if isinstance(term := left.pop(), Value) and term not in used:
            used.add(term)
            left += term.operands
    return arguments, used


def formula_name(formula: Formula) -> str:
    """For profiles."""
    return str(getattr(formula, "__name__", type(formula).__name__)).lstrip("_")


# Spelled alike in Python and C. A dialect adds the other operations, "constant" and "assign".
_COMMON_SPELLING = {
    "copy": "{}",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negate": "-{}",
    "less": "{} < {}",
    "at_most": "{} <= {}",
    "equal": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
}


def spell(
    formula: Formula, arguments: Sequence[str], dialect: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return statements that compute `formula(*arguments)`, and an expression for each result.

    The statements read all that is needed, so results may then be stored over the arguments.
    """
    spelling = {**_COMMON_SPELLING, **dialect}
    symbols = {Value("argument"): text for text in arguments}
    statements: list[str] = []
    names: dict[Value, str] = {}

    def name_of(term: Term) -> str:
        if not isinstance(term, Value):
            return spelling["constant"].format(repr(float(term)))
        if term not in names:
            text = symbols.get(term) or spelling[term.operation].format(
                *map(name_of, term.operands)
            )
            names[term] = f"v{len(names)}"
            statements.append(spelling["assign"].format(names[term], text))
        return names[term]

    return statements, [name_of(result) for result in as_tuple(formula(*symbols))]
