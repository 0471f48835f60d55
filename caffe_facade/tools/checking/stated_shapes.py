"""What a data layer's options say of the shapes of its tops, for when its data is absent."""

from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import LayerParameter

# The block of options that has each type's batch size.
_BLOCKS = {
    **dict.fromkeys(["Data", "AnnotatedData"], "data_param"),
    **dict.fromkeys(["ImageData", "ImageLabelmapData", "ImageSegData"], "image_data_param"),
    "DenseImageData": "dense_image_data_param",
    "VideoData": "video_data_param",
    "WindowData": "window_data_param",
}


def stated_shapes(spec: LayerParameter, channels_of_weights: int | None) -> list[Shape]:
    """Those of its first tops, as far as they are known."""
    if spec.type not in _BLOCKS:
        return []
    batch = getattr(spec, _BLOCKS[spec.type]).batch_size
    images = batch, _channels(spec) or channels_of_weights or 0, *_size(spec)
    return with_labels(spec, images) if all(images) else []


def with_labels(spec: LayerParameter, images: Shape) -> list[Shape]:
    items, sides = images[:1], images[2:]
    if spec.type in ("Data", "ImageData", "WindowData"):
        has_several = spec.fork in ("posenet", "caffe_ocr")  # Only the data says how many.
        return [images] if has_several else [images, items]
    if spec.type == "AnnotatedData":  # Its labels are almost always boxes, of any number.
        return [images, (1, 1, 1, 8)] if spec.HasField("annotated_data_param") else [images]
    if spec.type == "VideoData":
        return [images, (*items, 1, 1, 1)]
    if spec.type in _BLOCKS:
        divisor = max(spec.dense_image_data_param.label_divide_factor, 1)
        return [images, (*items, 1, *(side // divisor for side in sides)), (*items, 1, 1, 2)]
    return [images]


def _size(spec: LayerParameter) -> Shape:
    transform, options = spec.transform_param, getattr(spec, _BLOCKS[spec.type])
    resize = transform.resize_param
    # The last step that sets a size comes first.
    sizes = [
        (transform.crop_size, transform.crop_size),
        (transform.crop_h, transform.crop_w),
        (transform.crop_height, transform.crop_width),
        (getattr(options, "crop_height", 0), getattr(options, "crop_width", 0)),
        (0, 0) if resize.resize_mode == resize.FIT_SMALL_SIZE else (resize.height, resize.width),
        (getattr(options, "new_height", 0), getattr(options, "new_width", 0)),
    ]
    return next(filter(all, sizes), (0, 0))


def _channels(spec: LayerParameter) -> int | None:
    transform, options = spec.transform_param, getattr(spec, _BLOCKS[spec.type])
    if spec.type == "VideoData":
        per_frame = 2 if options.modality == options.FLOW else 1 if options.grayscale else 3
        return int(per_frame * options.new_length * options.num_segments)
    if hasattr(options, "is_color"):
        return 3 if options.is_color else 1
    if transform.force_color or transform.force_gray:
        return 3 if transform.force_color else 1
    return len(transform.mean_value) if len(transform.mean_value) > 1 else None
