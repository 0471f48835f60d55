"""Describes to a kernel where a convolution's sums go, and what is computed from them first."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from caffe_facade.backends.cpu import loops
from caffe_facade.backends.cpu.kernels import epilogue as kinds
from caffe_facade.backends.cpu.kernels.epilogue import STORE, Finish
from caffe_facade.backends.cpu.kernels.functions import Expression
from caffe_facade.backends.cpu.program import ProgramBuilder, address_of, words_of
from caffe_facade.ops.array import Access, ChannelsLast, DType
from caffe_facade.ops.formula import Term, Value, maximum, relu
from caffe_facade.ops.protocol import Array, Epilogue, Operand, Stage


class Output(NamedTuple):
    finish: Finish
    words: Sequence[int]
    stage: Stage | None = None

    @classmethod
    def plain(cls, address: int, channels: int) -> "Output":
        return cls(STORE, (address, channels))

    @classmethod
    def of(cls, epilogue: Epilogue, stage: Stage) -> "Output":
        """The stage's formula takes the epilogue's result, and then the stage's inputs."""
        (bias, gain, slope), formula = epilogue, stage.formula

        def whole(y: Value, *others: Value) -> Term | tuple[Term, ...]:
            if slope:
                return formula(relu(y, others[0]), *others[1:])
            # A plain ReLU is one instruction, where its formula takes four.
            return formula(y if slope is None else maximum(y, 0.0), *others)

        operands = [slope, *stage.inputs] if slope else stage.inputs
        expression = Expression.of(whole, 1 + len(operands))
        finish = Finish(expression, tuple(map(_kind, operands)), bool(gain), bool(bias))
        vectors = [(address_of(vector), 0) for vector in (gain, bias) if vector]
        return cls(finish, words_of([*vectors, *map(_words, (*operands, *stage.outputs))]), stage)

    @contextmanager
    def after_plain_sums(
        self, program: ProgramBuilder, sizes: tuple[int, int, int]
    ) -> Iterator[int]:
        """For kernels that cannot finish their sums, and have no epilogue: where to put those."""
        if self.stage is None:
            yield self.words[0]
            return
        layout = ChannelsLast(*sizes, DType.FLOAT32)
        with program.workspace(self.stage.outputs[0].size) as (start,):
            yield start
            sums = layout.array(start, Access.READ)
            loops.launch(program, self.stage._replace(inputs=[sums, *self.stage.inputs]))


def _kind(operand: Operand) -> int:
    if not isinstance(operand, Array):
        return kinds.NUMBER
    images, channels, pixels = operand.canonical_strides
    return kinds.ELEMENT if images or pixels else kinds.COLUMN if channels else kinds.ALL


def _words(operand: Operand) -> tuple[float, int]:
    if not isinstance(operand, Array):
        return float(operand), 0
    images, _, pixels = operand.canonical_strides
    return address_of(operand), pixels or images
