"""Pooling with the windows that PyTorch's own modules cannot make."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Pool(nn.Module):
    """Places windows as Caffe does, over two or three axes. With no kernel, there is one window."""

    def __init__(
        self,
        kernel_size: Sequence[int] | None,
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        ceil_mode: bool = True,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode = ceil_mode

    def padded(self, x: Tensor, fill: float) -> tuple[Tensor, Sequence[int]]:
        """x with just the padding that whole windows need, and the size of a window."""
        kernel = self.kernel_size or x.shape[2:]
        pads: list[int] = []
        for size, k, step, pad in zip(x.shape[2:], kernel, self.stride, self.padding, strict=True):
            slack = size + 2 * pad - k
            last = -(-slack // step) if self.ceil_mode else slack // step
            # Only where there is padding does Caffe drop a window that starts beyond the input.
            is_padded = any(self.padding) if len(kernel) == 2 else pad > 0
            if is_padded and last * step >= size + pad:
                last -= 1
            pads = [pad, last * step + k - size - pad, *pads]
        return F.pad(x, pads, value=fill), kernel


class MaxPool(_Pool):
    """A window that is empty gives the lowest finite number."""

    def forward(self, x: Tensor) -> Tensor:
        padded, kernel = self.padded(x, torch.finfo(x.dtype).min)
        pool = F.max_pool2d if len(kernel) == 2 else F.max_pool3d
        return pool(padded, kernel, self.stride)


class MaxPoolWithMask(_Pool):
    """Also returns each maximum's place, as row * width + column, or -1 for an empty window."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        padded, kernel = self.padded(x, torch.finfo(x.dtype).min)
        y, places = F.max_pool2d(padded, kernel, self.stride, return_indices=True)
        rows = places // padded.shape[3] - self.padding[0]
        columns = places % padded.shape[3] - self.padding[1]
        inside = (rows >= 0) & (rows < x.shape[2]) & (columns >= 0) & (columns < x.shape[3])
        return y, torch.where(inside, rows * x.shape[3] + columns, -1)


class AvgPool(_Pool):
    """The divisor counts the padding, but not the part of a window that reaches beyond it."""

    def forward(self, x: Tensor) -> Tensor:
        padded, kernel = self.padded(x, 0)
        pool = F.avg_pool2d if len(kernel) == 2 else F.avg_pool3d
        sums = pool(padded, kernel, self.stride, divisor_override=1)
        divisors = x.new_ones(())
        for axis, count in enumerate(sums.shape[2:]):
            starts = torch.arange(count, device=x.device) * self.stride[axis]
            spans = x.shape[2 + axis] + 2 * self.padding[axis] - starts
            divisors = divisors[..., None] * spans.clamp(max=kernel[axis])
        return sums / divisors


class StochasticPool(_Pool):
    """Training draws each element with a chance of its share of the sum. Testing gives the mean."""

    def forward(self, x: Tensor) -> Tensor:
        padded, (height, width) = self.padded(x, 0)
        windows = padded.unfold(2, height, self.stride[0]).unfold(3, width, self.stride[1])
        windows = windows.flatten(4)
        sums = windows.sum(4)
        if not self.training:
            return windows.square().sum(4) / torch.where(sums > 0, sums, torch.inf)
        is_reached = windows.cumsum(4) >= (torch.rand_like(sums) * sums)[..., None]
        return windows.gather(4, is_reached.byte().argmax(4, keepdim=True))[..., 0]


class SpatialPyramid(nn.Module):
    """Level n pools the image into 2**n bins a side, and the levels stand side by side."""

    def __init__(self, levels: int, pool: type[_Pool]) -> None:
        super().__init__()
        self.levels, self.pool = levels, pool

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        for level in range(self.levels):
            bins = 2**level
            kernel = [math.ceil(size / bins) for size in x.shape[2:]]
            padding = [math.ceil(-size % bins / 2) for size in x.shape[2:]]
            parts.append(self.pool(kernel, kernel, padding).train(self.training)(x))
        return torch.cat([part.flatten(1) for part in parts], dim=1) if parts[1:] else parts[0]
