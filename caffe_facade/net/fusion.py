"""Records a range of layers, taking as one those that work in place on each other's top.

`backends.merging` joins elementwise work by itself. Chains do what needs a layer's meaning: a
convolution finishes its own outputs, and BatchNorm and Scale share their state and their sums.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from caffe_facade.backends.formula import Value
from caffe_facade.backends.protocol import Array, Finish, Operand, Ops
from caffe_facade.layer_types.activations import ReLU
from caffe_facade.layer_types.base import Layer
from caffe_facade.layer_types.batch_norm import BatchNorm
from caffe_facade.layer_types.convolution import Convolution
from caffe_facade.layer_types.scaling import Scale
from caffe_facade.net.node import Node, in_layer


def _fold(bias: Value, mean: Value, gain: Value, scale: Value, shift: Value) -> tuple[Value, Value]:
    whole_gain = gain * scale
    return whole_gain, (bias - mean) * whole_gain + shift


@dataclass
class Chain:
    """One layer, or two or more of Convolution, BatchNorm, Scale and ReLU, in that order."""

    nodes: list[Node]

    def __post_init__(self) -> None:
        layers = {_kind(node.layer): node.layer for node in self.nodes}
        self._convolution = cast(Convolution | None, layers.get(Convolution))
        self._norm = cast(BatchNorm | None, layers.get(BatchNorm))
        self._scale = cast(Scale | None, layers.get(Scale))
        self._relu = cast(ReLU | None, layers.get(ReLU))

    def forward(self, ops: Ops) -> None:
        with in_layer(self.nodes[0].spec):
            done = self._begin_forward(ops) if len(self.nodes) > 1 else 0
        for node in self.nodes[done:]:
            with in_layer(node.spec):
                node.layer.forward(ops, node.bottoms, node.tops)

    def backward(self, ops: Ops) -> None:
        nodes = [node for node in self.nodes if node.layer.runs_backward]
        while nodes:
            node = nodes.pop()
            with in_layer(node.spec):
                if node.layer is self._scale and node.wanted[0] and self._shares_sums():
                    self._backward_through_both(ops, nodes.pop())
                else:
                    node.layer.backward(ops, node.tops, node.wanted, node.bottoms)

    def _begin_forward(self, ops: Ops) -> int:
        """Returns how many of the layers it has recorded."""
        convolution, norm, scale = self._convolution, self._norm, self._scale
        bottoms, tops = self.nodes[0].bottoms, self.nodes[0].tops
        if norm and norm.keeps_input and (scale or not norm.moments.is_lent):
            x = bottoms[0].values.read()
            if convolution:
                kept = norm.moments.input
                convolution.finish_into(ops, Finish(convolution.bias), kept.overwrite())
                x = kept.read()
            norm.standardize(ops, x, tops[0].values.overwrite())
            if scale:
                scale.forward_after(ops, norm.moments, tops)
            return len(self.nodes) - bool(self._relu)
        if convolution and not (norm and not norm.uses_sums) and not (scale and scale.keeps_input):
            convolution.finish_into(ops, self._finish(ops, convolution), tops[0].values.overwrite())
            return len(self.nodes)
        return 0

    def _finish(self, ops: Ops, convolution: Convolution) -> Finish:
        """The weights stay as they are, so an edit to any of the parameters is seen."""
        norm, scale, slope = self._norm, self._scale, self._relu.slope if self._relu else None
        if not (norm or scale):
            return Finish(convolution.bias, slope=slope)
        terms: list[Operand] = [convolution.bias or 0, 0, 1, 1, 0]
        if norm:
            norm.recall(ops)
            terms[1:3] = norm.moments.means.read(), norm.moments.gains.read()
        if scale:
            terms[3 : 3 + len(scale.blobs)] = (blob.values.read() for blob in scale.blobs)
        columns = (x.reshape(x.size, 1) if isinstance(x, Array) else x for x in terms)
        gain, bias = convolution.folded
        ops.map(_fold, *columns, out=(gain.overwrite(), bias.overwrite()))
        return Finish(bias.read(), gain.read(), slope)

    def _shares_sums(self) -> bool:
        """Whether Scale's input is what BatchNorm last made, or does not matter."""
        norm, scale = self._norm, self._scale
        if not (norm and scale and norm.keeps_input):
            return False
        return scale.borrowed is norm.moments or not scale.keeps_input

    def _backward_through_both(self, ops: Ops, norm: Node) -> None:
        assert self._norm and self._scale
        moments, scale, (bottom,), (top,) = self._norm.moments, self._scale, norm.bottoms, norm.tops
        dy, factors = top.grads.read(), scale.blobs[0].values.read()
        scale.sum_gradients_by(ops, moments, dy)
        moments.propagate(ops, dy, factors.reshape(factors.size, 1), out=bottom.grads.overwrite())
        if bottom is not top:
            scale.propagate(ops, norm.tops, norm.tops)


_ORDER = {kind: rank for rank, kind in enumerate((Convolution, BatchNorm, Scale, ReLU))}


def _kind(layer: Layer) -> type[Layer]:
    return Convolution if isinstance(layer, Convolution) else type(layer)


def chains(nodes: Sequence[Node]) -> Iterator[Chain]:
    links: list[Node] = []
    for node in nodes:
        if links and not _follows(links[-1], node):
            yield Chain(links)
            links = []
        links.append(node)
    if links:
        yield Chain(links)


def _follows(node: Node, follower: Node) -> bool:
    return (
        node.tops == follower.bottoms == follower.tops
        and not any(node.loss_weights)
        and _may_link(node)
        and _may_link(follower)
        and _ORDER[_kind(node.layer)] < _ORDER[_kind(follower.layer)]
    )


def _may_link(node: Node) -> bool:
    """Chains have one blob, whose second axis holds the channels."""
    layer = node.layer
    if _kind(layer) not in _ORDER or len(node.bottoms) != 1 or len(node.tops[0].shape) < 2:
        return False
    return layer.acts_on_channels if isinstance(layer, Convolution | Scale) else True
