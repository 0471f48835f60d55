"""pycaffe's `caffe.io`: arrays to and from messages, and images on their way into a net."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe_facade.backends.limits import require_blob_shape
from caffe_facade.backends.protocol import HostArray
from caffe_facade.errors import ShapeError, UsageError, located
from caffe_facade.formats.blobs import read_raw, read_shape, write_blob
from caffe_facade.formats.files import AnyPath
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
    "oversample",
    "resize_image",
]

_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's weights, which are not OpenCV's.
_URL_SCHEMES = ("http://", "https://", "ftp://", "file://")


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> NDArray[np.float64]:
    """The data or the diff of a message, such as a mean file's."""
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    is_raw = not (values or return_diff) and blob.raw_data
    array = np.array(read_raw(blob) if is_raw else values, np.float64)
    return _shaped(array, read_shape(blob), "blob")


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> caffe_pb2.BlobProto:
    """A message of the array's shape, with its values as float32."""
    blob = caffe_pb2.BlobProto()
    write_blob(blob, np.asarray(arr), None if diff is None else np.asarray(diff))
    return blob


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    """Serialize arrays as one BlobProtoVector."""
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[NDArray[np.float64]]:
    """The arrays of a serialized BlobProtoVector."""
    return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(str).blobs]


def array_to_datum(arr: NDArray[Any], label: int | None = None) -> caffe_pb2.Datum:
    """A database record of a (channels, height, width) array: bytes if uint8, else floats."""
    if arr.ndim != 3:
        raise ShapeError(f"A datum is (channels, height, width), but the array is {arr.shape}.")
    datum = caffe_pb2.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2])
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(arr.astype(float).ravel().tolist())
    if label is not None:
        if int(label) != label:
            raise TypeError(f"A datum's label is a whole number, not {label!r}.")
        datum.label = int(label)
    return datum


def datum_to_array(datum: caffe_pb2.Datum) -> NDArray[Any]:
    """A record's (channels, height, width) array, of uint8 or float64."""
    shape = (datum.channels, datum.height, datum.width)
    if datum.data:
        pixels = np.frombuffer(datum.data, np.uint8).copy()
        return _shaped(pixels, shape, "encoded datum" if datum.encoded else "datum")
    return _shaped(np.array(datum.float_data, np.float64), shape, "datum")


def _shaped(values: NDArray[Any], shape: tuple[int, ...], kind: str) -> NDArray[Any]:
    with located(f"The {kind}"):
        require_blob_shape(shape)
    if values.size != prod(shape):
        raise ShapeError(f"The {kind} has shape {shape}, but holds {values.size} values.")
    return values.reshape(shape)


