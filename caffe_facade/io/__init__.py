"""pycaffe's `caffe.io`: arrays to and from messages, and images on their way into a net."""

from importlib import import_module
from typing import TYPE_CHECKING

from caffe_facade.errors import UsageError
from caffe_facade.io.loading import load_image, load_pixels
from caffe_facade.io.messages import (
    array_to_blobproto,
    array_to_datum,
    arraylist_to_blobprotovector_str,
    blobproto_to_array,
    blobprotovector_str_to_arraylist,
    datum_to_array,
)
from caffe_facade.io.resizing import oversample, resize_image
from caffe_facade.io.transformer import Transformer
from caffe_facade.proto import caffe_pb2

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "caffe_pb2",
    "datum_to_array",
    "load_image",
    "load_pixels",
    "oversample",
    "resize_image",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """pycaffe's module imports these from other packages, and scripts take them from it."""
        if name == "np":
            return import_module("numpy")
        if name == "zoom":
            return import_module("scipy.ndimage").zoom
        if name not in ("resize", "skimage"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            import skimage.io
            import skimage.transform
        except ImportError:
            raise UsageError(f"io.{name} is scikit-image's: pip install scikit-image") from None
        return skimage if name == "skimage" else skimage.transform.resize
