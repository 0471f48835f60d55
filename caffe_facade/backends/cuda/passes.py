"""The three passes of a convolution, in the terms that cuDNN and the built-in kernels share."""

import enum
from math import prod
from typing import NamedTuple

from caffe_facade.ops.array import Access, Array, ChannelsLast, DType
from caffe_facade.ops.geometry import Convolution, Shape


class Pass(enum.Enum):
    FORWARD = "forward pass"
    INPUT_GRAD = "input gradient"
    WEIGHT_GRAD = "weight gradient"


class Operands(NamedTuple):
    """A number, such as an address, for each of the three arrays or its gradient."""

    x: int
    weights: int
    y: int


class Task(NamedTuple):
    shape: Convolution
    kind: Pass
    accumulate: bool = False  # Only for the weight gradient.
    channels_last: DType | None = None  # The type of all three operands, if they lie so.
    # Whether cuDNN goes on to add a bias to a forward pass's result, and then to apply a ReLU.
    adds_bias: bool = False
    rectifies: bool = False

    def __str__(self) -> str:
        shape = self.shape
        settings = {"stride": (shape.stride, 1), "pad": (shape.pad, 0)}
        settings |= {"dilation": (shape.dilation, 1), "group": ((shape.groups,), 1)}
        unusual = [f"{name} {_by(ns)}" for name, (ns, usual) in settings.items() if {*ns} - {usual}]
        return (
            f"{self.kind.value} of {shape.out_channels} {_by(shape.kernel)} filters"
            + f" ({', '.join(unusual)})" * bool(unusual)
            + f" on {_by((shape.images, shape.in_channels, *shape.in_size))}"
            + (f", channels last in {self.dtype.value[0]}" if self.channels_last else "")
            + ", with bias" * self.adds_bias
            + " and ReLU" * self.rectifies
        )

    @property
    def dtype(self) -> DType:
        return self.channels_last or DType.FLOAT32

    def arrays(self, addresses: Operands) -> list[Array]:
        """Its channels-last operands, with their addresses in place of storages."""
        operands = zip(self.shape.operand_sizes, addresses, strict=True)
        return [ChannelsLast(*sizes, self.dtype).array(at, Access.READ) for sizes, at in operands]

    @property
    def is_depthwise(self) -> bool:
        return self.shape.groups > 1 and self.shape.group_inputs == 1

    @property
    def counts(self) -> Operands:
        return Operands(*map(prod, self.shape.operand_sizes))

    @property
    def result(self) -> str:
        """The name of the operand that is written."""
        return {Pass.FORWARD: "y", Pass.INPUT_GRAD: "x", Pass.WEIGHT_GRAD: "weights"}[self.kind]


class EpilogueArguments(NamedTuple):
    """A `Epilogue` as the kernels take it. An address of 0 leaves that part out."""

    gain: int = 0
    bias: int = 0
    rectify: bool = False
    slope: float = 0.0


NO_EPILOGUE = EpilogueArguments()


def _by(sizes: Shape) -> str:
    return "x".join(map(str, sizes))
