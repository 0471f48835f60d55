"""Layers that treat each element on its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Threshold(nn.Module):
    """1 where x exceeds the threshold, and 0 elsewhere."""

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, x: Tensor) -> Tensor:
        return (x > self.threshold).to(x.dtype)


class Insanity(nn.Module):
    """Training divides each negative element by a random number. Testing uses the mean slope."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return torch.where(x > 0, x, x / torch.empty_like(x).uniform_(self.low, self.high))
        return F.leaky_relu(x, math.log(self.high / self.low) / (self.high - self.low))
