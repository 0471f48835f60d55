"""Finds the layers that only scale and shift each channel, and folds them into earlier weights.

In inference, BatchNorm is such a layer, as are Scale, Bias and Dropout. Several in a row are again
one gain and one shift, and the convolution or inner product before them can take both.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.blob import Blob
from caffe_facade.layer_types.normalization.batch_norm import BN, BatchNorm, ScaledBatchNorm
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.ops.protocol import HostArray

_AFFINE = "BatchNorm", "Bias", "BN", "Dropout", "Scale"
_LINEAR = (
    *("Convolution", "ConvolutionDepthwise", "Deconvolution", "DepthwiseConvolution"),
    *("InnerProduct", "NdConvolution"),
)
_ONE: NDArray[np.float64] = np.ones(())
_ZERO: NDArray[np.float64] = np.zeros(())


class Affine(NamedTuple):
    """y = x * gain + shift. Both are vectors along `axis`, or scalars if that is None."""

    gain: NDArray[np.float64]
    shift: NDArray[np.float64]
    axis: int | None

    def then(self, other: "Affine") -> "Affine":
        axis = other.axis if self.axis is None else self.axis
        return Affine(self.gain * other.gain, self.shift * other.gain + other.shift, axis)


@dataclass
class Chain:
    """Layers that each feed only the next, and that one layer can stand for.

    If `reason` is empty, the first has the weights that take the others. Else it says why there is
    no such layer, and all of them are affine.
    """

    nodes: list[Node]
    affine: Affine
    reason: str = ""

    def folded_arrays(self) -> list[HostArray]:
        """The weights and the bias with which the first layer does the work of all."""
        head, (gain, shift, _) = self.nodes[0], self.affine
        weights, *bias = (blob.values.peek() for blob in head.layer.blobs)
        outputs = head.tops[0].shape[_output_axis(head)]
        gain = np.broadcast_to(gain, outputs)
        if head.spec.type == "Deconvolution":  # Its weights are (inputs, outputs / groups, ...).
            groups = head.spec.convolution_param.group
            by_group = weights.reshape(groups, len(weights) // groups, outputs // groups, -1)
            scaled = by_group * gain.reshape(groups, 1, -1, 1)
        elif head.spec.type == "InnerProduct" and head.spec.inner_product_param.transpose:
            scaled = weights * gain
        else:
            scaled = weights.reshape(outputs, -1) * gain[:, None]
        arrays = scaled.reshape(weights.shape), (bias[0] if bias else 0) * gain + shift
        return [array.astype(np.float32) for array in arrays]


def passes_through(node: Node) -> bool:
    """Whether it is a Dropout that changes nothing."""
    return node.spec.type == "Dropout" and node.spec.dropout_param.scale_train and not _drops(node)


def _drops(node: Node) -> bool:
    return bool(node.layer.streams)


def find_chains(graph: Graph, outputs: Collection[str]) -> tuple[list[Chain], dict[Node, str]]:
    """Also returns the layers of affine types that are in no chain, each with the reason.

    No chain hides one of the `outputs`. Nor does it hide a blob that several layers read, since the
    net has put a Split after each of those.
    """
    shared = {node for p in graph.parameters.learnable if p.uses[1:] for node, _ in p.uses}
    chains: list[Chain] = []
    refused: dict[Node, str] = {}
    ends: dict[Blob, Chain | str] = {}  # The chain that a blob ends, or why there is none.
    first_blobs: dict[object, Blob] = {}  # By their memory.
    previous = None
    for node in graph.nodes:
        affine = _affine(node) if node.spec.type in _AFFINE else None
        if isinstance(affine, Affine):
            bottom = node.bottoms[0]
            chain = ends[bottom]
            if isinstance(chain, Chain):
                is_alias = first_blobs[bottom.values.storage] is not bottom
                chain = _obstacle(chain, node, affine, outputs, is_alias, previous) or chain
            if isinstance(chain, Chain):
                chain.nodes.append(node)
                chain.affine = chain.affine.then(affine)
            else:
                chains.append(chain := Chain([node], affine, chain))
        elif not (chain := _why_not_head(node, node in shared)):
            chains.append(chain := Chain([node], Affine(_ONE, _ZERO, _output_axis(node))))
        if isinstance(affine, str):
            refused[node] = affine
        for top in node.tops:
            ends[top] = chain
            first_blobs.setdefault(top.values.storage, top)
        previous = node
    for found in chains:  # So that blobs keep their names where nothing is gained.
        for end in 0, -1:
            while found.nodes and passes_through(found.nodes[end]):
                del found.nodes[end]
    return [chain for chain in chains if len(chain.nodes) > (0 if chain.reason else 1)], refused


def _obstacle(
    chain: Chain,
    node: Node,
    affine: Affine,
    outputs: Collection[str],
    is_alias: bool,
    previous: Node | None,
) -> str:
    """Why a layer cannot join the chain that ends in its bottom."""
    is_in_place = node.tops[0] is node.bottoms[0]
    if not is_in_place and node.spec.bottom[0] in outputs:
        return "its bottom is an output"
    # Another blob has the same memory, through which a layer could see an unfinished value.
    if is_alias and not (is_in_place and chain.nodes[-1] is previous):
        return "its bottom shares its memory with another blob"
    if len({affine.axis, chain.affine.axis} - {None}) > 1:
        return "it works along another axis than the layer before it"
    return ""


def _why_not_head(node: Node, shares_weights: bool) -> str:
    """Why a layer's weights cannot take the affine layers after it."""
    if node.spec.type == "Split":
        return "other layers read its bottom too"
    if node.spec.type not in _LINEAR or node.layer.runs_user_code:
        return "it follows no convolution or inner product"
    if shares_weights or len(node.tops) > 1:
        return "the weights before it are shared"
    if len(node.bottoms) > 1 or node.spec.inner_product_param.normalize:
        return "the weights before it are computed in each pass"
    return ""


