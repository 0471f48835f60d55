"""The forks' layers that have no family here: SSD's, and those that resize or reorder images."""

from math import inf

import numpy as np

from caffe_facade.layer_types.forks.detection.box_geometry import around
from caffe_facade.onnx_export.builder import BOOL, END, FLOAT, INT64, Size, Value, at_most
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.ops.geometry import CENTER_SIZE, CORNER, Detection
from caffe_facade.proto.caffe_pb2 import LayerParameter


@converts("PriorBox", "PriorBoxClustered", any_size=True)
def prior_box(site: Site, cells: Value, image: Value) -> Value:
    if (cells.varying | image.varying).isdisjoint([2, 3]):
        return site.builder.constant(site.layer.priors.peek(), "priors")
    options, priors, builder = site.spec.prior_box_param, site.layer.cell, site.builder
    # Each of these has a number for each of a box's x1, y1, x2 and y2.
    stated_image = [options.img_size or side for side in (options.img_w, options.img_h)] * 2
    stated_steps = [options.step or side for side in (options.step_w, options.step_h)] * 2
    whole = builder.reals(stated_image if all(stated_image) else image.sizes(2)[::-1] * 2)
    counts = builder.reals(cells.sizes(2)[::-1] * 2)
    steps = np.array(stated_steps) if all(stated_steps) else whole / counts
    sizes, shifts, is_lowered = priors[:, :2], priors[:, 2:4], priors[:, 4]
    offsets = np.tile(np.where(np.outer(is_lowered, [0, 1]), 1, options.offset), 2)
    rows = builder.count_to(cells.size(2)).reshape(-1, 1, 1, 1) * np.array([0.0, 1, 0, 1])
    columns = builder.count_to(cells.size(3)).reshape(-1, 1, 1) * np.array([1.0, 0, 1, 0])
    corners = ((rows + columns + offsets) * steps + around(shifts, sizes)) / whole
    if site.layer.clips:
        corners = corners.op("Clip", 0.0, 1.0)
    variances = builder.op("Expand", np.array(options.variance or [0.1]), corners.op("Shape"))
    return corners.op("Concat", variances, axis=0).reshape(1, 2, -1)


def _has_polygons(spec: LayerParameter) -> str | None:
    reason = "use_polygon has no converter. Stop before it, and decode its bottoms afterwards."
    return reason if spec.detection_output_param.use_polygon else None


@converts("DetectionOutput", unless=_has_polygons, any_size=True)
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

    top_k: Size = d.top_k  # The candidates of one class in one image.
    if priors.varying:
        nms = site.spec.detection_output_param.nms_param
        top_k = priors.merge(2, len(priors.shape)).measure(2, 3) // 4
        top_k = at_most(top_k, nms.top_k) if nms.HasField("top_k") and nms.top_k >= 0 else top_k
    scores, boxes = _candidates(d, top_k, labels.tolist(), scores, _decode(d, locations, priors))
    is_adaptive = d.eta < 1 and d.nms_threshold > 0.5
    most = site.spec.detection_output_param.keep_top_k
    if is_adaptive:
        kept = _suppress_adaptively(d, top_k, scores, boxes)
    else:
        kept = _suppress(d, top_k, top_k if most < 0 else at_most(top_k, most), scores, boxes)
    count = top_k * labels.size
    scores, kept = scores.reshape(-1, count), kept.reshape(-1, count)
    if most >= 0 and (isinstance(count, Value) or most < count):
        ranked = kept.op("Where", scores, -inf), builder.vector([at_most(count, most)])
        _best, places = builder.ops("TopK", ranked, 2, axis=1)
        kept = kept.op("And", _marked(places, scores.op("Shape"), axis=1))

    shape, by_label = scores.op("Shape"), labels.reshape(-1, 1).astype(np.float32)
    classes = builder.op("Expand", by_label, builder.vector([1, top_k])).reshape(-1)
    columns = images.reshape(-1, 1), classes, scores
    heads = (builder.op("Expand", column, shape).reshape(-1, 1) for column in columns)
    rows = builder.op("Concat", *heads, boxes.reshape(-1, 4), axis=1)
    # With no detection at all, SSD gives each image a row of -1.
    is_empty = kept.cast(FLOAT).op("ReduceMax", keepdims=0).op("Equal", 0.0)
    chosen = kept.reshape(-1).op("Concat", is_empty.op("Expand", images.op("Shape")), axis=0)
    return rows.op("Concat", blanks, axis=0).op("Compress", chosen, axis=0).reshape(1, 1, -1, 7)


def _decode(d: Detection, locations: Value, priors: Value) -> Value:
    """Corners, as (images, priors, 1 or classes, 4)."""
    corners, variances = priors.slice(0, 0, 1).reshape(2, -1, 1, 4).split(0, 2)
    offsets = locations.reshape(0, -1, 1 if d.shares_locations else d.classes, 4)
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
    d: Detection, top_k: Size, labels: list[int], scores: Value, boxes: Value
) -> tuple[Value, Value]:
    """The best scores and their boxes, in a row for each image and label."""
    by_label = scores.reshape(0, -1, d.classes).op("Gather", labels, axis=2).transpose(0, 2, 1)
    scores, places = scores.builder.ops(
        "TopK", [by_label, scores.builder.vector([top_k])], 2, axis=2
    )
    if not d.shares_locations:
        places = places * d.classes + np.reshape(labels, (-1, 1))
    boxes = boxes.reshape(0, -1, 4).op("GatherND", places.op("Unsqueeze", [3]), batch_dims=1)
    is_finite = boxes.op("ReduceSum", [3], keepdims=0).op("Abs").op("Less", inf)
    scores = is_finite.op("Where", scores, -inf)
    if d.clips:
        boxes = boxes.op("Clip", 0.0, 1.0)
    return scores.reshape(-1, top_k), boxes.reshape(-1, top_k, 4)


