"""The ways in which ImageData resizes the images that it reads."""

import numpy as np

from caffe_facade.data.images import Pixels, resize
from caffe_facade.data.opencv import opencv
from caffe_facade.errors import DataError
from caffe_facade.ops.geometry import require_blob_shape
from caffe_facade.proto.caffe_pb2 import ImageDataParameter


class Resizer:
    def __init__(self, options: ImageDataParameter) -> None:
        self._options = options

    def __call__(self, pixels: Pixels) -> Pixels:
        size = self._new_size(*pixels.shape[1:])
        require_blob_shape(size, DataError)
        if self._options.bicubic and self._options.new_dim:
            return _resize_bicubic(pixels, *size)
        return resize(pixels, *size)

    def _new_size(self, height: int, width: int) -> tuple[int, int]:
        options = self._options
        if options.new_height:
            return options.new_height, options.new_width
        if options.new_dim:
            new, old = options.new_dim, min(height, width)
        elif height < options.min_height or width < options.min_width:
            by_width = options.min_width - width > options.min_height - height
            new, old = (options.min_width, width) if by_width else (options.min_height, height)
        else:
            return height, width
        return int(height * new / old + 0.5), int(width * new / old + 0.5)


def _resize_bicubic(pixels: Pixels, height: int, width: int) -> Pixels:
    cv2 = opencv()
    samples = cv2.resize(pixels.transpose(1, 2, 0), (width, height), interpolation=cv2.INTER_CUBIC)
    return np.atleast_3d(samples).transpose(2, 0, 1)
