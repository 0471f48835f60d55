"""Batches of augmented images and their boxes, from a database of AnnotatedDatum records."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from google.protobuf.message import DecodeError

from caffe_facade import rng
from caffe_facade.data.batches import Batch
from caffe_facade.data.datums import datum_image
from caffe_facade.data.db.records import Database, Record
from caffe_facade.data.parallel import map_images
from caffe_facade.data.sampler import UNSHARDED, Position, Shard
from caffe_facade.data.ssd.augmentation import Augmentation
from caffe_facade.data.ssd.boxes import COLUMNS, IMAGE, Boxes, Example
from caffe_facade.errors import DataError, located
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import AnnotatedDatum, LayerParameter

_REMEDY = "Write the database with convert_annoset"
_box_fields = attrgetter("xmin", "ymin", "xmax", "ymax", "difficult")


class AnnotatedReader:
    order_key = 0

    def __init__(
        self, database: Database, spec: LayerParameter, augmentation: Augmentation
    ) -> None:
        self._database, self._augmentation = database, augmentation
        self._size, self._gives_labels = spec.data_param.batch_size, len(spec.top) > 1
        self.streams, self._shard = [rng.Stream()], UNSHARDED
        states_type = spec.annotated_data_param.HasField("anno_type")
        ((key, value),), _ = database.read(Position().key, 1)
        with located(database.describe(key)):
            first = _parse(value)
            # Otherwise each image has one label, as for classification.
            self._has_boxes = states_type or first.HasField("type")
            stored = self._example(first)
            image, boxes = augmentation.finished(stored, self.streams[0].at(0))
        self._image_size = max(stored.image.size, image.size)  # It tells whether threads will pay.
        self.image_shape: Shape = self._size, *image.shape
        self.label_shape = _box_table([boxes]).shape if self._has_boxes else (self._size, 1, 1, 1)

    def shard(self, shard: Shard) -> None:
        self._shard = shard

    def read(self, position: Position) -> tuple[Batch, Position]:
        """The batch at `position`, and the position after it."""
        shard, size = self._shard, self._size
        records, next_key = self._database.read(
            position.key, shard.size * size, shard.records(size)
        )
        # An image's draws depend only on its number in the sequence that one process would read.
        first = position.batches * shard.size * size
        numbered = list(zip((first + place for place in shard.records(size)), records, strict=True))
        examples, labels = zip(*map_images(self._load, numbered, self._image_size), strict=True)
        if self._has_boxes:
            second = _box_table([example.boxes for example in examples])
        else:
            second = np.array(labels, np.float32).reshape(-1, 1, 1, 1)
        batch = Batch(self._stacked(examples, records), second)
        return batch, Position(position.batches + 1, next_key)

    def _load(self, numbered: tuple[int, Record]) -> tuple[Example, int]:
        number, (key, value) = numbered
        random = self.streams[0].at(number)
        with located(self._database.describe(key)):
            record = _parse(value)
            varied = self._augmentation.varied(self._example(record), random)
            return self._augmentation.finished(varied, random), record.datum.label

    def _example(self, record: AnnotatedDatum) -> Example:
        if self._gives_labels:
            self._check_kind(record)
        return Example(datum_image(record.datum, self._augmentation.colors), _boxes(record))

    def _check_kind(self, record: AnnotatedDatum) -> None:
        if self._has_boxes and not record.HasField("type"):
            raise DataError(
                "it has no annotation type, but anno_type or the first record calls for boxes. "
                f"{_REMEDY} -anno_type=detection."
            )
        if not self._has_boxes and (record.HasField("type") or not record.datum.HasField("label")):
            raise DataError(
                "it has no plain label, which is needed as the first record has no annotation "
                f"type. {_REMEDY}."
            )

    def _stacked(self, examples: Sequence[Example], records: Sequence[Record]) -> HostArray:
        common = examples[0].image.shape
        for (image, _), (key, _) in zip(examples, records, strict=True):
            if image.shape != common:
                remedy = "force_color" if len(image) != common[0] else "resize_param"
                raise DataError(
                    f"{self._database.describe(key)}: its shape is {image.shape}, but its batch "
                    f"began with {common}. Set {remedy} in transform_param."
                )
        return np.array([example.image for example in examples])


def _parse(serialized: bytes) -> AnnotatedDatum:
    try:
        record = AnnotatedDatum.FromString(serialized)
    except DecodeError:
        record = AnnotatedDatum()
    if not record.HasField("datum"):
        raise DataError(f"it is not an AnnotatedDatum message with an image. {_REMEDY}.")
    return record


def _boxes(record: AnnotatedDatum) -> Boxes:
    rows = [
        (0, group.group_label, entry.instance_id, *_box_fields(entry.bbox))
        for group in record.annotation_group
        for entry in group.annotation
    ]
    boxes = np.array(rows, np.float32).reshape(-1, COLUMNS)
    if not np.isfinite(boxes).all():
        raise DataError("a corner of one of its boxes is not a finite number.")
    return boxes


def _box_table(boxes: Sequence[Boxes]) -> HostArray:
    """The boxes of a batch. A blob cannot be empty in the fork, so none make one row of -1."""
    table = np.concatenate(boxes)
    table[:, IMAGE] = np.repeat(np.arange(len(boxes)), list(map(len, boxes)))
    return (table if len(table) else np.full((1, COLUMNS), -1, np.float32))[None, None]
