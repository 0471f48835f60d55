"""The layer that writes a data set out."""

import os

from caffe_facade.data.hdf5_output import RowWriter
from caffe_facade.errors import DefinitionError, FileError, ShapeError
from caffe_facade.layer_types.base import Blobs, HostLayer
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.protocol import Device
from caffe_facade.util import glog


@register
class HDF5Output(HostLayer):
    """Adds its bottoms, padded to four axes, to the datasets `data` and `label` of a file."""

    bottom_counts = (2, 2)
    top_counts = (0, 0)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        path = self.spec.hdf5_output_param.file_name
        if not path:
            raise DefinitionError("it needs a file_name in hdf5_output_param.")
        if not os.path.isdir(os.path.dirname(path) or os.curdir):
            raise FileError(f"Cannot write {path}: its folder does not exist.")
        self._writer = RowWriter(os.path.abspath(path))
        self._writes = True

    @property
    def needs_every_batch(self) -> bool:
        return True

    def vary_by_rank(self, rank: int) -> None:
        self._writes = rank == 0  # All ranks are given the same file name.

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        if not self._writes:
            return
        self.faults.check()
        arrays = [bottom.values.peek() for bottom in bottoms]
        data, label = (array.reshape(array.shape + (1,) * (4 - array.ndim)) for array in arrays)
        if len(data) != len(label):
            raise ShapeError(f"its bottoms have {len(data)} and {len(label)} rows, not the same.")
        glog.info(f"Saving HDF5 file {self.spec.hdf5_output_param.file_name}")
        self._writer.write({"data": data, "label": label})
        glog.info(f"Successfully saved {len(data)} rows")
