"""Runs a written model.py beside the net. Only this module needs PyTorch."""

import runpy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from caffe_facade.deploy.axes import Axes
from caffe_facade.deploy.comparison import (
    Difference,
    decides,
    draw_inputs,
    errors_of,
    measure,
    run_beside,
)
from caffe_facade.errors import CaffeError
from caffe_facade.net.net import Net, executor_of
from caffe_facade.net.node import Node
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.torch_export.translation import Translation

# Added to the height and the width. Odd numbers try the rounding, but many nets need multiples.
_GROWTHS = (3, 5), (1, 1), (32, 64), (128, 128)
_PEER = "PyTorch"


class Comparison:
    def __init__(self, net: Net, translation: Translation, source: Path) -> None:
        self._net, self._graph, self._outputs = net, executor_of(net).graph, translation.outputs
        self._random = np.random.default_rng(0)
        # New layers draw their first weights, which must not disturb a script's random numbers.
        with errors_of(_PEER), torch.random.fork_rng(devices=[]):
            self._module = runpy.run_path(str(source))["load"]()
        # What each layer that decides was given, in the order of the layers.
        self._tapped: list[Sequence[torch.Tensor]] = []
        names = [found[0] for node, found in translation.modules.items() if decides(node)]
        for layer in {getattr(self._module, name) for name in names}:
            layer.register_forward_pre_hook(lambda _, inputs: self._tapped.append(inputs))

    def run(self) -> list[Difference]:
        differences = []
        for inputs in self._trials():
            shapes = tuple(values.shape for values in inputs.values())
            differences += [
                Difference(blob, shapes, *measure(_PEER, blob, *pair))
                for blob, *pair in self._pairs(inputs, self._run_module(inputs))
            ]
        return differences

    def _trials(self) -> Iterator[dict[str, HostArray]]:
        """Inputs of the stated shapes, then a larger batch and larger images if the net allows."""
        axes = Axes(self._graph)
        yield self._draw(axes.stated)
        if axes.grown != axes.stated:
            yield self._draw(axes.grown)
        images = {n: s for n, s in axes.stated.items() if len(s) >= 4 and s[-2:] != (1, 1)}
        for down, across in _GROWTHS if images else ():
            larger = {n: (*s[:-2], s[-2] + down, s[-1] + across) for n, s in images.items()}
            try:
                inputs = self._draw(axes.stated | larger)
                self._feed(inputs)
                self._net.forward()  # An unpooling to a fixed size objects only now.
            except CaffeError:
                continue
            yield inputs
            return

    def _draw(self, shapes: Mapping[str, Shape]) -> dict[str, HostArray]:
        for name, shape in shapes.items():
            self._net.blobs[name].reshape(*shape)
        self._net.reshape()
        return draw_inputs(self._graph, self._random)

    def _feed(self, inputs: Mapping[str, HostArray]) -> None:
        for name, values in inputs.items():
            self._net.blobs[name].data[...] = values

    def _run_module(self, inputs: Mapping[str, HostArray]) -> dict[str, HostArray]:
        self._tapped.clear()
        for layer in self._module.children():
            if hasattr(layer, "forget"):
                layer.forget()
        with errors_of(_PEER), torch.no_grad():
            outputs = self._module(*map(torch.from_numpy, inputs.values()))
            return {name: values.numpy() for name, values in outputs.items()}

    def _pairs(
        self, inputs: Mapping[str, HostArray], outputs: Mapping[str, HostArray]
    ) -> Iterator[tuple[str, HostArray, HostArray]]:
        tapped = iter(self._tapped)

        def bottoms(node: Node) -> list[tuple[str, str, HostArray]]:
            given = zip(node.spec.bottom, next(tapped), strict=False)
            return [(blob, blob, tensor.numpy()) for blob, tensor in given]

        yield from run_beside(self._net, inputs, bottoms)
        for blob in self._outputs:
            yield blob, self._net.blobs[blob].data, outputs[blob]