class Transformer:
    """Turns images into a net's input and back. `inputs` maps blob names to their shapes.

    The steps are: resize, transpose, swap channels, multiply by the raw scale, subtract the mean,
    multiply by the input scale. Each but the first applies once its setter has been called.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, float] = {}

    @classmethod
    def _for_images(cls, name: str, shape: Sequence[int], **settings: Any) -> Self:
        """One for channels-last images, with a setter called for each setting that is not None."""
        if len(shape) != 4:
            raise ShapeError(f"Images need an input of four axes, but {name!r} is {shape}.")
        transformer = cls({name: shape})
        for setting, value in {"transpose": (2, 0, 1), **settings}.items():
            if value is not None:
                getattr(transformer, f"set_{setting}")(name, value)
        return transformer

    def preprocess(self, in_: str, data: ArrayLike) -> HostArray:
        """A (height, width, channels) image as one item of the blob `in_`. `data` is unchanged."""
        size = self._shape(in_)[2:]
        image = np.array(data, np.float32)
        if image.shape[:2] != size:
            image = resize_image(image, size)
        if (axes := self.transpose.get(in_)) is not None:
            image = image.transpose(axes)
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image[channels, :, :]
        if (raw_scale := self.raw_scale.get(in_)) is not None:
            image *= raw_scale
        if (mean := self.mean.get(in_)) is not None:
            image -= mean
        if (input_scale := self.input_scale.get(in_)) is not None:
            image *= input_scale
        return image

    def deprocess(self, in_: str, data: ArrayLike) -> NDArray[Any]:
        """Undo every step of `preprocess` but the resizing."""
        self._shape(in_)
        image = np.array(data)
        # pycaffe drops every axis of size 1, and then cannot transpose a grey image.
        keeps_axes = in_ in self.transpose and image.size == prod(image.shape[-3:])
        image = image.reshape(image.shape[-3:]) if keeps_axes else image.squeeze()
        if (input_scale := self.input_scale.get(in_)) is not None:
            image /= input_scale
        if (mean := self.mean.get(in_)) is not None:
            image += mean
        if (raw_scale := self.raw_scale.get(in_)) is not None:
            image /= raw_scale
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image[np.argsort(channels)]
        if (axes := self.transpose.get(in_)) is not None:
            image = image.transpose(np.argsort(axes))
        return image

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Reorder an image's axes. (2, 0, 1) puts the channels first."""
        if len(order) != (axes := len(self._shape(in_)) - 1):
            raise UsageError(f"An item of {in_!r} has {axes} axes, but the order is {order}.")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the channels, once they come first. (2, 1, 0) turns RGB into BGR."""
        if len(order) != (channels := self._shape(in_)[1]):
            raise UsageError(f"{in_!r} has {channels} channels, but their order is {order}.")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Multiply before the mean is subtracted. 255 suits nets that were trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """Subtract a value for each channel, or a (channels, height, width) image."""
        item, given = self._shape(in_)[1:], np.asarray(mean)
        planes = given[np.newaxis] if given.ndim == 2 else given
        if planes.ndim not in (1, 3) or len(planes) != item[0]:
            raise ShapeError(
                f"The mean has shape {given.shape}, but {in_!r} needs {item[:1]} or {item}."
            )
        if given.ndim == 1:
            given = given[:, np.newaxis, np.newaxis]
        elif planes.shape != item:
            given = resize_image(planes.transpose(1, 2, 0), item[1:]).transpose(2, 0, 1)
        self.mean[in_] = given

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Multiply after the mean is subtracted."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise UsageError(f"{name!r} is not one of the net inputs: {list(self.inputs)}.")
        return tuple(self.inputs[name])


def load_image(filename: AnyPath | IO[bytes], color: bool = True) -> HostArray:
    """A file, URL or stream as float32 in [0, 1], of shape (height, width, 3) in RGB order.

    Without `color` it has one channel. Transparency and EXIF orientation are ignored.
    """
    name, content = _fetch(filename)
    with located(name):
        pixels = _samples(content)
        most = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
        if pixels.ndim == 3 and not color:
            pixels = np.einsum("hwc,c->hw", pixels, _LUMINANCE)
        image: HostArray = np.divide(pixels, most, out=np.empty(pixels.shape, np.float32))
        if image.ndim == 2:
            image = np.repeat(image[..., np.newaxis], 3 if color else 1, axis=2)
    return image


def _fetch(source: AnyPath | IO[bytes]) -> tuple[str, bytes]:
    """A name for errors, and the content. A missing file raises what it does in pycaffe."""
    if not isinstance(source, str | bytes | os.PathLike):
        with suppress(AttributeError, OSError):
            source.seek(0)
        return str(getattr(source, "name", "The stream")), source.read()
    name = os.fsdecode(source)
    if name.startswith(_URL_SCHEMES):
        from urllib.request import urlopen

        with urlopen(name) as response:
            return name, response.read()
    with open(name, "rb") as stream:
        return name, stream.read()


def _samples(content: bytes) -> NDArray[Any]:
    """(height, width), or (height, width, 3), in the type whose range they are scaled by."""
    from caffe_facade.data.image_files import Tag, open_image, stored_colors, tiff_tag, turned

    with open_image(content) as image:
        orientation = tiff_tag(image, Tag.Orientation) or 1
        if image.format == "TIFF" and image.mode in ("RGB", "RGBA"):
            pixels = stored_colors(content, image)[..., :3]
        elif image.mode == "I" and image.format in ("PNG", "PPM"):  # Pillow widens their 16 bits.
            pixels = np.asarray(image, np.uint16)
        elif image.mode == "I" and tiff_tag(image, Tag.BitsPerSample) == (16,):
            pixels = np.asarray(image, np.int16)
        elif image.mode in ("L", "RGB", "F") or image.mode.startswith("I"):
            pixels = np.asarray(image)
        else:
            pixels = np.asarray(image.convert("RGBA"))[..., :3]
    # Pillow turns a TIFF upright, and scikit-image does not. All but two turns undo themselves.
    planes = turned(
        np.atleast_3d(pixels).transpose(2, 0, 1), {6: 8, 8: 6}.get(orientation, orientation)
    )
    return planes[0] if pixels.ndim == 2 else planes.transpose(1, 2, 0)


def resize_image(im: ArrayLike, new_dims: Iterable[int], interp_order: int = 1) -> HostArray:
    """Resize a (height, width, channels) image to a height, a width and perhaps channels.

    One or three channels are resized as by scikit-image, which blurs before it shrinks. Any other
    number is resized as by `scipy.ndimage.zoom`, which aligns the corner pixels and does not blur.
    """
    image, size = np.asarray(im), tuple(int(side) for side in new_dims)
    if image.ndim != 3 or not image.size or len(size) not in (2, 3) or min(size) < 1:
        raise ShapeError(
            f"Cannot resize an image of shape {image.shape} to {size}. That takes a (height, "
            "width, channels) array, and a height and a width, all of them positive."
        )
    zoom = _zoom_smoothly if image.shape[2] in (1, 3) else _zoom_by_corners
    if size[2:] in ((), image.shape[2:]):  # Plane by plane is the same, and quicker.
        resized = np.dstack([zoom(p, size[:2], interp_order) for p in image.transpose(2, 0, 1)])
    else:
        resized = zoom(image, size, interp_order)
    if zoom is _zoom_smoothly and interp_order > 1:  # Splines overshoot.
        resized = resized.clip(image.min(), image.max())
    return resized.astype(np.float32)


def _zoom_smoothly(array: NDArray[Any], shape: Sequence[int], order: int) -> NDArray[Any]:
    from scipy import ndimage

    zoom = np.divide(shape, array.shape)
    sigma = np.maximum(0, (1 / zoom - 1) / 2)
    blurred = ndimage.gaussian_filter(array.astype(np.float64), sigma, mode="mirror")
    return np.asarray(ndimage.zoom(blurred, zoom, order=order, mode="mirror", grid_mode=True))


def _zoom_by_corners(array: NDArray[Any], shape: Sequence[int], order: int) -> NDArray[Any]:
    from scipy import ndimage

    zoom = np.divide(shape, array.shape)
    return np.asarray(ndimage.zoom(array, zoom, order=order, mode="mirror"))


def oversample(images: Iterable[ArrayLike], crop_dims: Iterable[int]) -> HostArray:
    """Ten crops of each (height, width, channels) image: corners, centre, and those mirrored."""
    height, width = (int(side) for side in crop_dims)
    crops = []
    for image in map(np.asarray, images):
        if image.ndim != 3 or image.shape[0] < height or image.shape[1] < width:
            raise ShapeError(f"Cannot crop {height} x {width} from an image of {image.shape}.")
        bottom, right = image.shape[0] - height, image.shape[1] - width
        corners = [(0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)]
        plain = [image[y : y + height, x : x + width] for y, x in corners]
        crops += plain + [crop[:, ::-1] for crop in plain]
    return np.array(crops, np.float32)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """pycaffe's module imports these from scikit-image, and scripts take them from it."""
        if name not in ("resize", "skimage"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            import skimage.io
            import skimage.transform
        except ImportError:
            raise UsageError(f"io.{name} is scikit-image's: pip install scikit-image") from None
        return skimage if name == "skimage" else skimage.transform.resize
