"""Walks a net's layers, and writes the statements of the module's __init__ and forward."""

from collections import defaultdict

from caffe_facade.blob.storage import Storage
from caffe_facade.deploy.reading import DeployNet
from caffe_facade.errors import ExportError, located
from caffe_facade.net.net import executor_of
from caffe_facade.net.node import Node, in_layer
from caffe_facade.torch_export import converters, library  # noqa: F401 (registers them)
from caffe_facade.torch_export.module import Attributes
from caffe_facade.torch_export.names import Namespace
from caffe_facade.torch_export.registry import CONVERTERS, Site


class Translation:
    """`statements` are those of forward. `variables` has each blob's name there.

    `modules` has the names of the attributes that stand for each layer.
    """

    def __init__(self, deployed: DeployNet) -> None:
        self._graph = graph = executor_of(deployed.net).graph
        self.name, self.outputs = graph.name, deployed.outputs
        self.inputs = {name: graph.blobs[name].shape for name in graph.inputs}
        if not self.outputs:
            raise ExportError(f"{graph.source}: it has no output. Name some blobs in -outputs.")
        blobs = dict.fromkeys(top for spec in deployed.definition.layer for top in spec.top)
        names = Namespace(blobs, {"self", *library.IMPORTS, *library.helpers()}, "blob")
        self.variables = {blob: names.take(blob) for blob in blobs}
        self._nodes = self._without_splits()
        self._last_uses = self._find_last_uses()
        self.attributes = Attributes(node.name for node in self._nodes if not node.layer.is_input)
        self.statements: list[str] = []
        self.modules: dict[Node, list[str]] = {}
        self._parameters = {p.blob.values.storage: p for p in graph.parameters.learnable}
        self._sharers: dict[Storage, dict[str, None]] = defaultdict(dict)
        with located(graph.source):
            index = 0
            while index < len(self._nodes):
                index = self._convert(index) + 1

    def _without_splits(self) -> list[Node]:
        """The net adds a Split wherever a blob has several users. A variable needs none."""
        nodes = []
        for node in self._graph.nodes:
            if copies := [top for top in node.top_names if top not in self.variables]:
                self.variables |= dict.fromkeys(copies, self.variables[node.spec.bottom[0]])
            else:
                nodes.append(node)
        return nodes

    def _find_last_uses(self) -> dict[str, int]:
        """The number of the last layer that reads each variable."""
        readers = [*(node.spec.bottom for node in self._nodes), self.outputs]
        return {self.variables[blob]: i for i, blobs in enumerate(readers) for blob in blobs}

    def _site(self, index: int) -> Site:
        node = self._nodes[index]
        tops = [self.variables[top] for top in node.top_names]
        return Site(node, tops, self.attributes, self._parameters)

    def _convert(self, index: int) -> int:
        """Returns the number of the last layer that it has dealt with."""
        site = self._site(index)
        if not site.layer.is_input:
            site.follower = self._follower(index, site)
            bottoms = [self.variables[blob] for blob in site.spec.bottom]
            for position, propagates in enumerate(site.spec.propagate_down):
                bottoms[position] += "" if propagates else ".detach()"
            with in_layer(site.spec):
                results = CONVERTERS[site.spec.type](site, *bottoms)
            self.modules[site.node] = site.modules
            if site.follower and site.has_absorbed:
                site, index = site.follower, index + 1
            tops = site.tops
            if isinstance(results, str):
                tops, results = [", ".join(tops)], [results]
            self.statements += [f"{a} = {b}" for a, b in zip(tops, results, strict=True) if a != b]
            self.statements += site.afterwards
        self._update_sharers(index, site)
        return index

    def _follower(self, index: int, site: Site) -> Site | None:
        if index + 1 == len(self._nodes) or len(site.tops) != 1:
            return None
        follower = self._site(index + 1)
        if list(follower.spec.bottom) != site.node.top_names or not all(
            follower.spec.propagate_down
        ):
            return None
        seers = {*site.tops, *self._sharers[site.node.tops[0].values.storage]}
        is_needed = any(self._last_uses.get(variable, 0) > index + 1 for variable in seers)
        return follower if follower.tops == site.tops or not is_needed else None

    def _update_sharers(self, index: int, site: Site) -> None:
        """A layer in place also changes the blobs that Reshape and the like gave that memory."""
        for variable, top in zip(site.tops, site.node.tops, strict=True):
            sharers = self._sharers[top.values.storage]
            if variable in sharers:
                for other in sharers:
                    if other != variable and self._last_uses.get(other, 0) > index:
                        self.statements.append("# In Caffe these two blobs share their memory.")
                        self.statements.append(f"{other} = {variable}.reshape({other}.shape)")
            sharers[variable] = None
