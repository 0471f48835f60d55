"""The loss that draws each class's features towards a centre, which it learns."""

from collections.abc import Sequence
from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, canonical_axis, require_range
from caffe_facade.layer_types.composition import average
from caffe_facade.layer_types.forks.faces.angular_margin import BAD_CLASS
from caffe_facade.layer_types.losses import scaled_error
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, difference, identity, square, zero
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.util import glog


def _centre_term(error: Value, class_size: Value) -> Value:
    return -error / (class_size + 1.0)


@register
class CenterLoss(Layer):
    """Half the mean squared distance from each item's features to the centre of its class.

    The centres' diff is the paper's update and not a gradient: a class's sum of (centre - item),
    divided by one more than its number of items. As in the fork, the default loss weight is 0.
    """

    bottom_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.center_loss_param
        require_range("num_output", [options.num_output], 1)
        self._centres_shape = options.num_output, self._sizes(bottoms)[1]
        self.add_param(self._centres_shape, options.center_filler)
        self._errors, self._terms, self._ones, self._own_sizes = (Tensor() for _ in range(4))
        self._class_sizes = Tensor((options.num_output, 1))
        if self.training and not self.spec.loss_weight:
            glog.warning(
                f"Layer {self.spec.name!r} states no loss_weight. A CenterLoss's is then 0, so it "
                "adds nothing to the loss."
            )

    def _sizes(self, bottoms: Blobs) -> tuple[int, int]:
        """The numbers of items, and of features in each."""
        shape = bottoms[0].shape
        axis = canonical_axis(self._options.axis, shape)
        return prod(shape[:axis]), prod(shape[axis:])

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        items, features = self._sizes(bottoms)
        if features != self._centres_shape[1] or bottoms[1].count != items:
            raise ShapeError(
                f"it needs items of {self._centres_shape[1]} features with a label each, but its "
                f"bottoms have shapes {bottoms[0].shape} and {bottoms[1].shape}."
            )
        for tensor in self._errors, self._terms:
            tensor.reshape((items, features))
        for tensor in self._ones, self._own_sizes:
            tensor.reshape((items, 1))
        tops[0].reshape()

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        labels, fault = bottoms[1].values.read(), self.faults.site(self.spec.name, BAD_CLASS)
        ops.check_indices(labels, self._options.num_output, fault)
        centres = self.blobs[0].values.read().reshape(*self._centres_shape)
        errors = self._errors.overwrite()
        ops.gather(centres, labels, out=errors)
        ops.map(difference, bottoms[0].values.read().reshape(*errors.shape), errors, out=errors)
        average(ops, square, self._errors.read(), count=2 * errors.shape[0], out=tops[0].values)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 1, "labels")
        errors, labels = self._errors.read(), bottoms[1].values.read()
        if self.needs_param_grad[0]:
            class_sizes = self._count_classes(ops, labels)
            ops.map(_centre_term, errors, class_sizes, out=self._terms.overwrite())
            centre_grads = self.blobs[0].grads.modify().reshape(*self._centres_shape)
            ops.scatter_add(self._terms.read(), labels, out=centre_grads)
        if propagate_down[0]:
            dx = bottoms[0].grads.overwrite().reshape(*errors.shape)
            ops.map(scaled_error, errors, tops[0].grads.read(), errors.shape[0], out=dx)

    def _count_classes(self, ops: Ops, labels: Array) -> Array:
        """For each item, how many in the batch have its label."""
        ops.map(identity, 1.0, out=self._ones.overwrite())
        ops.map(zero, out=self._class_sizes.overwrite())
        ops.scatter_add(self._ones.read(), labels, out=self._class_sizes.modify())
        ops.gather(self._class_sizes.read(), labels, out=self._own_sizes.overwrite())
        return self._own_sizes.read()

    def can_force_backward(self, bottom: int) -> bool:
        return bottom == 0
