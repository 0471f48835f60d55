"""A net's outputs as numbers for the log."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import ShapeError
from caffe_facade.formats.names import printable
from caffe_facade.layer_types.forks.detection.detection_evaluate import COLUMNS
from caffe_facade.net.average_precision import average_precisions
from caffe_facade.net.graph import Graph
from caffe_facade.ops.protocol import HostArray

_Tables = dict[str, list[tuple[int, HostArray]]]  # For each output, batches with their numbers.
_Totals = tuple[int, dict[str, NDArray[np.float64]], _Tables]


@dataclass
class Scores:
    """The mean of each output over the batches that have been added.

    An output that is a table of true and false detections gets its mean average precision instead.
    """

    graph: Graph
    ap_version: str = "Integral"
    expects_tables: bool = False  # Whether any layer's output is a table if it is shaped as one.
    _batches: int = 0
    _sums: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    _tables: _Tables = field(default_factory=dict)

    @classmethod
    def of_last_batch(cls, graph: Graph, ap_version: str = "Integral") -> "Scores":
        scores = cls(graph, ap_version)
        scores.add_batch()
        return scores

    def add_batch(self, number: int | None = None) -> None:
        """Ranks that share a test give each batch's `number`, which orders tied detections."""
        self.graph.faults.check()
        outputs = {name: self.graph.blobs[name].values.peek() for name in self.graph.outputs}
        number = self._batches if number is None else number
        tables = {name: [(number, outputs.pop(name)[0, 0].copy())] for name in self._table_names()}
        self._add(1, {name: values.ravel() for name, values in outputs.items()}, tables)

    def _table_names(self) -> list[str]:
        graph = self.graph
        if not self.expects_tables:
            nodes = (node for node in graph.nodes if node.layer.scores_detections)
            return [node.top_names[0] for node in nodes if node.top_names[0] in graph.outputs]
        shapes = {name: graph.blobs[name].shape for name in graph.outputs}
        if names := [name for name, s in shapes.items() if (*s[:2], *s[3:]) == (1, 1, COLUMNS)]:
            return names
        raise ShapeError(
            f'{graph.source}: eval_type "detection" needs an output of shape (1, 1, rows, '
            f"{COLUMNS}), as DetectionEvaluate makes, but the outputs are {shapes}."
        )

    def pooled(self, gather: Callable[[_Totals], list[_Totals]]) -> "Scores":
        """The scores of all ranks' batches together."""
        pool = Scores(self.graph, self.ap_version, self.expects_tables)
        for totals in gather((self._batches, self._sums, self._tables)):
            pool._add(*totals)
        return pool

    def fits_with(self, gather: Callable[[list[int]], list[list[int]]]) -> bool:
        """Whether all ranks' outputs have the same sizes, as pooling them needs."""
        sizes = gather([total.size for total in self._sums.values()])
        return sizes.count(sizes[0]) == len(sizes)

    def _add(self, batches: int, sums: Mapping[str, NDArray[np.floating]], tables: _Tables) -> None:
        for name, values in sums.items():
            total = self._sums.setdefault(name, np.zeros(values.size))
            if total.size != values.size:
                raise ShapeError(
                    f"{self.graph.source}: output {name!r} cannot be averaged over batches, as its "
                    f"size went from {total.size} to {values.size}."
                )
            total += values
        for name, numbered in tables.items():
            self._tables.setdefault(name, []).extend(numbered)
        self._batches += batches

    def mean(self, name: str) -> float | None:
        """Over all elements or classes of an output, or None if there is no such output."""
        if name in self._tables:
            precisions = self._precisions(name)
            return sum(precisions.values()) / max(len(precisions), 1)
        return float(self._sums[name].mean()) / self._batches if name in self._sums else None

    def _precisions(self, name: str) -> dict[int, float]:
        in_order = sorted(self._tables[name], key=lambda batch: batch[0])
        return average_precisions(np.vstack([rows for _, rows in in_order]), self.ap_version)

    def elements(self) -> Iterator[tuple[str, float]]:
        for name in self.graph.outputs:
            if name in self._sums:
                yield from ((name, value / self._batches) for value in self._sums[name].tolist())
            elif (mean := self.mean(name)) is not None:
                yield name, mean

    def class_lines(self) -> Iterator[str]:
        """The average precision of each class in each table, as SSD logs it."""
        for name in self._tables:
            yield from (f"class{c}: {value:g}" for c, value in self._precisions(name).items())

    def lines(self) -> Iterator[str]:
        """`name = value` for each element, with its share of the loss if it has one."""
        for name, value in self.elements():
            weight = self.graph.loss_weights[name]
            share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            yield f"{printable(name)} = {value:g}{share}"
