"""The forks' layers that have no family here: SSD's, and those that resize or reorder images."""

from math import inf, prod

import numpy as np

from caffe_facade.onnx_export.builder import BOOL, END, FLOAT, INT64, Value
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.ops.geometry import CENTER_SIZE, CORNER, Detection
from caffe_facade.proto.caffe_pb2 import LayerParameter


@converts("PriorBox", "PriorBoxClustered")
def prior_box(site: Site, *unused: Value) -> Value:
    return site.builder.constant(site.layer.priors.peek(), "priors")


def _has_polygons(spec: LayerParameter) -> str | None:
    reason = "use_polygon has no converter. Remove the layer, and decode its bottoms afterwards."
    return reason if spec.detection_output_param.use_polygon else None


@converts("DetectionOutput", unless=_has_polygons)
def detection_output(
    site: Site, locations: Value, scores: Value, priors: Value, *_: Value
) -> Value:
    """Every candidate gets a row, and masks then choose among the rows."""
    d, builder = site.layer.settings(site.node.bottoms), site.builder
    labels = np.array([label for label in range(d.classes) if label != d.background])
    images = builder.op("Range", 0, scores.op("Shape").op("Gather", 0), 1).cast(FLOAT)
    blanks = images.reshape(-1, 1).op("Pad", [0, 0, 0, 6], -1.0)
    if not (labels.size and d.max_kept):
        return blanks.reshape(1, 1, -1, 7)

    scores, boxes = _candidates(d, labels.tolist(), scores, _decode(d, locations, priors))
    is_adaptive = d.eta < 1 and d.nms_threshold > 0.5
    kept = (_suppress_adaptively if is_adaptive else _suppress)(d, scores, boxes)
    count = labels.size * d.top_k
    scores, kept = scores.reshape(-1, count), kept.reshape(-1, count)
    if 0 <= (most := site.spec.detection_output_param.keep_top_k) < count:
        _best, places = builder.ops("TopK", [kept.op("Where", scores, -inf), [most]], 2, axis=1)
        kept = kept.op("And", _marked(places, scores.op("Shape"), axis=1))

    shape = scores.op("Shape")
    columns = images.reshape(-1, 1), labels.repeat(d.top_k).astype(np.float32), scores
    heads = (builder.op("Expand", column, shape).reshape(-1, 1) for column in columns)
    rows = builder.op("Concat", *heads, boxes.reshape(-1, 4), axis=1)
    # With no detection at all, SSD gives each image a row of -1.
    is_empty = kept.cast(FLOAT).op("ReduceMax", keepdims=0).op("Equal", 0.0)
    chosen = kept.reshape(-1).op("Concat", is_empty.op("Expand", images.op("Shape")), axis=0)
    return rows.op("Concat", blanks, axis=0).op("Compress", chosen, axis=0).reshape(1, 1, -1, 7)


def _decode(d: Detection, locations: Value, priors: Value) -> Value:
    """Corners, as (images, priors, 1 or classes, 4)."""
    corners, variances = priors.slice(0, 0, 1).reshape(2, d.priors, 1, 4).split(0, 2)
    offsets = locations.reshape(0, d.priors, 1 if d.shares_locations else d.classes, 4)
    if d.uses_variances:
        offsets *= variances
    if d.code_type == CORNER:
        return corners + offsets
    low, high = corners.split(3, 2)
    size = high - low
    if d.code_type != CENTER_SIZE:
        return corners + offsets * size.op("Concat", size, axis=3)
    shift, growth = offsets.split(3, 2)
    centre, half = shift * size + (low + high) * 0.5, growth.op("Exp") * size * 0.5
    return (centre - half).op("Concat", centre + half, axis=3)


def _candidates(
    d: Detection, labels: list[int], scores: Value, boxes: Value
) -> tuple[Value, Value]:
    """The best scores and their boxes, in a row for each image and label."""
    by_label = (
        scores.reshape(0, d.priors, d.classes).op("Gather", labels, axis=2).transpose(0, 2, 1)
    )
    scores, places = scores.builder.ops("TopK", [by_label, [d.top_k]], 2, axis=2)
    if not d.shares_locations:
        places = places * d.classes + np.reshape(labels, (-1, 1))
    boxes = boxes.reshape(0, -1, 4).op("GatherND", places.op("Unsqueeze", [3]), batch_dims=1)
    is_finite = boxes.op("ReduceSum", [3], keepdims=0).op("Abs").op("Less", inf)
    scores = is_finite.op("Where", scores, -inf)
    if d.clips:
        boxes = boxes.op("Clip", 0.0, 1.0)
    return scores.reshape(-1, d.top_k), boxes.reshape(-1, d.top_k, 4)


