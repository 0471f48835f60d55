"""The layers of optical flow nets."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Correlation(nn.Module):
    """Compares each patch of one image with the shifted patches of another: a channel a shift."""

    def __init__(
        self, kernel_size: int, max_shift: int, shift_step: int, stride: int, padding: int
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.max_shift = max_shift
        self.shifts = range(-(max_shift // shift_step) * shift_step, max_shift + 1, shift_step)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        most = self.max_shift
        a, b = F.pad(a, [self.padding - most] * 4), F.pad(b, [self.padding] * 4)
        products = [
            (a * b.narrow(2, most + down, a.shape[2]).narrow(3, most + right, a.shape[3])).mean(1)
            for down in self.shifts
            for right in self.shifts
        ]
        return F.avg_pool2d(torch.stack(products, dim=1), self.kernel_size, self.stride)


def pixel_grid(x: Tensor) -> Tensor:
    """The column and the row of each pixel of x, as (images, 2, height, width)."""
    rows, columns = (torch.arange(size).to(x) for size in x.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy")).expand(len(x), -1, -1, -1)


def sample_at(x: Tensor, points: Tensor) -> Tensor:
    """Bilinear samples at points like those of `pixel_grid`. Beyond its edges, x fades to 0."""
    sides = x.new_tensor([x.shape[3], x.shape[2]])
    return F.grid_sample(x, (points.movedim(1, 3) * 2 + 1) / sides - 1, align_corners=False)


def warp_by(x: Tensor, flow: Tensor) -> Tensor:
    """Samples x where the flow moves each pixel to, and gives 0 where that is outside."""
    points = pixel_grid(x) + flow
    last = x.new_tensor([x.shape[3] - 1, x.shape[2] - 1])[:, None, None]
    return sample_at(x, points) * ((points >= 0) & (points <= last)).all(1, keepdim=True)
