"""SSD's layers, and pooling over regions of interest."""

from typing import Any

from caffe_facade.layer_types.forks.detection import prior_layouts
from caffe_facade.proto.caffe_pb2 import LayerParameter, PriorBoxParameter
from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import call, quoted, unless


def _pair(options: Any, name: str, stem: str) -> tuple[float, float] | None:
    """(x, y) of an option that is given once or as STEM_w and STEM_h, if at all."""
    across, down = (name, name) if options.HasField(name) else (f"{stem}_w", f"{stem}_h")
    return (getattr(options, across), getattr(options, down)) if options.HasField(down) else None


@converts("PriorBox", "PriorBoxClustered")
def prior_box(site: Site, features: str, image: str) -> str:
    options, fork = site.spec.prior_box_param, site.spec.fork
    priors = prior_layouts.priors_of_a_cell(options, fork)
    shifts, lowered = [(p.right, p.down) for p in priors], [p.is_lowered for p in priors]
    constructor = call(
        "PriorBox",
        [(prior.width, prior.height) for prior in priors],
        variance=tuple(options.variance) or None,
        clip=unless(site.layer.clips, False),
        offset=unless(options.offset, 0.5),
        step=_pair(options, "step", "step"),
        image_size=_pair(options, "img_size", "img"),
        shifts=shifts if any(map(any, shifts)) else None,
        lowered=lowered if any(lowered) else None,
    )
    return site.apply(constructor, features, image)


def _has_polygons(spec: LayerParameter) -> str | None:
    return "use_polygon has no converter." if spec.detection_output_param.use_polygon else None


@converts("DetectionOutput", unless=_has_polygons)
def detection_output(site: Site, *bottoms: str) -> str:
    options = site.spec.detection_output_param
    nms, code_type = options.nms_param, PriorBoxParameter.CodeType.Name(options.code_type)
    has_threshold = options.HasField("confidence_threshold")
    constructor = call(
        "DetectionOutput",
        classes=options.num_classes,
        nms_threshold=nms.nms_threshold,
        confidence_threshold=options.confidence_threshold if has_threshold else None,
        top_k=nms.top_k if nms.HasField("top_k") and nms.top_k >= 0 else None,
        keep_top_k=options.keep_top_k if options.keep_top_k >= 0 else None,
        background=unless(options.background_label_id, 0),
        code_type=None if code_type == "CENTER_SIZE" else quoted(code_type),
        use_variances=unless(not options.variance_encoded_in_target, True),
        clip=unless(options.clip, False),
        eta=unless(nms.eta, 1),
    )
    return site.apply(constructor, *bottoms[:3])  # A fourth is only the image to draw on.


@converts("ROIPooling")
def roi_pooling(site: Site, x: str, rois: str) -> str:
    options = site.spec.roi_pooling_param
    grid, pad = (options.pooled_h, options.pooled_w), unless(options.pad_ratio, 0)
    constructor = call("ROIPool", grid, spatial_scale=options.spatial_scale, pad_ratio=pad)
    return site.apply(constructor, x, rois)


@converts("PSROIPooling")
def position_sensitive_pooling(site: Site, x: str, rois: str) -> str:
    options = site.spec.psroi_pooling_param
    constructor = call("PSROIPool", options.group_size, spatial_scale=options.spatial_scale)
    return site.apply(constructor, x, rois)