def _suppress(d: Detection, scores: Value, boxes: Value) -> Value:
    """Whether each candidate is kept."""
    # A box that is inside out overlaps nothing. ONNX would turn it right, so make it empty.
    low, high = boxes.split(2, 2)
    upright = low.op("Concat", high.op("Max", low), axis=2)
    limits = [d.max_kept], *np.array([[min(d.nms_threshold, 1.0)], [d.min_score]])
    found = upright.op("NonMaxSuppression", scores.op("Unsqueeze", [1]), *limits)
    places = found.op("Gather", 0, axis=1) * d.top_k + found.op("Gather", 2, axis=1)
    return _marked(places, scores.op("Size").reshape(1), axis=0)


def _suppress_adaptively(d: Detection, scores: Value, boxes: Value) -> Value:
    """As `_suppress`, under a limit that falls with each kept box, which needs a loop."""
    low, high = boxes.split(2, 2)
    areas, numbers = _area(high - low), np.arange(d.top_k, dtype=np.float32)

    def step(worst: Value, limit: Value, score: Value, box: Value, number: Value) -> list[Value]:
        """`worst` is each candidate's greatest overlap with the boxes kept so far."""
        own = number.op("Equal", numbers).op("Where", worst, 0.0).op("ReduceMax", axes=[1])
        # Scan needs shapes, and ONNX Runtime 1.19 infers none for LessOrEqual.
        is_apart = own.op("Less", limit).op("Or", own.op("Equal", limit))
        keeps = score.op("Greater", d.min_score).op("And", is_apart)
        own_low, own_high = box.split(2, 2)
        shared = _area((high.op("Min", own_high) - low.op("Max", own_low)).op("Relu"))
        overlaps = shared / (_area(own_high - own_low) + areas - shared)
        counts = keeps.op("And", shared.op("Greater", 0.0))
        falls = keeps.op("And", limit.op("Greater", 0.5))
        worst = counts.op("Where", worst.op("Max", overlaps), worst)
        return [worst, falls.op("Where", limit * d.eta, limit), keeps.cast(FLOAT)]

    zeros = scores.op("Shape").op("ConstantOfShape")
    by_rank = (
        scores.transpose(1, 0).op("Unsqueeze", [2]),
        boxes.transpose(1, 0, 2).op("Unsqueeze", [2]),
    )
    states = zeros, zeros.slice(1, 0, 1) + d.nms_threshold
    *_, kept = scores.builder.scan(step, states, *by_rank, scores.builder.constant(numbers))
    return kept.transpose(1, 0, 2).cast(BOOL)


def _area(sides: Value) -> Value:
    return sides.op("ReduceProd", axes=[2], keepdims=0)


def _marked(places: Value, shape: Value, axis: int) -> Value:
    """True at the places along an axis, and false elsewhere."""
    ones = places.op("Shape").op("ConstantOfShape") + 1.0
    return shape.op("ConstantOfShape").op("ScatterElements", places, ones, axis=axis).cast(BOOL)


@converts("Permute")
def permute(site: Site, x: Value) -> Value:
    return x.transpose(*site.layer.order)


@converts("ShuffleChannel")
def shuffle_channel(site: Site, x: Value) -> Value:
    """After a Permute, the batch may be on any axis."""
    rank, group = len(x.shape), site.layer.group
    members = -1 if 1 in x.varying else x.shape[1] // group
    groups = x.reshape(0, group, members, *x.sizes(2, rank))
    return groups.transpose(0, 2, 1, *range(3, rank + 1)).reshape(*x.sizes())


@converts("Reorg")
def reorg(site: Site, x: Value) -> Value:
    moved = x.reshape(0, *site.layer.view[1:]).transpose(*site.layer.order)
    return moved.reshape(0, *site.top_shape[1:])


@converts("Interp")
def interp(site: Site, x: Value, pattern: Value | None = None) -> Value:
    options, sizes = (
        site.spec.interp_param,
        site.builder.vector([*x.sizes(0, 2), *site.top_shape[2:]]),
    )
    if options.pad_beg or options.pad_end:
        x = x.op("Slice", [-options.pad_beg] * 2, [options.pad_end or END] * 2, [2, 3])
    return x.op(
        "Resize", None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners"
    )


@converts("Upsample")
def upsample(site: Site, x: Value, mask: Value | None = None) -> Value:
    if mask is None:
        scales = np.array([1, 1, *site.layer.scales], np.float32)
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return x.op("Resize", None, scales, mode="nearest", **rounding)
    size = site.top_shape[2:]
    planes = site.builder.vector([*x.sizes(0, 2), prod(size)]).op("ConstantOfShape")
    planes = planes.op("ScatterElements", mask.merge(2, 4).cast(INT64), x.merge(2, 4), axis=2)
    return planes.reshape(0, 0, *size)
