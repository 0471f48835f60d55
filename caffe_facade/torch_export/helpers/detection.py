"""SSD's prior boxes and detections, and pooling over regions of interest."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


class PriorBox(nn.Module):
    """Boxes around each cell of a feature map, as shares of the image's size.

    Returns (1, 2, 4 * boxes): their corners, then their variances. Every pair is (x, y) in pixels.
    `sizes` has one for each box of a cell, which `shifts` moves from the cell's centre, or if the
    box is `lowered` from the cell's lower edge.
    """

    def __init__(
        self,
        sizes: Sequence[tuple[float, float]],
        variance: Sequence[float] = (0.1,),
        clip: bool = False,
        offset: float = 0.5,
        step: tuple[float, float] | None = None,
        image_size: tuple[int, int] | None = None,
        shifts: Sequence[tuple[float, float]] = ((0, 0),),
        lowered: Sequence[bool] = (False,),
    ) -> None:
        super().__init__()
        self.sizes, self.variance, self.clip, self.shifts = sizes, variance, clip, shifts
        self.step, self.image_size = step, image_size
        self.offsets = [(offset, 1 if is_low else offset) for is_low in lowered]

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        height, width = features.shape[2:]
        # Each row is (x, y). There are few numbers, and doubles round as Caffe's do.
        cells = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).double()
        whole = cells.new_tensor(self.image_size or (image.shape[3], image.shape[2]))
        step = cells.new_tensor(self.step or (whole[0] / width, whole[1] / height))
        sizes, offsets, shifts = map(cells.new_tensor, (self.sizes, self.offsets, self.shifts))
        centres = (cells[:, None] + offsets) * step + shifts
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=2) / whole.repeat(2)
        if self.clip:
            corners = corners.clamp(0, 1)
        variances = cells.new_tensor(self.variance).expand_as(corners)
        return torch.stack([corners, variances]).reshape(1, 2, -1).to(features)


class DetectionOutput(nn.Module):
    """Decodes SSD's boxes, and drops those that overlap a better one of their class.

    Returns (1, 1, detections, 7), with rows of (image, label, score, x1, y1, x2, y2). If the batch
    has no detection at all, each image gets a row of its number and six times -1.
    """

    def __init__(
        self,
        classes: int,
        nms_threshold: float,
        confidence_threshold: float = -torch.inf,
        top_k: int | None = None,
        keep_top_k: int | None = None,
        background: int = 0,
        code_type: str = "CENTER_SIZE",
        use_variances: bool = True,
        clip: bool = False,
        eta: float = 1,
    ) -> None:
        super().__init__()
        self.classes, self.background = classes, background
        self.nms_threshold, self.eta = nms_threshold, eta
        self.confidence_threshold = confidence_threshold
        self.top_k, self.keep_top_k = top_k, keep_top_k
        self.code_type, self.use_variances, self.clip = code_type, use_variances, clip

    def forward(self, locations: Tensor, confidences: Tensor, priors: Tensor) -> Tensor:
        corners, variances = priors[0].reshape(2, -1, 1, 4)
        offsets = locations.detach().reshape(len(locations), len(corners), -1, 4)
        boxes = self.decode(offsets * variances if self.use_variances else offsets, corners)
        boxes = boxes.expand(-1, -1, self.classes, -1)
        scores = confidences.detach().reshape(boxes.shape[:3])
        rows = torch.cat([self.detect(n, boxes[n], scores[n]) for n in range(len(boxes))])
        if not len(rows):
            rows = scores.new_full((len(scores), 7), -1)
            rows[:, 0] = torch.arange(len(scores))
        return rows[None, None]

    def decode(self, offsets: Tensor, priors: Tensor) -> Tensor:
        low, high = priors.chunk(2, dim=-1)
        size = high - low
        if self.code_type == "CORNER":
            return priors + offsets
        if self.code_type == "CORNER_SIZE":
            return priors + offsets * size.repeat(1, 1, 2)
        centre = offsets[..., :2] * size + (low + high) / 2
        half = offsets[..., 2:].exp() * size / 2
        return torch.cat([centre - half, centre + half], dim=-1)

    def detect(self, image: int, boxes: Tensor, scores: Tensor) -> Tensor:
        """One image's rows, by label and falling score."""
        found = [scores.new_empty(0, 7)]
        for label in range(self.classes):
            if label == self.background:
                continue
            rows = torch.cat([scores[:, label, None], boxes[:, label]], dim=1)
            rows = rows[rows[:, 0] > self.confidence_threshold]
            rows = rows[rows[:, 0].argsort(descending=True, stable=True)[: self.top_k]]
            rows = rows[rows[:, 1:].sum(1).isfinite()]
            if self.clip:
                rows[:, 1:].clamp_(0, 1)
            rows = rows[self.suppress(rows[:, 1:])]
            found.append(torch.cat([rows.new_tensor([image, label]).expand(len(rows), 2), rows], 1))
        rows = torch.cat(found)
        best = rows[:, 2].argsort(descending=True, stable=True)[: self.keep_top_k]
        return rows[best.sort().values]

    def suppress(self, boxes: Tensor) -> list[int]:
        """Which of the boxes to keep. They come best first."""
        low, high = boxes[:, :2], boxes[:, 2:]
        areas = (high - low).prod(1)
        worst = torch.zeros_like(areas)  # Each box's greatest overlap with one that is kept.
        limit = self.nms_threshold
        kept: list[int] = []
        while len(kept) != self.keep_top_k and len(free := (worst <= limit).nonzero()):
            kept.append(best := int(free[0]))
            shared = (high.minimum(high[best]) - low.maximum(low[best])).clamp(min=0).prod(1)
            overlaps = shared / (areas + areas[best] - shared)
            worst = torch.where(shared > 0, worst.maximum(overlaps), worst)
            worst[: best + 1] = torch.nan  # These are settled, and NaN is within no limit.
            if limit > 0.5:
                limit *= self.eta
        return kept