def _suppress(d: Detection, top_k: Size, max_kept: Size, scores: Value, boxes: Value) -> Value:
    """Whether each candidate is kept."""
    # A box that is inside out overlaps nothing. ONNX would turn it right, so make it empty.
    low, high = boxes.split(2, 2)
    upright = low.op("Concat", high.op("Max", low), axis=2)
    limits = (
        scores.builder.vector([max_kept]),
        *np.array([[min(d.nms_threshold, 1.0)], [d.min_score]]),
    )
    found = upright.op("NonMaxSuppression", scores.op("Unsqueeze", [1]), *limits)
    places = found.op("Gather", 0, axis=1) * top_k + found.op("Gather", 2, axis=1)
    return _marked(places, scores.op("Size").reshape(1), axis=0)


def _suppress_adaptively(d: Detection, top_k: Size, scores: Value, boxes: Value) -> Value:
    """As `_suppress`, under a limit that falls with each kept box, which needs a loop."""
    low, high = boxes.split(2, 2)
    areas, numbers = _area(high - low), scores.builder.count_to(top_k)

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
    *_, kept = scores.builder.scan(step, states, *by_rank, numbers)
    return kept.transpose(1, 0, 2).cast(BOOL)


def _area(sides: Value) -> Value:
    return sides.op("ReduceProd", axes=[2], keepdims=0)


def _marked(places: Value, shape: Value, axis: int) -> Value:
    """True at the places along an axis, and false elsewhere."""
    ones = places.op("Shape").op("ConstantOfShape") + 1.0
    return shape.op("ConstantOfShape").op("ScatterElements", places, ones, axis=axis).cast(BOOL)


@converts("Permute", any_size=True)
def permute(site: Site, x: Value) -> Value:
    return x.transpose(*site.layer.order)


@converts("ShuffleChannel", any_size=True)
def shuffle_channel(site: Site, x: Value) -> Value:
    """After a Permute, the batch may be on any axis."""
    rank, group = len(x.shape), site.layer.group
    members = -1 if 1 in x.varying else x.shape[1] // group
    groups = x.reshape(0, group, members, *x.sizes(2, rank))
    return groups.transpose(0, 2, 1, *range(3, rank + 1)).reshape(*x.sizes())


@converts("Reorg", any_size=True)
def reorg(site: Site, x: Value) -> Value:
    (_, channels, height, width), s = x.sizes(), site.spec.reorg_param.stride
    fewer = channels // (s * s)
    view: tuple[Size, ...]
    if site.spec.reorg_param.reverse:
        view, shape = (s, s, fewer, height, width), (fewer, height * s, width * s)
    else:
        view, shape = (fewer, height, s, width, s), (channels * (s * s), height // s, width // s)
    return x.reshape(0, *view).transpose(*site.layer.order).reshape(0, *shape)


@converts("Interp", any_size=True)
def interp(site: Site, x: Value, pattern: Value | None = None) -> Value:
    options = site.spec.interp_param
    factors = sum(map(options.HasField, ("shrink_factor", "zoom_factor")))
    size: list[Size] = [options.height, options.width]
    if pattern:
        size = pattern.sizes(2)
    elif factors == 1 or not (options.HasField("height") and options.HasField("width")):
        gaps = (n + (options.pad_beg + options.pad_end - 1) for n in x.sizes(2))
        size = [n // options.shrink_factor * options.zoom_factor + 1 for n in gaps]
    sizes = site.builder.vector([*x.sizes(0, 2), *size])
    if options.pad_beg or options.pad_end:
        x = x.op("Slice", [-options.pad_beg] * 2, [options.pad_end or END] * 2, [2, 3])
    return x.op(
        "Resize", None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners"
    )


def has_one_size(spec: LayerParameter) -> str | None:
    if spec.type == "Unpooling" or spec.upsample_param.upsample_h:
        return "it states its top's size, which fits the mask of one input size only."
    return None


@converts("Upsample", any_size=has_one_size)
def upsample(site: Site, x: Value, mask: Value | None = None) -> Value:
    if mask is None:
        scales = np.array([1, 1, *site.layer.scales], np.float32)
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return x.op("Resize", None, scales, mode="nearest", **rounding)
    options, (down, across) = site.spec.upsample_param, site.layer.scales
    height, width = x.size(2) * down - options.pad_out_h, x.size(3) * across - options.pad_out_w
    if has_one_size(site.spec):
        height, width = site.top_shape[2:]
    planes = site.builder.vector([*x.sizes(0, 2), height * width]).op("ConstantOfShape")
    planes = planes.op("ScatterElements", mask.merge(2, 4).cast(INT64), x.merge(2, 4), axis=2)
    return planes.reshape(0, 0, height, width)
