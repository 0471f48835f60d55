"""Products with weights, scales and biases, and what convolutions need around them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize


class TransposedLinear(nn.Module):
    """As nn.Linear, with a weight of shape (inputs, outputs)."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(inputs, outputs)))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


class NormalizedLinear(nn.Linear):
    """Scales each row of its weight to length 1 before it applies it."""

    def forward(self, x: Tensor) -> Tensor:
        lengths = (self.weight.square().sum(1, keepdim=True) + 1e-6).sqrt()
        return F.linear(x, self.weight / lengths, self.bias)


class BiasedEmbedding(nn.Embedding):
    """Adds a bias to each row that it looks up."""

    def __init__(self, rows: int, outputs: int) -> None:
        super().__init__(rows, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, indices: Tensor) -> Tensor:
        return super().forward(indices) + self.bias


def _aligned(small: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shaped to broadcast over the axes of x from `axis` on."""
    return small.reshape(small.shape + (1,) * (x.dim() - axis - small.dim()))


class Scale(nn.Module):
    """x * weight + bias, where both span the axes of x from `axis` on."""

    def __init__(self, shape: int | Sequence[int], axis: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.axis = axis
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = x * _aligned(self.weight, x, self.axis)
        return y if self.bias is None else y + _aligned(self.bias, x, self.axis)


class Bias(nn.Module):
    """x + bias, which spans the axes of x from `axis` on."""

    def __init__(self, shape: int | Sequence[int], axis: int = 1) -> None:
        super().__init__()
        self.axis = axis
        self.bias = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + _aligned(self.bias, x, self.axis)


class _Reshaped(nn.Module):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, parameter: Tensor) -> Tensor:
        return parameter.reshape(self.shape)


def share_reshaped(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Have a layer use another's parameter, under the shape of its own."""
    shape = getattr(layer, name).shape
    setattr(layer, name, parameter)
    parametrize.register_parametrization(layer, name, _Reshaped(shape), unsafe=True)


def pad_to(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Lengthen the last axes with zeros to at least `sizes`, as Caffe lets a kernel overhang."""
    missing = [max(size - x.shape[-axis], 0) for axis, size in enumerate(reversed(sizes), 1)]
    return F.pad(x, [pad for end in missing for pad in (0, end)])


class Im2col(nn.Module):
    """Gives each channel a channel for each tap of the kernel, which slides over the last axes."""

    def __init__(
        self,
        kernel_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
    ) -> None:
        super().__init__()
        self.windows = list(zip(kernel_size, stride, dilation, strict=True))
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        rank = len(self.windows)
        first = x.dim() - rank
        x = F.pad(x, [pad for pad in reversed(self.padding) for _ in range(2)])
        for axis, (kernel, stride, dilation) in enumerate(self.windows, first):
            x = x.unfold(axis, (kernel - 1) * dilation + 1, stride)[..., ::dilation]
        taps = range(first + rank, x.dim())
        x = x.permute(*range(first), *taps, *range(first, first + rank))
        return x.flatten(first - 1, first - 1 + rank)