def _rounded(x: Tensor) -> Tensor:
    """Halves go away from zero. Tensor.round sends them to the even neighbour."""
    return (x.double().abs() + 0.5).floor().copysign(x).float()


def _region_bins(
    x: Tensor, rois: Tensor, start: Tensor, length: Tensor, shift: Tensor, grid: Sequence[int]
) -> Iterator[list[Tensor]]:
    """For each region, the part of x in each of its bins, row by row.

    A region is `length` long and begins at `start`, and its edges move by `shift` once they are
    rounded. Those hold an (x, y) for each region.
    """
    is_finite = rois[:, 1:].sum(1, keepdim=True).isfinite()
    spans = []
    for axis, parts in (1, grid[0]), (0, grid[1]):
        # A last bit can move an edge by a pixel, so these steps round just as Caffe's do.
        step = (length[:, axis, None] / parts).double()
        edges = (torch.arange(parts + 1) * step + start[:, axis, None]).float()
        ends = torch.stack([edges[:, :-1].floor(), edges[:, 1:].ceil()], dim=2)
        ends = (ends + shift[:, axis, None, None]).clamp(0, x.shape[3 - axis])
        spans.append(torch.where(is_finite[..., None], ends, 0).long().tolist())
    for image, rows, columns in zip(rois[:, 0].long().tolist(), *spans, strict=True):
        planes = x[image]
        yield [planes[:, a:b, c:d] for a, b in rows for c, d in columns]


class ROIPool(nn.Module):
    """The maximum in each bin of each region. A region is a row of (image, x1, y1, x2, y2)."""

    def __init__(self, grid: Sequence[int], spatial_scale: float, pad_ratio: float = 0) -> None:
        super().__init__()
        self.grid, self.spatial_scale, self.pad_ratio = grid, spatial_scale, pad_ratio

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        rois = rois.detach().flatten(1).float().cpu()
        pad = (rois[:, 3:] - rois[:, 1:3] + 1) * self.pad_ratio
        low = _rounded((rois[:, 1:3] - pad) * self.spatial_scale)
        high = _rounded((rois[:, 3:] + pad) * self.spatial_scale)
        length, empty, pooled = (high - low + 1).clamp(min=1), x.new_zeros(x.shape[1]), []
        for bins in _region_bins(x, rois, torch.zeros_like(low), length, low, self.grid):
            maxima = [part.flatten(1).max(1).values if part.numel() else empty for part in bins]
            pooled.append(torch.stack(maxima, dim=1))
        return torch.stack(pooled).unflatten(2, self.grid)


class PSROIPool(nn.Module):
    """Each bin of each region, (image, x1, y1, x2, y2), is the mean of a channel of its own."""

    def __init__(self, group_size: int, spatial_scale: float) -> None:
        super().__init__()
        self.grid, self.spatial_scale = (group_size, group_size), spatial_scale

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        rois = rois.detach().flatten(1).float().cpu()
        start = _rounded(rois[:, 1:3]) * self.spatial_scale
        length = ((_rounded(rois[:, 3:]) + 1) * self.spatial_scale - start).clamp(min=0.1)
        count, pooled = self.grid[0] * self.grid[1], []
        for bins in _region_bins(x, rois, start, length, torch.zeros_like(start), self.grid):
            parts = [part[n::count].flatten(1) for n, part in enumerate(bins)]
            means = [part.sum(1) / max(part.shape[1], 1) for part in parts]
            pooled.append(torch.stack(means, dim=1))
        return torch.stack(pooled).unflatten(2, self.grid)
