"""The data layer that trains SSD."""

from caffe_facade.data.db.databases import open_database
from caffe_facade.data.ssd.augmentation import Augmentation
from caffe_facade.data.ssd.reader import AnnotatedReader
from caffe_facade.errors import DefinitionError
from caffe_facade.formats.files import on_disk
from caffe_facade.layer_types.base import Blobs, require_range
from caffe_facade.layer_types.data.prefetched import Prefetched, logged
from caffe_facade.layer_types.registry import register


@register
class AnnotatedData(Prefetched):
    """Augmented images from a database, and a table of their boxes whose length varies."""

    top_counts = (1, 2)
    obeys = frozenset(
        f"transform_param.{name}"
        for name in ("distort_param", "expand_param", "resize_param", "crop_h", "crop_w")
    )

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options, resize = self.spec.data_param, self.spec.transform_param.resize_param
        require_range("batch_size", [options.batch_size], 1)
        if resize.resize_mode == resize.FIT_SMALL_SIZE and options.batch_size > 1:
            raise DefinitionError(
                f"batch_size is {options.batch_size}, but must be 1 with FIT_SMALL_SIZE, which "
                "gives each image a shape of its own. For larger batches, use iter_size."
            )
        augmentation = Augmentation(self.spec, self.training)
        database = open_database(on_disk(options.source), options.DB.Name(options.backend).lower())
        reader = AnnotatedReader(database, self.spec, augmentation)
        self.start_reading(tops, logged([reader.image_shape, reader.label_shape]), reader)
