"""Leaves out the pixels of a channels-last convolution that nothing goes on to read.

The next stage of a Caffe ResNet reads only one pixel in four, so the last two convolutions of a
stage need make no others. This rewrite follows `absorb_maps`, and is otherwise as those of `fuse`.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod
from operator import mul

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.liveness import Liveness
from caffe_facade.engine.recorder import Op
from caffe_facade.ops.array import Access, Array, ChannelsLast, Layout
from caffe_facade.ops.formula import identity
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Operand, Stage

_FORWARD = "convolve", "convolve_and_map"


def skip_unread_pixels(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """Move the stride of 1x1 convolutions into the convolution that feeds only them."""
    liveness, slots = Liveness(ops, temporaries), [[op] for op in ops]
    # Backwards, because a 1x1 convolution that has taken a stride can pass it on.
    for index, op in reversed([*enumerate(ops)]):
        made = [use.array for use in op.uses if use.writes]
        if op.kind not in _FORWARD or len(made) > 1:
            continue
        (y,), shape = made, op.arguments[0]
        if y.storage not in temporaries or not liveness.is_whole(y):
            continue
        readers = [n for n, _ in liveness.uses_from(index + 1, y.storage)]
        strides = {_sampling(slots[n], y, shape.out_size) for n in readers}
        if len(strides) != 1 or not (stride := strides.pop()):
            continue
        if not (strided := _with_stride(op, y, stride)):
            continue
        slots[index], smaller = strided, strided[-1].uses[-1].array
        for n in readers:
            *before, reader = slots[n]
            after, _, *rest = reader.arguments
            in_size = strided[-1].arguments[0].out_size
            after = replace(after, in_size=in_size, stride=(1,) * len(stride))
            arguments = after, replace(smaller, access=Access.READ), *rest
            slots[n] = [*before, replace(reader, arguments=arguments)]
    return [op for slot in slots for op in slot]


def _sampling(slot: Sequence[Op], y: Array, size: Shape) -> Shape | None:
    """The stride, if y is only the input of a 1x1 convolution that skips some of its pixels."""
    uses = [use for op in slot for use in op.uses if use.array.storage is y.storage]
    if slot[-1].kind not in _FORWARD or len(uses) != 1:
        return None
    shape, x, *_ = slot[-1].arguments
    is_input = x.shape == y.shape and x.covers(y) and y.covers(x)
    is_pointwise = prod(shape.kernel) == 1 and not any(shape.pad) and shape.in_size == size
    return shape.stride if is_input and is_pointwise and shape.out_size != size else None


def _with_stride(op: Op, y: Array, stride: Shape) -> list[Op]:
    """Ops that leave only those pixels of y, packed at its start. Empty if it cannot be."""
    shape, x, *rest = op.arguments
    sizes = shape.images, *shape.out_size, shape.out_channels
    shape = replace(shape, stride=tuple(map(mul, shape.stride, stride)))
    layout = ChannelsLast(shape.images, shape.out_channels, prod(shape.out_size), y.dtype)
    smaller = layout.array(y.storage, Access.WRITE)
    # After the weights, the epilogue and the formula come its inputs, such as a residual.
    images = [n for n, a in enumerate(rest) if n > 2 and _varies_by_pixel(a)]
    is_read = any(use.reads and use.array.storage is y.storage for use in op.uses)
    if len(images) > 1 or is_read or {x.layout, y.layout} != {Layout.CHANNELS_LAST}:
        return []
    copies = []
    for n in images:  # Its pixels are gathered where the results will replace them.
        whole = replace(rest[n].transpose(0, 2, 1), layout=Layout.CAFFE).viewed_as(sizes)
        sampled = whole[slice(None), *(slice(None, None, step) for step in stride)]
        target = Array(y.storage, sampled.shape, Access.WRITE)
        copies.append(Op.of_stage(Stage(identity, [sampled], [target]), op.layers))
        rest[n] = replace(smaller, access=Access.READ)
    out = smaller if op.kind == "convolve" else (smaller,)
    return [*copies, replace(op, arguments=(shape, x, *rest), keywords={"out": out})]


def _varies_by_pixel(operand: Operand) -> bool:
    return isinstance(operand, Array) and any(operand.canonical_strides[::2])
