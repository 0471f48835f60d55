"""Layers that move, choose or resize values, and those that have no input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def crop_like(x: Tensor, like: Tensor, offsets: Sequence[int]) -> Tensor:
    """Cut the last axes of x to the sizes that they have in `like`, starting at `offsets`."""
    for axis, offset in enumerate(offsets, x.dim() - len(offsets)):
        x = x.narrow(axis, offset, like.shape[axis])
    return x


class Reorg(nn.Module):
    """Trades pixels for channels in Darknet's order, which is not that of nn.PixelUnshuffle."""

    def __init__(self, stride: int, reverse: bool = False) -> None:
        super().__init__()
        self.stride, self.reverse = stride, reverse

    def forward(self, x: Tensor) -> Tensor:
        (n, channels, height, width), s = x.shape, self.stride
        fewer = channels // (s * s)
        if self.reverse:
            moved = x.reshape(n, s, s, fewer, height, width).permute(0, 3, 4, 1, 5, 2)
            return moved.reshape(n, fewer, height * s, width * s)
        moved = x.reshape(n, fewer, height, s, width, s).permute(0, 3, 5, 1, 2, 4)
        return moved.reshape(n, channels * s * s, height // s, width // s)


class Interp(nn.Module):
    """Bilinear resizing that keeps the corners, and scales the distance between them."""

    def __init__(self, zoom: int = 1, shrink: int = 1) -> None:
        super().__init__()
        self.zoom, self.shrink = zoom, shrink

    def forward(self, x: Tensor) -> Tensor:
        size = [(n - 1) // self.shrink * self.zoom + 1 for n in x.shape[2:]]
        return F.interpolate(x, size, mode="bilinear", align_corners=True)


class Unpool(nn.Module):
    """Puts each value where a max pooling's mask says, in planes of `size` or x's * scale - cut."""

    def __init__(
        self,
        size: Sequence[int] | None = None,
        scale: Sequence[int] = (2, 2),
        cut: Sequence[int] = (0, 0),
    ) -> None:
        super().__init__()
        self.size, self.scale, self.cut = size, scale, cut

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        size = self.size or [x.shape[2 + i] * self.scale[i] - self.cut[i] for i in range(2)]
        planes = x.new_zeros(*x.shape[:2], size[0] * size[1])
        return planes.scatter(2, mask.flatten(2).long(), x.flatten(2)).unflatten(2, size)


class Filter(nn.Module):
    """Keeps the items of each input for which the last input is not 0."""

    def forward(self, *inputs: Tensor) -> Tensor | list[Tensor]:
        kept = [x[inputs[-1].flatten() != 0] for x in inputs[:-1]]
        return kept if kept[1:] else kept[0]


class Select(nn.Module):
    """Keeps the slices along an axis whose numbers are in the buffer `kept`."""

    def __init__(self, count: int, axis: int = 1) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("kept", torch.arange(count))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(self.axis, self.kept)


class ArgMax(nn.Module):
    """The places of the greatest values along `axis`, or else in each item. The last wins a tie.

    With `values`, those replace the places if there is an axis, and else follow them.
    """

    def __init__(self, top_k: int = 1, axis: int | None = None, values: bool = False) -> None:
        super().__init__()
        self.top_k, self.axis, self.values = top_k, axis, values

    def forward(self, x: Tensor) -> Tensor:
        scores, axis = (x.reshape(len(x), -1), 1) if self.axis is None else (x, self.axis)
        ranked = scores.flip(axis).sort(dim=axis, descending=True, stable=True)
        values, from_end = (part.narrow(axis, 0, self.top_k) for part in ranked)
        places = (scores.shape[axis] - 1 - from_end).float()
        if self.axis is not None:
            return values if self.values else places
        rows = torch.stack([places, values] if self.values else [places], dim=1)
        return rows.reshape(*rows.shape, *[1] * (x.dim() - 3))


class Constant(nn.Module):
    """Returns a tensor that is filled with one value."""

    def __init__(self, shape: Sequence[int], value: float) -> None:
        super().__init__()
        self.register_buffer("filled", torch.full(shape, value), persistent=False)

    def forward(self) -> Tensor:
        return self.filled.clone()


class Learned(nn.Module):
    """Returns its parameter."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self) -> Tensor:
        return self.weight.clone()
