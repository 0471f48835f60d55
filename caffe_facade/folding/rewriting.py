"""Makes the layers of the folded net from those of the original."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from caffe_facade.deploy.affine import Chain, find_chains, passes_through
from caffe_facade.deploy.pruning import memory_owners, overwritten
from caffe_facade.deploy.reading import DeployNet
from caffe_facade.layer_types.routing import Crop
from caffe_facade.net.fork_choice import USUAL_FORKS
from caffe_facade.net.net import executor_of
from caffe_facade.net.node import Node
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import TEST, LayerParameter


@dataclass(eq=False)
class NewLayer:
    spec: LayerParameter
    arrays: list[HostArray]


class Rewriting:
    """`layers` is the result. `removed` and `remarks` are as in the report."""

    def __init__(self, deploy: DeployNet) -> None:
        graph = executor_of(deploy.net).graph
        self.layers: list[NewLayer] = []
        self.removed: list[str] = []
        self.remarks: list[tuple[str, str]] = []
        chains, refused = find_chains(graph, deploy.outputs)
        chain_of = {node: chain for chain in chains for node in chain.nodes}
        dropouts = []
        for node, spec in _with_definitions(deploy):
            if not (chain := chain_of.get(node)):
                self.layers.append(self._kept(node, spec))
                dropouts += [self.layers[-1]] * passes_through(node)
                if node in refused:
                    self.remarks.append((node.name, f"kept, as {refused[node]}"))
            elif node is chain.nodes[0]:
                merge = self._merged if chain.reason else self._folded
                self.layers.append(merge(chain, self._kept(node, spec)))
        for dropout in dropouts:
            self._remove(dropout, graph.inputs, deploy.outputs)

    def _kept(self, node: Node, stated: LayerParameter) -> NewLayer:
        """The built layer's own definition will not do, as building fills in fields."""
        spec = LayerParameter()
        spec.CopyFrom(stated)
        for field in "blobs", "include", "exclude":
            spec.ClearField(field)
        if spec.phase == TEST:
            spec.ClearField("phase")
        if isinstance(node.layer, Crop):
            spec.type = "Crop"
            spec.ClearField("fork")
            spec.crop_param.offset[:] = node.layer.offsets or [0]
        elif spec.fork and spec.fork not in USUAL_FORKS:
            remark = f"kept as the fork {spec.fork!r} means it, which the files do not state"
            self.remarks.append((spec.name, remark))
        arrays = [
            blob.values.peek().reshape(node.saved_shapes.get(index, blob.shape))
            for index, blob in enumerate(node.layer.blobs)
        ]
        return NewLayer(spec, arrays)

    def _folded(self, chain: Chain, head: NewLayer) -> NewLayer:
        spec = head.spec
        spec.top[:] = chain.nodes[-1].top_names
        if len(head.arrays) == 1:
            is_product = spec.type == "InnerProduct"
            (spec.inner_product_param if is_product else spec.convolution_param).bias_term = True
        self.removed += [node.name for node in chain.nodes[1:]]
        return NewLayer(spec, chain.folded_arrays())

    def _merged(self, chain: Chain, first: NewLayer) -> NewLayer:
        """One layer for a chain that no weights can take. It has the name of the first."""
        nodes, (gain, shift, axis) = chain.nodes, chain.affine
        name, arrays = first.spec.name, []
        if len(nodes) == 1 and first.spec.type in ("Bias", "Scale"):
            self.remarks.append((name, f"kept, as {chain.reason}"))
            return first
        spec = LayerParameter(name=name, bottom=first.spec.bottom, top=nodes[-1].top_names)
        if all(node.spec.type == "Dropout" for node in nodes):
            spec.type, spec.power_param.scale = "Power", float(gain)
        else:
            spec.type, spec.scale_param.bias_term = "Scale", True
            arrays = [np.array(array, np.float32) for array in (gain, shift)]
            if axis is None:
                spec.scale_param.num_axes = 0
            elif axis != 1:
                spec.scale_param.axis = axis
        self.removed += [node.name for node in nodes[1:]]
        self.remarks.append((name, f"now a {spec.type}, as {chain.reason}"))
        return NewLayer(spec, arrays)

    def _remove(self, dropout: NewLayer, inputs: list[str], outputs: list[str]) -> None:
        """Its bottom and its top become one blob, unless that could be noticed."""
        specs, index = [layer.spec for layer in self.layers], self.layers.index(dropout)
        name, (x,), (y,) = dropout.spec.name, dropout.spec.bottom, dropout.spec.top
        owners = memory_owners(specs)
        readers = sum(x in spec.bottom and x not in spec.top for spec in specs)
        is_private = readers == 1 and x not in (*inputs, *outputs)
        changed = {owner for spec in specs[index + 1 :] for owner in overwritten(spec, owners)}
        can_share = (is_private and owners[x] == x) or changed.isdisjoint([owners[x], y])
        if x != y and not (can_share and (is_private or y not in outputs)):
            dropout.spec = LayerParameter(name=name, type="Power", bottom=[x], top=[y])
            self.remarks.append((name, "now a Power that copies, as both its blobs are needed"))
            return
        old, new = (x, y) if y in outputs else (y, x)
        for names in (side for spec in specs for side in (spec.bottom, spec.top)):
            names[:] = [new if blob == old else blob for blob in names]
        self.removed.append(name)
        del self.layers[index]


def _with_definitions(deploy: DeployNet) -> Iterator[tuple[Node, LayerParameter]]:
    """It leaves out the splits that the net has put in."""
    nodes = iter(executor_of(deploy.net).graph.nodes)
    for spec in deploy.definition.layer:
        yield next(n for n in nodes if (n.name, n.spec.type) == (spec.name, spec.type)), spec
