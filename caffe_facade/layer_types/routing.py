"""Layers that pass values on unchanged."""

from collections.abc import Sequence

from caffe_facade.backends.formula import Value
from caffe_facade.backends.protocol import Ops
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.registry import register

_TERMS_AT_ONCE = 8  # Bounds the kernel's size, however many tops there are.


def _total(first: Value, *others: Value) -> Value:
    return sum(others, first)


@register
class Split(Layer):
    """Gives each consumer of a blob a diff of its own, over the same data."""

    top_counts = (1, None)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        for top in tops:
            top.reshape(*bottoms[0].shape)
            top.values.share(bottoms[0].values)

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        if not wanted[0]:
            return
        total = bottoms[0].grads
        for start in range(0, len(tops), _TERMS_AT_ONCE):
            terms = [top.grads.read() for top in tops[start : start + _TERMS_AT_ONCE]]
            so_far = [total.read()] if start else []
            ops.map(_total, *so_far, *terms, out=total.overwrite())
