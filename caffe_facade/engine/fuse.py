"""Rewrites a list of ops so that it crosses memory fewer times.

Each function takes the list and its temporaries (see `find_temporaries`), and returns a list that
leaves every other storage as the first one would, up to rounding. They go by data flow alone.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import inf

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.fuse_epilogues import fuse_epilogues
from caffe_facade.engine.fuse_loops import fuse_loops
from caffe_facade.engine.inline_maps import inline_maps, recompute_maps
from caffe_facade.engine.liveness import Liveness
from caffe_facade.engine.recorder import TABLE_OPS, Op, layers_of
from caffe_facade.ops.formula import Formula, identity
from caffe_facade.ops.protocol import Access, Array, Row

_SMALL_MAP = 2**13  # Elements. A launch takes longer than such a map.


def fuse(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    fused = list(ops)
    for rewrite in (
        remove_dead_loops,
        elide_copies,
        fuse_epilogues,
        inline_maps,
        recompute_maps,
        batch_small_maps,
        fuse_loops,
    ):
        fused = rewrite(fused, temporaries)
    return fused


def remove_dead_loops(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """Leave out the maps and sums whose results are overwritten or dropped unread."""
    liveness = Liveness(ops, temporaries)
    return [
        op
        for index, op in enumerate(ops)
        if not op.stage or any(liveness.is_needed_after(index, y) for y in op.stage.outputs)
    ]


def elide_copies(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """Have the op that makes a value write it where it would be copied to, and read it there.

    A layer in place copies its input for the backward pass, and then overwrites the original. So
    a convolution before a BatchNorm, say, writes straight into the BatchNorm's saved input.
    """
    liveness, result = Liveness(ops, temporaries), dict(enumerate(ops))
    # `liveness` is of the old list, so it is not asked about what an earlier elision has changed.
    targets: set[Storage] = set()
    redirected_readers: set[int] = set()
    for index, op in enumerate(ops):
        copy = _whole_copy(op)
        if not copy or index in redirected_readers or {a.storage for a in copy} & targets:
            continue
        source, target = copy
        if not liveness.is_whole(target):  # The layout pass could not reorder that.
            continue
        if not (life := _life_of_copied_value(ops, liveness, index, source, target)):
            continue

        def redirect(array: Array, source: Array = source, target: Array = target) -> Array:
            if array.storage is not source.storage:
                return array
            return replace(array, storage=target.storage, access=Access.WRITE)

        producer, *readers = life
        result[producer] = result[producer].with_outputs(redirect)
        for reader in set(readers) & result.keys():
            result[reader] = result[reader].with_inputs(redirect)
        del result[index]
        targets.add(target.storage)
        redirected_readers.update(readers)
    return list(result.values())


def batch_small_maps(ops: Sequence[Op], temporaries: Collection[Storage]) -> list[Op]:
    """Move the small maps that wait for no other kind of op to the front, a launch for a formula.

    Each BatchNorm has one: it counts the batch in training, and folds its statistics in testing.
    """
    batches: dict[tuple[int, Formula], list[Op]] = defaultdict(list)
    rest: list[Op] = []
    # For each storage, the first round of batches that may read it, and that may write it.
    readable: dict[Storage, float] = defaultdict(int)
    writable: dict[Storage, float] = defaultdict(int)
    for op in ops:
        turn = inf
        if _is_small_map(op):
            turn = max((writable if use.writes else readable)[use.array.storage] for use in op.uses)
        (rest if turn == inf else batches[int(turn), op.arguments[0]]).append(op)
        for array, _, writes in op.uses:
            writable[array.storage] = max(writable[array.storage], turn + 1)
            if writes:
                readable[array.storage] = turn + 1
    front = []
    for (_, formula), batch in sorted(batches.items(), key=lambda item: item[0][0]):
        rows = tuple(Row(op.stage.inputs, op.stage.outputs) for op in batch if op.stage)
        front.append(
            Op("map_each", (formula, rows), {}, layers_of(*batch)) if rows[1:] else batch[0]
        )
    return front + rest


def _is_small_map(op: Op) -> bool:
    if op.kind != "map" or not op.stage:
        return False
    out = op.stage.outputs[0]
    are_rows = all(
        (a.is_contiguous and a.shape == out.shape) or len(a.extent) == 1 for a in op.stage.arrays
    )
    return are_rows and 0 < out.size <= _SMALL_MAP


def _whole_copy(op: Op) -> tuple[Array, Array] | None:
    if op.kind != "map" or op.arguments[0] is not identity or len(op.uses) != 2:
        return None
    (source, is_input, _), (target, _, _) = op.uses
    are_plain = all(a.offset == 0 and a.is_contiguous for a in (source, target))
    are_alike = source.size == target.size > 0 and source.dtype is target.dtype
    is_copy = is_input and source.storage is not target.storage and target.access is Access.WRITE
    return (source, target) if are_plain and are_alike and is_copy else None


def _life_of_copied_value(
    ops: Sequence[Op], liveness: Liveness, index: int, source: Array, target: Array
) -> list[int]:
    """The op that makes what op `index` copies, and then all that read it.

    It is empty unless they could all use `target` in place of `source`.
    """
    readers = []
    for producer, use in liveness.uses_before(index, source.storage):
        if use.writes:
            break
        readers.append((producer, use))
    else:
        return []
    outputs = [u for u in liveness.uses_between(producer, producer + 1, source.storage) if u.writes]
    if outputs != [use] or use.reads or not (use.array.covers(source) and source.covers(use.array)):
        return []
    last = index
    for last, later in liveness.uses_from(index, source.storage):
        if not later.writes:
            readers.append((last, later))
        elif later.reads or not later.array.covers(source):
            return []
        else:
            break
    else:
        if liveness.is_needed_after(last, source):
            return []
    life = [producer, *(reader for reader, _ in readers)]
    if (
        liveness.uses_between(producer, index, target.storage)
        or any(u.writes for u in liveness.uses_between(index + 1, last + 1, target.storage))
        or not all(source.covers(u.array) for _, u in readers)
        # These have their outputs among their positional arguments.
        or any(ops[n].kind in TABLE_OPS for n in life)
    ):
        return []
    return life
