"""Bottoms that a layer takes as given, such as boxes and masks."""

from collections.abc import Sequence

from caffe_facade.backends.formula import zero
from caffe_facade.backends.protocol import Ops
from caffe_facade.layer_types.base import Blobs


def clear_grads(ops: Ops, propagate_down: Sequence[bool], bottoms: Blobs, first: int) -> None:
    """Those from `first` on get zeros. Published nets ask for these, so they cannot be refused."""
    for bottom, propagates in zip(bottoms[first:], propagate_down[first:], strict=True):
        if propagates:
            ops.map(zero, out=bottom.grads.overwrite())
