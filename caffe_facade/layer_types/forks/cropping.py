"""The crops that forks have beside Caffe's."""

from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.routing import Crop, Cutout


@register
class AutoCrop(Crop):
    """Cuts from the first bottom the part that lies over the second."""

    forks = ()

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        if self.spec.HasField("crop_param"):
            raise DefinitionError("it works out its own offsets. To give a crop_param, use Crop.")
        super().setup(bottoms, tops)
        self.aligns_itself = True


@register
class CropCenter(Cutout):
    """Removes `crop_size` elements from both ends of each axis."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        margins, shape = list(self.spec.crop_center_param.crop_size), bottoms[0].shape
        if len(margins) != len(shape):
            raise DefinitionError(
                f"its crop_size is {margins}, but it needs one for each axis of shape {shape}."
            )
        if any(0 < 2 * margin >= size for margin, size in zip(margins, shape, strict=True)):
            raise ShapeError(f"crop_size {margins} leaves nothing of a bottom of shape {shape}.")
        self.starts = margins
        tops[0].reshape(*(size - 2 * margin for margin, size in zip(margins, shape, strict=True)))
