"""Runs maps and sums over a matrix in one launch, with loads and stores of up to 128 bits.

A *sweep* crosses rows and columns once. For channels-last arrays the rows are pixels, and the
columns are channels. A thread keeps to a few neighbouring columns, so it never divides to find its
place, and loads each column's vectors once. The block that ends a column's sums also runs the maps
that follow them, which thus need no launch.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from caffe_facade.backends.cuda.compiler import C_TYPES, widest_pack, with_helpers
from caffe_facade.backends.cuda.loops import DIALECT, block, in_memory_order
from caffe_facade.backends.cuda.program import BLOCK_THREADS, ProgramBuilder
from caffe_facade.ops.array import DType
from caffe_facade.ops.formula import Term, Value, as_tuple, formula_name, spell
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Array, Operand, Resolver, Stage

# Four blocks for each of an H100's 132 processors. It is the same on any card, so sums are too.
_BUSY_BLOCKS = 4 * 132
_MIN_ROWS = 4  # For each thread, before the rows are split further.
_MAX_COLUMNS = 2**16
_MAX_TOTALS = 4  # Floats for each column, in shared memory.
_MAX_ARRAYS = 40


def as_matrix(stage: Stage, by_channel: bool) -> Stage | None:
    """The stage over rows and columns, if each array is such a matrix, a row, or one number."""
    stage = in_memory_order(stage.broadcast(), by_channel)
    size = prod(stage.shape)
    if not size:
        return None
    is_flat = not (stage.sums or by_channel) and stage.reshaped((size,))
    columns = gcd(size, 256) if is_flat else (1, *stage.shape)[-1]
    matrix = stage.reshaped((size // columns, columns))
    if not matrix or columns > _MAX_COLUMNS:
        return None
    for array in matrix.arrays:
        down, across = array.strides
        if down < 0 or not (columns == 1 or across == 1 or (down, across) == (0, 0)):
            return None
    if stage.sums and any(y.strides[0] or not y.strides[1] for y in matrix.outputs):
        return None
    return matrix


def sweeps_of(
    stages: Sequence[Stage], resolve: Resolver, by_channel: bool
) -> Iterator["Sweep | Stage"]:
    """The stages in as few sweeps as their order allows. One that fits no sweep comes as it is."""
    sweep: Sweep | None = None
    for stage in stages:
        matrix = as_matrix(stage, by_channel)
        if sweep and matrix and sweep.add(matrix):
            continue
        if sweep:
            yield sweep
        sweep = Sweep(resolve) if matrix and matrix.shape[0] > 1 else None
        if not (sweep and matrix and sweep.add(matrix)):
            sweep = None
            yield stage
    if sweep:
        yield sweep


def _traced(stage: Stage) -> tuple[tuple[Term, ...], dict[Value, Operand]]:
    """The formula's results, and the operand that each of its symbols stands for."""
    operands = {Value("argument"): x for x in stage.inputs}
    return as_tuple(stage.formula(*operands)), operands


class Slot(NamedTuple):
    """An array as a kernel sees it. Generated source calls their addresses p0, p1..."""

    address: int
    down: int  # Its step from row to row, which is 0 for a vector.
    across: int
    dtype: DType


