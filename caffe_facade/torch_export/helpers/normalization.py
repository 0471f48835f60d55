"""Layers that divide by a local or a stored measure of size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FrozenBatchNorm(nn.BatchNorm2d):
    """Uses its stored statistics in training too, and never updates them."""

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class BatchStatisticsNorm(nn.Module):
    """Batch normalisation that uses the batch's own statistics in testing too."""

    def __init__(self, channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.movedim(1, -1)
        variance, mean = torch.var_mean(rows.flatten(0, -2), dim=0, correction=0)
        rows = (rows - mean) / (variance + self.eps).sqrt()
        return (rows if self.weight is None else rows * self.weight + self.bias).movedim(-1, 1)


class MVN(nn.Module):
    """Standardises each channel of each item, or with `across_channels` each item."""

    def __init__(
        self, across_channels: bool = False, normalize_variance: bool = True, eps: float = 1e-9
    ) -> None:
        super().__init__()
        self.axis = 1 if across_channels else 2
        self.normalize_variance, self.eps = normalize_variance, eps

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(*x.shape[: self.axis], -1)
        rows = rows - rows.mean(-1, keepdim=True)
        if self.normalize_variance:
            norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
            rows = rows / (norms / math.sqrt(rows.shape[-1]) + self.eps)
        return rows.reshape(x.shape)


class WithinChannelLRN(nn.Module):
    """Local response normalisation over a square of pixels in each channel."""

    def __init__(self, size: int, alpha: float, beta: float) -> None:
        super().__init__()
        self.size, self.alpha, self.beta = size, alpha, beta

    def forward(self, x: Tensor) -> Tensor:
        means = F.avg_pool2d(x * x, self.size, stride=1, padding=self.size // 2)
        return x * (1 + self.alpha * means) ** -self.beta


class L2Norm(nn.Module):
    """Divides each pixel, or with `across_spatial` each item, by its norm, and then scales it."""

    def __init__(self, scales: int, across_spatial: bool = False, eps: float = 1e-10) -> None:
        super().__init__()
        self.across_spatial, self.eps = across_spatial, eps
        self.weight = nn.Parameter(torch.ones(scales))

    def forward(self, x: Tensor) -> Tensor:
        axes = tuple(range(1, x.dim())) if self.across_spatial else 1
        norms = (x.square().sum(axes, keepdim=True) + self.eps).sqrt()
        return x / norms * self.weight.reshape(-1, *[1] * (x.dim() - 2))


class UnitNorm(nn.Module):
    """Divides each pixel by its L1 or L2 norm over the channels, and may return the norms too."""

    def __init__(self, p: int = 2, return_norms: bool = False) -> None:
        super().__init__()
        self.p, self.return_norms = p, return_norms

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        norms = (x.abs().pow(self.p).sum(1, keepdim=True) + 1e-6) ** (1 / self.p)
        return (x / norms, norms) if self.return_norms else x / norms
