"""A layer in its place in a net."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from caffe_facade.blob import Blob
from caffe_facade.blob.storage import Storage
from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.plan_cache import MAX_SHAPES
from caffe_facade.engine.recorder import LayerName
from caffe_facade.errors import located
from caffe_facade.layer_types.base import Layer
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import LayerParameter


def in_layer(spec: LayerParameter) -> AbstractContextManager[None]:
    """Make errors name a layer."""
    return located(str(LayerName(spec.name, spec.type)))


@dataclass(eq=False)
class Node:
    layer: Layer
    bottoms: list[Blob]
    tops: list[Blob]
    top_names: list[str]
    loss_weights: list[float]
    propagate_down: list[bool] = field(default_factory=list)  # Which bottoms get a gradient.
    saved_shapes: dict[int, Shape] = field(default_factory=dict)  # As a fork's file had them.
    # Of its blobs' data, what its backward pass reads and a later layer overwrites.
    saved: dict[Tensor, SavedTensor] = field(default_factory=dict)
    _weighed: dict[int, Storage] = field(default_factory=dict)  # The diffs that hold loss weights.
    _known_tops: dict[tuple[Shape, ...], list[Shape]] = field(default_factory=dict)

    @property
    def spec(self) -> LayerParameter:
        return self.layer.spec

    @property
    def name(self) -> str:
        return self.layer.spec.name

    @property
    def label(self) -> LayerName:
        return LayerName(self.spec.name, self.spec.type)

    def reshape(self) -> None:
        with in_layer(self.spec):
            self.layer.check_params()
            self.layer.reshape(self.bottoms, self.tops)
            self.weigh_tops()

    def weigh_tops(self) -> None:
        """The backward pass starts from diffs that hold the loss weights.

        Growing empties them. As in Caffe they then stay empty, except for a Python layer's, which
        may well get their shapes only in its `forward`.
        """
        if self._weighed and not self.layer.runs_user_code:
            return
        for index, weight in enumerate(self.loss_weights):
            if weight and (diff := self.tops[index].grads.storage) is not self._weighed.get(index):
                diff.lease((diff.count,))[...], self._weighed[index] = weight, diff

    def shape_tops(self) -> None:
        """As `reshape`, but quick for shapes that come back. It may leave the layer out of date."""
        if not self.layer.reshape_only_sizes:
            return self.reshape()
        given = tuple([blob.values.shape for blob in (*self.bottoms, *self.layer.blobs)])
        if (shapes := self._known_tops.get(given)) is None:
            self.reshape()
            if len(self._known_tops) == MAX_SHAPES:
                self._known_tops.clear()
            self._known_tops[given] = [top.shape for top in self.tops]
            return
        for top, shape in zip(self.tops, shapes, strict=True):
            top.values.resize(shape)
            top.grads.resize(shape)