class Sweep:
    def __init__(self, resolve: Resolver) -> None:
        self.stages: list[Stage] = []
        self.slots: dict[Slot, int] = {}
        self.loaded: set[int] = set()  # Those that the loop over the rows reads from memory.
        self.stored: set[int] = set()
        self._resolve = resolve
        self._scalars: list[float] = []
        self._body: list[str] = []  # For each element.
        self._ending: list[str] = []  # For each column, once its sums are whole.
        self._results: set[int] = set()  # The slots that the ending writes.
        self._totals: list[str] = []  # The C++ type of each sum.
        self._summed: dict[int, int] = {}  # The sums, by the identities of their terms.
        self._identities: dict[Hashable, int] = {}
        self._writes = Counter[Slot]()  # How often each has been written so far.

    @classmethod
    def of(cls, stages: Sequence[Stage], resolve: Resolver) -> "Sweep":
        """For stages that are known to make one sweep."""
        sweep = cls(resolve)
        added = [sweep.add(stage) for stage in stages]
        assert all(added)
        return sweep

    def sample(self, elements: int) -> list[Stage]:
        """Its stages over the first rows, with each slot in a storage of its own, for a trial."""
        rows = max(2, elements // self.stages[0].shape[1])

        def sampled(array: Array) -> Array:
            return replace(array[:rows], storage=self._slot(array), offset=0)

        return [stage.viewed(sampled) for stage in self.stages]

    def add(self, stage: Stage) -> bool:
        """Take in the next stage, which is from `as_matrix`, if that is possible."""
        if self.stages and len(self.slots) + len(stage.arrays) > _MAX_ARRAYS:
            return False
        shape = (self.stages or [stage])[0].shape
        if stage.shape == shape:
            is_added = self._add_deviation(stage) or self._add_to_body(stage)
        else:
            is_added = stage.shape == (1, shape[1]) and self._add_to_ending(stage)
        if is_added:
            self.stages.append(stage)
            self._writes.update(map(self._slot, stage.outputs))
        return is_added

    def _add_to_body(self, stage: Stage) -> bool:
        read = [self._slot(x) for x in stage.inputs if isinstance(x, Array)]
        if any(self.slots.get(slot) in self._results for slot in read):
            return False
        if stage.sums and self._floats() + len(stage.outputs) > _MAX_TOTALS:
            return False
        self.loaded |= {self._number(slot) for slot in read} - self.stored
        names = [self._name(x, in_body=True) for x in stage.inputs]
        statements, results = spell(stage.formula, names, DIALECT)
        terms = self._identities_of(*_traced(stage))
        for y, result, term in zip(stage.outputs, results, terms, strict=True):
            if stage.sums:
                number = len(self._totals)
                self._totals.append("Sum")
                self._summed[term] = number
                statements.append(f"t{number}[k].add({result}, count == 0);")
                self._store_sum(y, f"totals.t{number}.sum()", stage.accumulate)
            else:
                self.stored.add(number := self._number(self._slot(y)))
                statements.append(f"a{number}.at[k] = {result};")
        self._body += block("", statements)
        return True

    def _add_deviation(self, stage: Stage) -> bool:
        """The sum of (x - centre)², where x is summed already, needs no second trip."""
        (term, *others), operands = _traced(stage)
        match term:
            case Value("multiply", (Value("subtract", (x, Value() as centre)) as a, b)) if a is b:
                vector = operands.get(centre)
            case _:
                return False
        number = self._summed.get(self._identities_of([x], operands)[0])
        if others or not stage.sums or number is None:
            return False
        if not isinstance(vector, Array) or vector.strides[0] or self._floats() + 2 > _MAX_TOTALS:
            return False
        self._totals[number] = "Moments"
        distance = f"totals.t{number}.squared_distance_from({self._name(vector, in_body=False)})"
        self._store_sum(stage.outputs[0], distance, stage.accumulate)
        return True

    def _add_to_ending(self, stage: Stage) -> bool:
        if stage.sums or not self._totals:
            return False
        names = [self._name(x, in_body=False) for x in stage.inputs]
        statements, results = spell(stage.formula, names, DIALECT)
        stores = [f"{self._result(y)} = {x};" for y, x in zip(stage.outputs, results, strict=True)]
        self._ending += block("", statements + stores)
        return True

    def _store_sum(self, y: Array, total: str, accumulate: bool) -> None:
        target = self._result(y)
        self._ending.append(f"{target} = {f'{target} + ' * accumulate}{total};")

    def _result(self, y: Array) -> str:
        self._results.add(number := self._number(self._slot(y)))
        return f"p{number}[column]"

    def _floats(self) -> int:
        return sum(3 if kind == "Moments" else 1 for kind in self._totals)

    def _slot(self, array: Array) -> Slot:
        down, across = array.canonical_strides
        return Slot(self._resolve(array), down, across, array.dtype)

    def _number(self, slot: Slot) -> int:
        return self.slots.setdefault(slot, len(self.slots))

    def _name(self, x: Operand, in_body: bool) -> str:
        if not isinstance(x, Array):
            self._scalars.append(float(x))
            return f"s{len(self._scalars) - 1}"
        number = self._number(slot := self._slot(x))
        if not in_body:
            return f"float(p{number}[column * {slot.across}])"
        return f"float(a{number}.at[k])" if slot.down else f"c{number}[k]"

    def _identities_of(self, terms: Sequence[Term], operands: dict[Value, Operand]) -> list[int]:
        """Equal numbers for terms that apply the same operations to the same values."""
        known: dict[Term, int] = {}

        def identity(term: Term) -> int:
            if term not in known:
                x = operands.get(term, term) if isinstance(term, Value) else term
                key: Hashable = x
                if isinstance(x, Array):
                    key = (slot := self._slot(x)), self._writes[slot]
                elif isinstance(x, Value):
                    key = x.operation, *map(identity, x.operands)
                known[term] = self._identities.setdefault(key, len(self._identities))
            return known[term]

        return list(map(identity, terms))

    @property
    def lanes(self) -> int:
        """How many columns a thread takes."""
        matrices = [slot for slot in self.slots if slot.down]
        sizes = self.stages[0].shape[1], *(slot.down for slot in matrices)
        return widest_pack(gcd(*sizes), [(slot.address, slot.dtype) for slot in matrices])

    def launch(self, program: ProgramBuilder, lanes: int) -> None:
        rows, columns = self.stages[0].shape
        packs = columns // lanes
        # A tile is at least a cache line wide. Narrow ones share out the merging of sums.
        width = min(max(8, gcd(packs, 8 if self._totals else 32)), 1 << (packs - 1).bit_length())
        tiles, lines = ceil_div(packs, width), BLOCK_THREADS // width
        blocks = _BUSY_BLOCKS * (1 if self._totals else 4)
        splits = max(1, min(blocks // tiles, ceil_div(rows, lines * _MIN_ROWS)))
        merging = []
        if self._totals:
            parts = program.workspace(tiles * splits * width * lanes * self._floats())
            merging = [parts, program.table(np.zeros(ceil_div(tiles, 2), np.int64))]
        arguments = [number for slot in self.slots for number in (slot.address, slot.down)]
        sizes = rows, columns, width.bit_length() - 1, tiles, splits
        label = ", ".join(dict.fromkeys(formula_name(stage.formula) for stage in self.stages))
        threads = tiles * splits * BLOCK_THREADS
        program.launch(
            self.source(lanes),
            "sweep",
            threads,
            *arguments,
            *self._scalars,
            *sizes,
            *merging,
            label=label,
        )

    def source(self, lanes: int) -> str:
        slots = list(enumerate(self.slots))
        parameters = [f"{C_TYPES[slot.dtype]}* p{n}, unsigned down{n}" for n, slot in slots]
        parameters += [f"float s{n}" for n in range(len(self._scalars))]
        parameters += [
            f"unsigned {name}" for name in ("rows", "columns", "bits", "tiles", "splits")
        ]
        parameters += ["Totals* parts", "unsigned* arrivals"] if self._totals else []
        totals = list(enumerate(self._totals))
        body = [
            "const unsigned tile = blockIdx.x % tiles, split = blockIdx.x / tiles;",
            "const unsigned line = threadIdx.x >> bits, lines = blockDim.x >> bits;",
            "const unsigned first = ((tile << bits) + threadIdx.x - (line << bits)) * LANES;",
            *(f"{kind}::Running t{n}[LANES] = {{}};" for n, kind in totals),
            "float count = 0;",
            *block("if (first < columns)", self._loop(slots)),
            *(self._merging(totals, lanes) if totals else ()),
        ]
        header = f'extern "C" __global__ void __launch_bounds__(256) sweep({", ".join(parameters)})'
        fields = " ".join(f"{kind} t{n};" for n, kind in totals)
        merges = " ".join(f"t{n}.merge(other.t{n});" for n, _ in totals)
        text = [
            f"#define LANES {lanes}",
            f"struct Totals {{ {fields} __device__ void merge(Totals other) {{ {merges} }} }};",
            *block(header, body),
        ]
        return with_helpers("\n".join(text) + "\n", "packs", "column_sums")

    def _loop(self, slots: Sequence[tuple[int, Slot]]) -> list[str]:
        vectors = [(n, slot) for n, slot in slots if n in self.loaded and not slot.down]
        matrices = [(n, slot) for n, slot in slots if slot.down]
        row = [
            *(f"Pack<{C_TYPES[slot.dtype]}, LANES> a{n};" for n, slot in matrices),
            *(f"a{n}.load(p{n} + row * down{n} + first);" for n, _ in matrices if n in self.loaded),
            *block("FOR_LANES(k, LANES)", self._body),
            *(f"a{n}.store(p{n} + row * down{n} + first);" for n in sorted(self.stored)),
        ]
        rows = (
            "for (unsigned row = split * lines + line; row < rows; row += splits * lines, ++count)"
        )
        return [
            *(f"float c{n}[LANES];" for n, _ in vectors),
            *(f"FOR_LANES(k, LANES) c{n}[k] = p{n}[(first + k) * {s.across}];" for n, s in vectors),
            # Loads cannot pass a store, so only a loop with none gains from being unrolled.
            f"#pragma unroll {1 if self.stored else 4 if len(matrices) == 1 else 2}",
            *block(rows, row),
        ]

    def _merging(self, totals: Sequence[tuple[int, str]], lanes: int) -> list[str]:
        own = ", ".join(f"t{n}[k].finished(count)" for n, _ in totals)
        return [
            "__shared__ Totals shared[BLOCK * LANES];",
            f"FOR_LANES(k, LANES) shared[threadIdx.x * LANES + k] = {{{own}}};",
            f"const unsigned tile_bits = bits + {lanes.bit_length() - 1};",
            "const unsigned column = (tile << tile_bits) + threadIdx.x;",
            "Totals totals, *own_parts = parts + (tile * splits << tile_bits);",
            "const bool has_totals = merge_tile(",
            "    shared, lines, tile_bits, split, splits, own_parts, arrivals + tile, totals);",
            *block("if (has_totals && column < columns)", self._ending),
        ]
