"""The layers with which three forks read images and their label maps."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from google.protobuf.message import Message

from caffe_facade.data.label_maps import LabelMapReader, ListOptions, Recipe, Size
from caffe_facade.data.lists import Pair, read_image_list, read_image_names, read_pair_list
from caffe_facade.errors import DataError, DefinitionError
from caffe_facade.layer_types.base import Blobs, require_range
from caffe_facade.layer_types.data.prefetched import Prefetched, logged
from caffe_facade.layer_types.edge_forks import EDGE_FORKS, guess_edge_fork
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import require_blob_shape
from caffe_facade.proto.caffe_pb2 import LayerParameter
from caffe_facade.util import glog


def _size(options: Message, height: str, width: str) -> Size | None:
    """Those two fields, unless both are 0."""
    size = getattr(options, height), getattr(options, width)
    if not any(size):
        return None
    require_range(f"{height}, {width}", size, 1)
    require_blob_shape(size)
    return size


class _LabelMapSource(Prefetched):
    top_counts: ClassVar[tuple[int, int | None]] = (2, 2)

    @property
    def _options(self) -> ListOptions:
        return self.spec.image_data_param

    @abstractmethod
    def _recipe(self, new_size: Size | None) -> Recipe:
        """Also checks the options."""

    def _read_list(self, path: str) -> list[Pair]:
        return read_pair_list(path)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self._options
        require_range("batch_size", [options.batch_size], 1)
        recipe = self._recipe(_size(options, "new_height", "new_width"))
        reader = LabelMapReader(options, self.spec.transform_param, recipe, self._read_list)
        self.start_reading(tops, logged(reader.first_shapes()), reader)


@register
class DenseImageData(_LabelMapSource):
    """SegNet's. It has its own fields for the crop and the mirror, and crops at random in TEST."""

    @property
    def _options(self) -> ListOptions:
        return self.spec.dense_image_data_param

    def _recipe(self, new_size: Size | None) -> Recipe:
        options, transform = self.spec.dense_image_data_param, self.spec.transform_param
        if transform.mirror or transform.crop_size:
            raise DefinitionError(
                "it takes no mirror or crop_size in transform_param. Give mirror, crop_height and "
                "crop_width in dense_image_data_param."
            )
        if options.mean_file:
            glog.warning(f"Layer {self.spec.name} reads a mean_file only in its transform_param.")
        crop, divisor = _size(options, "crop_height", "crop_width"), options.label_divide_factor
        require_range("label_divide_factor", [divisor], 1)
        if crop and divisor > 1:
            raise DefinitionError("give a crop or a label_divide_factor, not both.")
        if new_size and divisor > min(new_size):
            raise DefinitionError(f"label_divide_factor {divisor} leaves nothing of {new_size}.")
        return Recipe(
            new_size,
            crop,
            crops_at_random=True,
            mirrors=options.mirror,
            label_divisor=divisor,
            has_mean_of_crop=True,
        )


@register
class ImageLabelmapData(_LabelMapSource):
    """HED's and RCF's. Grey values above half become 1. The rest become 0, or in RCF fractions."""

    forks = EDGE_FORKS

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        return guess_edge_fork(evidence)

    def _recipe(self, new_size: Size | None) -> Recipe:
        transform, fractions = self.spec.transform_param, np.arange(256) / 255
        targets = np.where(fractions > 0.5, 1, fractions if self.spec.fork == "rcf" else 0)
        return Recipe(
            new_size,
            _size(transform, "crop_size", "crop_size"),
            crops_at_random=self.training,
            mirrors=transform.mirror,
            targets=targets.astype(np.float32),
        )


@register
class ImageSegData(_LabelMapSource):
    """DeepLab's. It pads what is smaller than the crop, and a third top gets the images' sizes."""

    top_counts = (1, 3)
    obeys = frozenset(
        {
            "image_data_param.label_type",
            "transform_param.crop_height",
            "transform_param.crop_width",
            "transform_param.scale_factors",
        }
    )

    def _recipe(self, new_size: Size | None) -> Recipe:
        transform = self.spec.transform_param
        square = _size(transform, "crop_size", "crop_size")
        oblong = _size(transform, "crop_height", "crop_width")
        if square and oblong:
            raise DefinitionError("give crop_size, or crop_height and crop_width, not both.")
        factors = tuple(transform.scale_factors)
        if not all(0 < factor < 2**15 for factor in factors):
            raise DefinitionError(
                f"scale_factors is {list(factors)}, but each must be above 0 (and below 2^15)."
            )
        return Recipe(
            new_size,
            square or oblong,
            crops_at_random=self.training,
            mirrors=transform.mirror,
            scale_factors=factors,
            padding_label=self.spec.image_data_param.ignore_label,
        )

    def _read_list(self, path: str) -> list[Pair]:
        options = self.spec.image_data_param
        if options.label_type == options.PIXEL:
            return read_pair_list(path)
        if options.label_type == options.NONE:
            return read_image_names(path, options.ignore_label)
        try:
            return [Pair(*entry) for entry in read_image_list(path)]
        except DataError as error:
            raise DataError(f"{error} For label maps, give label_type: PIXEL.") from None
