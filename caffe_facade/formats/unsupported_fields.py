"""Fields of forks that would change results if they were ignored.

They are in messages that several layer types share, and are refused in those that do not obey them.
"""

import os
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager

from google.protobuf.message import Message

from caffe_facade.errors import CaffeError, DefinitionError
from caffe_facade.formats.forks import origin
from caffe_facade.formats.outline import outline
from caffe_facade.formats.prototxt import read_text
from caffe_facade.formats.sniff import Kind
from caffe_facade.proto.caffe_pb2 import LayerParameter, LossParameter

# By the message that holds them, each with what it would do.
SOURCE_FIELDS = {
    "transform_param": {
        "resize_param": "resizing images",
        "noise_param": "adding noise to images",
        "distort_param": "distorting colours",
        "expand_param": "placing images on a larger canvas",
        "crop_h": "a crop that is not square",
        "crop_w": "a crop that is not square",
        "crop_height": "a crop that is not square",
        "crop_width": "a crop that is not square",
        "scale_factors": "rescaling images at random",
        "multi_scale": "crops of random sizes",
        "fix_crop": "crops at fixed places",
        "is_flow": "mirroring optical flow",
        "flow": "mirroring optical flow",
    },
    "data_param": {"shuffle": "shuffling a database"},
    "image_data_param": {
        "label_type": "labels of another kind",
        "new_dim": "resizing the shorter side",
        "bicubic": "bicubic resizing",
        "min_height": "enlarging small images",
        "min_width": "enlarging small images",
    },
}
LOSS_FIELDS = {
    "loss_param": {
        "weight_by_label_freqs": "weighing the classes",
        "class_weighting": "weighing the classes",
        "normalization": "dividing by a PRE_FIXED number",
        "label_smoothing": "SoftmaxWithLoss's label smoothing",
    },
    "softmax_param": {"normalize_type": "a norm in place of the softmax"},
}
_SHAPES = dict.fromkeys(["kernel_shape", "stride_shape", "pad_shape"], "video-caffe's windows")
WINDOW_FIELDS = {
    "convolution_param": _SHAPES,
    "pooling_param": {
        **_SHAPES,
        **dict.fromkeys(["kernel_sizes", "strides", "pads"], "a window over three axes"),
    },
}


class FieldError(DefinitionError):
    """It knows which field of which layer is meant, so that `located_in` can find the line."""

    def __init__(
        self,
        message: str,
        layer: LayerParameter | None = None,
        path: tuple[str, ...] = (),
        value: str | None = None,
    ) -> None:
        """`value` picks one of a repeated field's entries."""
        super().__init__(message)
        self.layer, self.path, self.value, self.has_line = layer, path, value, False


@contextmanager
def located_in(source: str) -> Iterator[None]:
    """As `errors.located`, with the line and column if the error can be found in `source`."""
    try:
        yield
    except CaffeError as error:
        place = source
        if isinstance(error, FieldError) and not error.has_line:
            text = read_text(source, Kind.TEXT) if os.path.isfile(source) else ""
            if entry := outline(text).entry_of(error.layer, error.path, error.value):
                place, error.has_line = f"{source}:{entry.line}:{entry.column}", True
        error.args = (f"{place}: {error}",)
        raise


def refused_fields(
    layer: LayerParameter, fields: Mapping[str, Mapping[str, str]], obeyed: Container[str]
) -> Iterator[FieldError]:
    """A field that is set to its default asks for nothing."""
    for group, effects in fields.items():
        options = getattr(layer, group)
        for field, value in options.ListFields():
            # The other values of a loss's normalization are BVLC Caffe's.
            is_stock = field.name == "normalization" and value != LossParameter.PRE_FIXED
            asks = field.name in effects and value != field.default_value and not is_stock
            if asks and f"{group}.{field.name}" not in obeyed:
                yield _refusal(layer, (group, field.name), options, effects[field.name])


def _refusal(
    layer: LayerParameter | None, path: tuple[str, ...], options: Message, effect: str
) -> FieldError:
    remedy = (
        ", or write a layer that does it and add it with @caffe.register_layer" if layer else ""
    )
    where = " in this type" if layer else ""
    return FieldError(
        f"{'.'.join(path)} asks for {effect}, which is not implemented{where}. "
        f"{origin(path[-1], options.DESCRIPTOR.name)}Remove it to do without{remedy}.",
        layer,
        path,
    )
