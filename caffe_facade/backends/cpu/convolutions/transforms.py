"""The matrices of Winograd's algorithm along one axis, and kernels that apply them.

With d the inputs of a tile and g the filter, its outputs are A' ((G g) * (B' d)). The filter's
gradient for output gradients e is G' ((A e) * (B' d)).
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.compiler import compile_entry
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.winograd import BLOCK

Matrix = NDArray[np.float64]
# Where the polynomials are evaluated, besides infinity, by the number of inputs. For six, these
# give a third of the rounding error of the customary 0, ±1, ±2.
POINTS = {
    1: (),
    4: (0, 1, -1),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
_IMPORTS = "from caffe_facade.backends.cpu.kernels.vectors import multiply, subtract\n"


class Axis(NamedTuple):
    """A tile's numbers of outputs and of taps."""

    outputs: int
    taps: int

    @property
    def inputs(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def a(self) -> Matrix:
        return self._powers(self.outputs)

    @property
    def g(self) -> Matrix:
        points = np.array(POINTS[self.inputs])
        norms = [np.prod(point - np.delete(points, i)) for i, point in enumerate(points)]
        return np.asarray(self._powers(self.taps) / np.array([*norms, 1.0])[:, None])

    @property
    def b(self) -> Matrix:
        """B', whose rows are the polynomials that vanish at all points but one."""
        points = list(POINTS[self.inputs])
        roots = (points[:i] + points[i + 1 :] for i in range(self.inputs))
        rows = [np.atleast_1d(np.poly(some))[::-1] for some in roots]
        return np.array([np.pad(row, (0, self.inputs - len(row))) for row in rows])

    def _powers(self, count: int) -> Matrix:
        finite = np.vander(np.array(POINTS[self.inputs], float), count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])


def sweep_kernel(matrix: Matrix) -> int:
    """The kernel that `kernels.winograd.sweep` calls, to apply a matrix at each place of a grid."""
    return _compiled(tuple(map(tuple, matrix.astype(np.float32).tolist())))


@functools.cache
def _compiled(rows: tuple[tuple[float, ...], ...]) -> int:
    loads = [f"x{j} = load(source, {j} * along)" for j in range(len(rows[0]))]
    stores = [f"store(target, {i} * out_along, y{i})" for i in range(len(rows))]
    names = "along, out_along, outer, outer_step, out_outer_step, inner, inner_step, out_inner_step"
    return compile_entry(
        [
            *(f"{name} = arguments[{n}]" for n, name in enumerate(names.split(", "), 1)),
            "out = floats_at(task)",
            "for i in range(outer):",
            "    for j in range(inner):",
            f"        for lane in range(0, {BLOCK}, {LANES}):",
            "            source = at(scratch, i * outer_step + j * inner_step + lane)",
            "            target = at(out, i * out_outer_step + j * out_inner_step + lane)",
            *(f"            {line}" for line in (*loads, *_statements(np.array(rows)), *stores)),
        ],
        _IMPORTS,
    )


def _statements(matrix: Matrix) -> Iterator[str]:
    """y = matrix x. The points come in pairs ±p, whose rows or columns share their work."""
    matrix, names = matrix.copy(), [f"x{j}" for j in range(matrix.shape[1])]
    for j, k in _alike_but_for_signs(matrix.T):
        yield f"x{j}, x{k} = add(x{j}, x{k}), subtract(x{j}, x{k})"
        first, second = matrix[:, j].copy(), matrix[:, k].copy()
        matrix[:, j], matrix[:, k] = (first + second) / 2, (first - second) / 2
    pairs = _alike_but_for_signs(matrix)
    for i, k in pairs:
        yield f"even = {_combination((matrix[i] + matrix[k]) / 2, names)}"
        yield f"odd = {_combination((matrix[i] - matrix[k]) / 2, names)}"
        yield f"y{i}, y{k} = add(even, odd), subtract(even, odd)"
    for i in sorted(set(range(len(matrix))).difference(*pairs)):
        yield f"y{i} = {_combination(matrix[i], names)}"


def _alike_but_for_signs(rows: Matrix) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for i, k in combinations(range(len(rows)), 2):
        is_free = not any(i in pair or k in pair for pair in pairs)
        if is_free and np.count_nonzero(rows[i]) > 1 and np.array_equal(abs(rows[i]), abs(rows[k])):
            pairs.append((i, k))
    return pairs


def _combination(weights: Matrix, names: Sequence[str]) -> str:
    terms = [(weight, name) for weight, name in zip(weights.tolist(), names, strict=True) if weight]
    text = ""
    for weight, name in sorted(terms, key=lambda term: term[0] != 1):
        if not text:
            text = name if weight == 1 else f"multiply({name}, splat({weight!r}))"
        elif abs(weight) == 1:
            text = f"{'add' if weight > 0 else 'subtract'}({text}, {name})"
        else:
            text = f"fma({name}, splat({weight!r}), {text})"
    return text or "splat(0.0)"
