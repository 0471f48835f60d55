"""Each rewrite alone, against the list that it was given."""

import numpy as np
import pytest

from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.fuse import elide_copies, fuse, remove_dead_loops
from caffe_facade.engine.fuse_epilogues import fuse_epilogues
from caffe_facade.engine.fuse_loops import fuse_loops
from caffe_facade.engine.memory import place_in_arena, plan_memory
from caffe_facade.ops.formula import (
    difference,
    identity,
    product,
    quotient,
    relu,
    square,
    tanh,
    total,
    zero,
)
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.protocol import Epilogue
from tests.engine.support import kinds, rewritten

IMAGES = 2, 3, 4, 5
SAME_SIZE = Convolution(2, 3, 3, 1, (4, 5), (3, 3), (1, 1), (1, 1), (1, 1))


@pytest.fixture
def blobs():
    return [Tensor(IMAGES) for _ in range(4)]


@pytest.fixture
def weights():
    return Tensor((3, 3, 3, 3))


@pytest.fixture
def channels():
    return Tensor((3, 1, 1))


def convolve(ops, x, weights, y):
    ops.convolve(SAME_SIZE, x.read(), weights.read(), Epilogue(), out=y.overwrite())


def test_a_map_that_nothing_reads_is_removed(blobs):
    x, y, unread, _ = blobs

    def record(ops):
        ops.map(square, x.read(), out=unread.overwrite())
        ops.map(zero, out=y.overwrite())
        ops.map(abs, x.read(), out=y.overwrite())
        ops.map(zero, out=y.modify()[:1])

    assert len(rewritten(remove_dead_loops, record, [x, y])) == 2
    assert len(rewritten(remove_dead_loops, record, [x, y, unread])) == 3


def test_a_value_that_is_copied_and_then_overwritten_is_made_in_the_copy(device, blobs, weights):
    x, y, saved, _ = blobs

    def record(ops):
        convolve(ops, x, weights, y)
        ops.map(identity, y.read(), out=saved.overwrite())
        ops.map(tanh, y.read(), out=y.overwrite())

    assert kinds(rewritten(elide_copies, record, [x, y, saved, weights])) == ["convolve", "map"]


@pytest.mark.parametrize("obstacle", ["observed", "target read", "target written", "part written"])
def test_a_copy_that_is_needed_stays(blobs, obstacle):
    x, y, saved, z = blobs

    def record(ops):
        ops.map(square, x.read(), out=y.overwrite())
        if obstacle == "target read":
            ops.map(abs, saved.read(), out=z.overwrite())
        ops.map(identity, y.read(), out=saved.overwrite())
        if obstacle == "target written":
            ops.map(tanh, saved.read(), out=saved.overwrite())
        if obstacle == "part written":
            ops.map(zero, out=y.modify()[:1])
        elif obstacle != "observed":
            ops.map(tanh, y.read(), out=y.overwrite())

    assert identity in [op.arguments[0] for op in rewritten(elide_copies, record, blobs)]


def standardize(x, mean):
    return (x - mean) / (2.0 + abs(mean))


def negated_difference(offset, x):
    return -(offset - x * 3.0)


@pytest.mark.parametrize("formula", [total, difference, product, standardize, negated_difference])
def test_an_affine_map_and_a_relu_join_the_convolution(device, blobs, weights, channels, formula):
    x, y, *_ = blobs

    def record(ops):
        convolve(ops, x, weights, y)
        for _ in range(2):
            order = -1 if formula is negated_difference else 1
            ops.map(formula, *[y.read(), channels.read()][::order], out=y.overwrite())
        ops.map(relu, y.read(), 0.25, out=y.overwrite())

    *folds, last = rewritten(fuse_epilogues, record, [x, y, weights, channels])
    assert last.kind == "convolve"
    assert [op.uses[-1].array.size for op in folds] == [3, 3]


@pytest.mark.parametrize(
    "obstacle",
    ["curved", "divisor", "by pixel", "after relu", "read first", "input changed", "onto input"],
)
def test_a_map_that_an_epilogue_cannot_do_stays(blobs, weights, channels, obstacle):
    (x, y, z, _), pixels = blobs, Tensor((4, 5))

    def record(ops):
        convolve(ops, x, weights, y)
        if obstacle == "after relu":
            ops.map(relu, y.read(), 0.0, out=y.overwrite())
        if obstacle == "read first":
            ops.reduce(identity, y.read(), out=channels.overwrite())
        if obstacle == "input changed":
            ops.map(square, z.read(), out=x.overwrite())
        formula, *operands = {
            "curved": (square, y.read()),
            "divisor": (quotient, channels.read(), y.read()),
            "by pixel": (product, y.read(), pixels.read()),
        }.get(obstacle, (product, y.read(), channels.read()))
        ops.map(formula, *operands, out=(x if obstacle == "onto input" else y).overwrite())

    observed = [x, z, weights, channels, pixels, *[y] * (obstacle != "onto input")]
    assert rewritten(fuse_epilogues, record, observed)[-1].kind == "map"