def _output_axis(head: Node) -> int:
    rank = len(head.tops[0].shape)
    return rank - 1 if head.spec.type == "InnerProduct" else head.spec.convolution_param.axis % rank


def _affine(node: Node) -> Affine | str:
    """What a layer does, or why that is not one fixed gain and shift for each channel."""
    if node.layer.runs_user_code:
        return "it runs Python code"
    if node.spec.type == "Dropout":
        options = node.spec.dropout_param
        gain = _ONE if options.scale_train else np.array(1 - options.dropout_ratio)
        return "it drops at random in testing too" if _drops(node) else Affine(gain, _ZERO, None)
    arrays = [blob.values.peek().astype(np.float64) for blob in node.layer.blobs]
    with np.errstate(all="ignore"):
        is_norm = isinstance(node.layer, BatchNorm | BN | ScaledBatchNorm)
        affine = _normalization(node, arrays) if is_norm else _scale_or_bias(node, arrays)
    if isinstance(affine, Affine) and not np.isfinite([affine.gain, affine.shift]).all():
        return "its weights give a gain or a shift that is not finite"
    return affine


def _scale_or_bias(node: Node, arrays: list[NDArray[np.float64]]) -> Affine | str:
    if len(node.bottoms) > 1:
        return "its values come from a second bottom"
    if arrays[0].ndim > 1:
        return "its values span several axes"
    if node.spec.type == "Bias":
        gain, shift, axis = np.ones_like(arrays[0]), arrays[0], node.spec.bias_param.axis
    else:
        gain, shift, *_ = *arrays, np.zeros_like(arrays[0])
        axis = node.spec.scale_param.axis
    return Affine(gain, shift, axis % len(node.tops[0].shape) if gain.ndim else None)


def _normalization(node: Node, arrays: list[NDArray[np.float64]]) -> Affine | str:
    layer: Any = node.layer
    if not layer.use_global_stats:
        return "it uses each batch's own statistics"
    vectors = [array.ravel() for array in arrays]
    if isinstance(layer, BatchNorm):
        share = 1 / vectors[2][0] if vectors[2][0] else 0
        mean, variance, scale, shift = vectors[0] * share, vectors[1] * share, _ONE, _ZERO
    elif isinstance(layer, ScaledBatchNorm):
        mean, variance, _, scale, shift = vectors
    elif layer.has_statistics:
        scale, shift, mean, variance = vectors
    else:
        return Affine(vectors[0], vectors[1], 1)
    gain = scale / np.sqrt(variance + layer.eps)
    shift = shift - mean * gain
    if len(node.tops[0].shape) == 1:  # All its elements are one channel.
        return Affine(gain.reshape(()), shift.reshape(()), None)
    return Affine(gain, shift, 1)
