"""Layers in the two formats that came before `layer`. Both are listed under `layers`.

A V1 layer has an enum for a type. A V0 layer is nested in one, with all its options side by side.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import Message

from caffe_facade.errors import DefinitionError
from caffe_facade.proto.caffe_pb2 import LayerParameter, V1LayerParameter

# Other V1 types are today's names in capitals, with underscores between the words.
_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BN": "BN",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "NONE": "",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
# Other V0 types are the V1 names in small letters.
_V0_TYPES = {
    "conv": "CONVOLUTION",
    "images": "IMAGE_DATA",
    "innerproduct": "INNER_PRODUCT",
    "pool": "POOLING",
}
# The message that takes each V0 type's options, and the options that the type has.
_V0_OPTIONS = {
    "concat": ("concat_param", "concat_dim"),
    "conv": (
        "convolution_param",
        "num_output biasterm weight_filler bias_filler pad kernelsize group stride",
    ),
    "data": ("data_param", "source batchsize rand_skip"),
    "dropout": ("dropout_param", "dropout_ratio"),
    "hdf5_data": ("hdf5_data_param", "source batchsize"),
    "images": (
        "image_data_param",
        "source batchsize rand_skip shuffle_images new_height new_width",
    ),
    "infogain_loss": ("infogain_loss_param", "source"),
    "innerproduct": ("inner_product_param", "num_output biasterm weight_filler bias_filler"),
    "lrn": ("lrn_param", "local_size alpha beta k"),
    "pool": ("pooling_param", "pad kernelsize stride pool"),
    "window_data": (
        "window_data_param",
        "source batchsize det_fg_threshold det_bg_threshold det_fg_fraction det_context_pad "
        "det_crop_mode",
    ),
}
_V0_RENAMED = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_V0_UNUSED = ("new_num", "new_channels")
_TRANSFORM_OPTIONS = ("scale", "mean_file", "crop_size", "mirror")
_SOURCE_OPTIONS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
}
# The old lists with an entry for each blob, and their fields in `param`.
_PER_BLOB = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


def upgrade_layers(old: Sequence[V1LayerParameter], losses: list[str]) -> Iterator[LayerParameter]:
    """Whatever has no place in today's format is described in `losses`."""
    paddings: dict[str, V1LayerParameter] = {}  # By the blob that they were the last to write.
    for entry in old:
        layer = None
        if entry.layer.type != "padding":
            layer = _from_v0(entry, losses) if entry.HasField("layer") else _from_v1(entry)
            for name in paddings.keys() & entry.bottom:
                _absorb_padding(paddings[name], layer)
            if layer.type == "Crop":
                # Only forks had it in these formats, and theirs aligns itself as HED's does.
                layer.fork = "hed"
            yield layer
        for name in entry.top:
            paddings.pop(name, None)
            if layer is None:
                paddings[name] = entry


def _from_v1(old: V1LayerParameter) -> LayerParameter:
    layer = LayerParameter()
    for field, value in old.ListFields():
        if field.name == "type":
            layer.type = _current_type(V1LayerParameter.LayerType.Name(value))
        else:
            _carry_over(layer, field.name, value)
    if layer.type in _SOURCE_OPTIONS:
        options = getattr(layer, _SOURCE_OPTIONS[layer.type])
        for name in filter(options.HasField, _TRANSFORM_OPTIONS):
            setattr(layer.transform_param, name, getattr(options, name))
            options.ClearField(name)
    return layer


def _from_v0(entry: V1LayerParameter, losses: list[str]) -> LayerParameter:
    old, layer = entry.layer, LayerParameter(bottom=entry.bottom, top=entry.top)
    message, options = _V0_OPTIONS.get(old.type, ("", ""))
    for field, value in old.ListFields():
        name = _V0_RENAMED.get(field.name, field.name.removeprefix("det_"))
        if name == "type":
            v1_type = _V0_TYPES.get(value, value.upper())
            known = v1_type in V1LayerParameter.LayerType.DESCRIPTOR.values_by_name
            layer.type = _current_type(v1_type) if known else value
            if not known:
                losses.append(f"layer {old.name!r} has the unknown type {value!r}")
        elif name in ("name", "blobs", f"{old.type}_param", *_PER_BLOB):
            _carry_over(layer, name, value)
        elif name in _TRANSFORM_OPTIONS:
            _assign(layer.transform_param, name, value)
        elif field.name in options.split():
            _assign(getattr(layer, message), name, value)
        elif name not in _V0_UNUSED:
            losses.append(f"layer {old.name!r} ({old.type}) has no use for {field.name}")
    return layer


def _absorb_padding(padding: V1LayerParameter, layer: LayerParameter) -> None:
    counts = {len(padding.bottom), len(padding.top), len(layer.bottom)}
    if layer.type not in ("Convolution", "Pooling") or counts != {1}:
        raise DefinitionError(
            f"the padding layer {padding.layer.name!r} feeds layer {layer.name!r} ({layer.type}), "
            "but it can pad only the one bottom of a conv or pool layer."
        )
    options = layer.pooling_param if layer.type == "Pooling" else layer.convolution_param
    options.ClearField("pad")
    _assign(options, "pad", padding.layer.pad)
    layer.bottom[0] = padding.bottom[0]


def _current_type(v1_type: str) -> str:
    return _V1_TYPES.get(v1_type, v1_type.title().replace("_", ""))


def _carry_over(layer: LayerParameter, name: str, value: Any) -> None:
    if name not in _PER_BLOB:
        _assign(layer, name, value)
        return
    for index, entry in enumerate(value):
        spec = layer.param[index] if index < len(layer.param) else layer.param.add()
        setattr(spec, _PER_BLOB[name], entry)


def _assign(message: Message, name: str, value: Any) -> None:
    """Set a field of any kind. A list may take one number, as a convolution's `pad` does."""
    field = getattr(message, name)
    if isinstance(field, Message):
        field.CopyFrom(value)
        field.SetInParent()
    elif hasattr(field, "extend"):
        field.extend([value] if isinstance(value, int) else value)
    else:
        setattr(message, name, value)