def test_a_map_into_another_blob_joins_the_convolution_only_if_the_first_is_unobserved(
    blobs, weights
):
    x, y, z, _ = blobs

    def record(ops):
        convolve(ops, x, weights, y)
        ops.map(relu, y.read(), 0.0, out=z.overwrite())

    assert kinds(rewritten(fuse_epilogues, record, [x, z, weights])) == ["convolve"]
    assert kinds(rewritten(fuse_epilogues, record, [x, y, z, weights])) == ["convolve", "map"]


def test_maps_over_the_same_elements_become_one(blobs, channels):
    x, y, z, _ = blobs

    def record(ops):
        ops.map(identity, x.read().reshape(120), out=y.overwrite().reshape(120))
        ops.map(difference, y.read(), channels.read(), out=y.overwrite())
        ops.map(abs, y.read().reshape(6, 20), out=z.overwrite().reshape(6, 20))

    for observed in [x, y, z], [x, z]:
        (op,) = rewritten(fuse_loops, record, [*observed, channels])
        assert sum(use.writes for use in op.uses) == len(observed) - 1


def test_a_map_that_reads_other_elements_of_a_result_waits_for_it():
    x, y = Tensor((8,)), Tensor((8,))

    def record(ops):
        ops.map(identity, x.read(), out=y.overwrite())
        ops.map(identity, y.read()[::-1], out=x.overwrite())

    assert kinds(rewritten(fuse_loops, record, [x, y])) == ["map", "map"]


def test_a_sum_for_each_channel_gathers_its_neighbours(device, blobs, channels):
    x = blobs[0]

    def record(ops):
        ops.map(abs, x.read(), out=x.overwrite())
        ops.reduce(identity, x.read(), out=channels.overwrite())
        ops.map(abs, channels.read(), out=channels.overwrite())
        ops.map(difference, x.read(), channels.read(), out=x.overwrite())

    assert kinds(rewritten(fuse_loops, record, [x, channels])) == ["by_channel"]


def test_a_very_long_chain_of_maps_is_cut_into_kernels_of_a_bounded_size():
    x = Tensor((8,))

    def record(ops):
        for _ in range(1280):
            ops.map(abs, x.read(), out=x.overwrite())

    assert 10 <= len(rewritten(fuse_loops, record, [x])) <= 100


def random_list(random, blobs, weights, channels):
    """A recording function. Few formulas are used, as each new mixture has to be compiled."""
    steps = [
        (random.choice(8), *random.choice(len(blobs), 2, replace=False), random.random() < 0.5)
        for _ in range(14)
    ]

    def record(ops):
        for kind, a, b, in_place in steps:
            x, y = blobs[a], blobs[a if in_place else b]
            if kind < 2:
                convolve(ops, x, weights, blobs[b])
                ops.map(product, blobs[b].read(), 0.25, out=y.overwrite())
            elif kind < 4:
                ops.map(identity, x.read(), out=blobs[b].overwrite())
            elif kind == 4:
                ops.map(difference, x.read(), channels.read(), out=y.overwrite())
            elif kind == 5:
                ops.reduce(product, x.read(), 1 / 40, out=channels.overwrite())
            elif kind == 6:
                ops.map(identity, x.read()[:, ::-1][:1], out=blobs[b].modify()[1:])
            else:
                ops.softmax(x.read().reshape(2, 3, 20), out=y.overwrite().reshape(2, 3, 20))

    return record


def with_shared_memory(ops, temporaries):
    memory = plan_memory(ops, temporaries)
    arena = Tensor((memory.size,))
    arena.host()[...] = np.nan
    return place_in_arena(ops, memory, arena.storage)


def fused_with_shared_memory(ops, temporaries):
    return with_shared_memory(fuse(ops, temporaries), temporaries)


@pytest.mark.parametrize(
    ("rewrite", "lists"),
    [
        (remove_dead_loops, 150),
        (elide_copies, 300),
        (fuse_epilogues, 300),
        (with_shared_memory, 150),
        (fuse_loops, 6),
        (fused_with_shared_memory, 10),
    ],
)
def test_random_lists_leave_what_is_observed_as_it_would_be(rewrite, lists, weights, channels):
    for seed in range(lists):
        random, blobs = np.random.default_rng(seed), [Tensor(IMAGES) for _ in range(5)]
        record, count = random_list(random, blobs, weights, channels), random.integers(1, 6)
        rewritten(rewrite, record, [*blobs[:count], weights, channels], blobs[count:])
