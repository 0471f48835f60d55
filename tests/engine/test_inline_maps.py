"""The rewrites for a GPU, each against the list as it was recorded."""

import pytest

from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.fuse import batch_small_maps
from caffe_facade.engine.inline_maps import inline_maps, recompute_maps
from caffe_facade.ops.formula import difference, exp, identity, product, square, total
from tests.engine.support import kinds, rewritten


@pytest.fixture
def tensors(device):
    return [Tensor((3, 4, 5)) for _ in range(5)]


def test_a_map_moves_into_its_reader_past_other_ops(tensors):
    a, b, c, d, _ = tensors

    def record(ops):
        ops.map(square, a.read(), out=b.overwrite())
        ops.softmax(a.read(), out=c.overwrite())
        ops.map(total, b.read().reshape(60), c.read().reshape(60), out=d.overwrite().reshape(60))

    assert kinds(rewritten(inline_maps, record, [d], [a])) == ["softmax", "map"]
    assert len(rewritten(inline_maps, record, [b, d], [a])) == 3


def test_it_stays_if_its_input_changes_first(tensors):
    a, b, c, *_ = tensors

    def record(ops):
        ops.map(square, a.read(), out=b.overwrite())
        ops.softmax(a.read(), out=a.overwrite())
        ops.map(total, b.read(), a.read(), out=c.overwrite())

    assert len(rewritten(inline_maps, record, [c], [a])) == 3


def test_it_stays_if_its_reader_would_overwrite_what_other_threads_need(tensors):
    a, b, *_ = tensors

    def record(ops):
        ops.map(square, a.read()[:, ::-1], out=b.overwrite())
        ops.map(square, b.read(), out=a.overwrite())

    assert len(rewritten(inline_maps, record, [a])) == 2


@pytest.mark.parametrize(("formula", "count"), [(product, 2), (lambda x, y: exp(x) * y, 3)])
def test_a_cheap_map_in_place_is_repeated_in_a_sum_and_a_map(tensors, formula, count):
    x, dy, *_ = tensors
    sums = Tensor((4, 1))

    def record(ops):
        ops.map(formula, x.read(), dy.read(), out=dy.overwrite())
        ops.reduce(product, x.read(), dy.read(), out=sums.overwrite())
        ops.map(difference, dy.read(), sums.read(), out=dy.overwrite())

    assert len(rewritten(inline_maps, record, [dy], [x])) == count


def test_of_two_copies_only_the_observed_one_is_stored(tensors):
    a, b, c, d, _ = tensors

    def record(ops):
        ops.map(identity, a.read(), a.read(), out=(b.overwrite(), c.overwrite()))
        ops.map(square, b.read(), out=d.overwrite())

    copy, _ = rewritten(inline_maps, record, [c, d], [a])
    assert [y.storage for y in copy.stage.outputs] == [c.storage]


@pytest.mark.parametrize("changes_the_scale", [False, True])
def test_a_stored_result_is_worked_out_again_from_what_is_loaded_anyway(tensors, changes_the_scale):
    x, y, z, *_ = tensors
    scale = Tensor((4, 1))

    def record(ops):
        ops.map(product, x.read(), scale.read(), out=y.overwrite())
        if changes_the_scale:
            ops.map(square, scale.read(), out=scale.overwrite())
        ops.map(total, x.read(), y.read(), out=z.overwrite())

    last = rewritten(recompute_maps, record, [y, z], [x, scale])[-1]
    assert any(use.array.storage is y.storage for use in last.uses) == changes_the_scale


def test_small_maps_go_first_in_batches_unless_they_wait_for_another_op(tensors):
    a, b, c, d, e = tensors

    def record(ops):
        ops.softmax(e.read(), out=d.overwrite())
        for each in a, b, a, e, d:
            ops.map(square, each.read(), out=each.overwrite())
        ops.map(square, a.read(), out=c.overwrite())

    found = kinds(rewritten(batch_small_maps, record, tensors))
    assert found == ["map_each", "map", "map", "softmax", "map", "map"]
