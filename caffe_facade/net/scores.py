"""A net's outputs as numbers for the log."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import ShapeError
from caffe_facade.formats.names import printable
from caffe_facade.net.graph import Graph

_Totals = tuple[int, dict[str, NDArray[np.float64]]]


@dataclass
class Scores:
    """The mean of each output over the batches that have been added."""

    graph: Graph
    _batches: int = 0
    _sums: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    @classmethod
    def of_last_batch(cls, graph: Graph) -> "Scores":
        scores = cls(graph)
        scores.add_batch()
        return scores

    def add_batch(self) -> None:
        self.graph.faults.check()
        blobs = self.graph.blobs
        self._add(1, {name: blobs[name].values.peek().ravel() for name in self.graph.outputs})

    def pooled(self, gather: Callable[[_Totals], list[_Totals]]) -> "Scores":
        """The scores of all ranks' batches together."""
        pool = Scores(self.graph)
        for totals in gather((self._batches, self._sums)):
            pool._add(*totals)
        return pool

    def fits_with(self, gather: Callable[[list[int]], list[list[int]]]) -> bool:
        """Whether all ranks' outputs have the same sizes, as pooling them needs."""
        sizes = gather([total.size for total in self._sums.values()])
        return sizes.count(sizes[0]) == len(sizes)

    def _add(self, batches: int, sums: Mapping[str, NDArray[np.floating]]) -> None:
        for name, values in sums.items():
            total = self._sums.setdefault(name, np.zeros(values.size))
            if total.size != values.size:
                raise ShapeError(
                    f"{self.graph.source}: output {name!r} cannot be averaged over batches, as its "
                    f"size went from {total.size} to {values.size}."
                )
            total += values
        self._batches += batches

    def mean(self, name: str) -> float | None:
        """Over all elements of an output, or None if there is no such output."""
        return float(self._sums[name].mean()) / self._batches if name in self._sums else None

    def elements(self) -> Iterator[tuple[str, float]]:
        for name, total in self._sums.items():
            yield from ((name, value / self._batches) for value in total.tolist())

    def lines(self) -> Iterator[str]:
        """`name = value` for each element, with its share of the loss if it has one."""
        for name, value in self.elements():
            weight = self.graph.loss_weights[name]
            share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            yield f"{printable(name)} = {value:g}{share}"
