"""Finds the heights and widths that a net takes, by reshaping it and seeing what follows."""

from collections.abc import Callable, Iterator, Sequence
from math import ceil

from caffe_facade.deploy.axes import Axes, Axis, subsets
from caffe_facade.errors import CaffeError, ExportError
from caffe_facade.net.graph import Graph
from caffe_facade.ops.geometry import Shape
from caffe_facade.util import glog

_Shapes = dict[str, Shape]
_SIDES = {"height": -2, "width": -1}
_STRIDES = sorted(odd * 2**power for odd in (1, 3, 5) for power in range(9))
# For each trial, the shares by which its height and its width differ, and whether they are odd.
_TRIALS = ((0.25, 0.5, True), (-0.25, 0.125, True), (0.125, -0.375, False))


def free_sizes(graph: Graph, axes: Axes) -> list[_Shapes]:
    """Add the inputs' heights and widths to `axes`, with all the axes that depend on them.

    Returns further shapes for the inputs, which the net takes, for a comparison.
    """
    sizes = _Sizes(graph, axes)
    trials = sizes.trials()
    axes.reshape(axes.stated)
    return trials


class _Sizes:
    def __init__(self, graph: Graph, axes: Axes) -> None:
        self._graph, self._axes, self._refusal = graph, axes, ""
        self._stated_blobs, self._unpools = axes.reshape(axes.stated), self._masks_fit()
        images = {name: shape for name, shape in axes.stated.items() if len(shape) >= 4}
        if not images:
            raise ExportError(
                f"{graph.source}: -dynamic_size needs an input with a height and a width, but the "
                f"inputs are {axes.stated}."
            )
        # Old files pad lists, such as one of regions, to four axes.
        names = [name for name in images if images[name][-2:] != (1, 1)] or list(images)
        self._free: list[list[Axis]] = []
        self._probed: list[_Shapes] = []
        fixed = {}
        for side, axis in _SIDES.items():
            self._free.append(self._probe([(n, len(images[n]) + axis) for n in names], side))
            if not self._free[-1]:
                fixed[side] = self._refusal
        if len(fixed) == len(_SIDES):
            raise ExportError(
                f"{graph.source}: -dynamic_size needs a net that takes any size, and this one does "
                f"not. {fixed['height']} Export it for one size, or stop before that layer with "
                "-outputs."
            )
        for side, refusal in fixed.items():
            glog.warning(f"The {side} is fixed, as the net takes no other. {refusal}")

    def _probe(self, candidates: Sequence[Axis], side: str) -> list[Axis]:
        """Those that can grow, alone or with others."""
        axes, free = self._axes, set[Axis]()
        for group in subsets(candidates):
            for grow in _growths(min(axes.stated[name][axis] for name, axis in group)):
                inputs = _changed(axes.stated, group, grow)
                if shapes := self._reshaped(inputs):
                    axes.sized.update(
                        (name, axis)
                        for name, shape in shapes.items()
                        for axis, size in enumerate(shape)
                        if size != self._stated_blobs[name][axis]
                    )
                    free.update(group)
                    self._probed.append(inputs)
                    break
        found = [axis for axis in candidates if axis in free]
        axes.names.update((axis, "") for axis in axes.sized if axis[0] not in axes.stated)
        axes.names.update((axis, f"{axis[0]}_{side}") for axis in found)
        axes.names.update((axis, side) for axis in found[:1])
        return found

    def _reshaped(self, inputs: _Shapes) -> _Shapes | None:
        try:
            return self._axes.reshape(inputs)
        except CaffeError as error:
            self._refusal = f"With inputs of {list(inputs.values())}, {error}"
            return None

    def trials(self) -> list[_Shapes]:
        trials, used = [], set[int]()
        for *shares, is_odd in _TRIALS:
            inputs = self._axes.stated
            for group, share in zip(self._free, shares, strict=True):
                if group:
                    inputs = self._near(inputs, group, share, is_odd, used)
            if inputs != self._axes.stated and inputs not in trials:
                trials.append(inputs)
        return trials if len(trials) > 1 else trials + self._probed

    def _near(
        self, inputs: _Shapes, group: Sequence[Axis], share: float, is_odd: bool, used: set[int]
    ) -> _Shapes:
        """With the axes of `group` changed by about that share, as far as the net allows."""
        name, axis = group[0]
        stated = inputs[name][axis]
        for size in _candidates(stated, share, is_odd, used):
            for change in _alike(stated, size):
                trial = _changed(inputs, group, change)
                is_positive = all(trial[name][axis] > 0 for name, axis in group)
                if is_positive and self._reshaped(trial) and self._masks_fit() >= self._unpools:
                    used.add(size)
                    return trial
        return inputs

    def _masks_fit(self) -> bool:
        """Whether unpooling restores the sizes that were pooled. Else a mask may point outside."""
        nodes = self._graph.nodes
        pooled = {n.bottoms[0].shape[2:] for n in nodes if n.spec.type == "Pooling" and n.tops[1:]}
        unpooling = (n for n in nodes if n.spec.type == "Upsample" and n.bottoms[1:])
        return all(node.tops[0].shape[2:] in pooled for node in unpooling)


def _growths(least: int) -> tuple[Callable[[int], int], ...]:
    """Each adds more than a net's total stride, so that every map which can change does.

    They are round numbers, as many nets take only multiples of that stride, or one more than those.
    """
    factor = 1 + ceil(256 / least)
    return lambda n: n + 1024, lambda n: n + 1920, lambda n: n * factor


def _candidates(stated: int, share: float, is_odd: bool, used: set[int]) -> Iterator[int]:
    """First a size of that parity, and then some for nets that need multiples of a stride."""
    change = max(1, round(stated * abs(share)))
    for sign in (1,) if share > 0 else (-1, 1):
        wanted = change + ((stated + change) % 2 != is_odd)
        steps = [(wanted, 2), *((ceil(change / s) * s, s) for s in (*_STRIDES, stated))]
        for distance, step in steps:
            while stated + sign * distance in used:
                distance += step
            yield stated + sign * distance


def _alike(stated: int, size: int) -> tuple[Callable[[int], int], ...]:
    """The ways in which other inputs may have to follow the first."""
    return lambda n: n + size - stated, lambda n: n * size // stated


def _changed(inputs: _Shapes, group: Sequence[Axis], change: Callable[[int], int]) -> _Shapes:
    return {
        name: tuple(change(n) if (name, axis) in group else n for axis, n in enumerate(shape))
        for name, shape in inputs.items()
    }
