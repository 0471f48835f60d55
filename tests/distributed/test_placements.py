import itertools
from typing import NamedTuple

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import distributed
from caffe_facade.distributed import (
    PlacedBlob,
    PlacedLayer,
    Replicate,
    Shard,
    distribute,
    redistribute,
)
from caffe_facade.errors import DefinitionError, ShapeError, UsageError
from caffe_facade.proto.caffe_pb2 import LayerParameter
from tests.distributed.support import run_ranks
from tests.support import assert_close, inputs, layer, write

WHOLE = Replicate()
FILLERS = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'
CONVOLUTION = f"convolution_param {{ num_output: 2 kernel_size: 3 {FILLERS} }}"
MAXIMA = "pooling_param { kernel_size: 2 stride: 2 }"


def dense(axis=1):
    return f"inner_product_param {{ num_output: 3 axis: {axis} {FILLERS} }}"


class Case(NamedTuple):
    type: str
    shape: tuple
    given: list
    expected: object
    options: str = ""
    tops: int = 1


# On three ranks, an axis of 4 or 5 is cut unevenly, and one of 2 leaves a rank with nothing.
ELEMENTWISE = "AbsVal BNLL ELU Exp Log Power ReLU Sigmoid Swish TanH Threshold"
CASES = [
    *(Case(kind, (4, 2), [Shard(-1)], Shard(1)) for kind in ELEMENTWISE.split()),
    Case("Clip", (4, 2), [Shard(0)], Shard(0), "clip_param { min: -0.5 max: 0.5 }"),
    Case("ReLU", (4, 2), [WHOLE], WHOLE),
    Case("Split", (4, 2), [Shard(0)], Shard(0), tops=2),
    Case("Eltwise", (4, 2), [WHOLE, Shard(1), Shard(0)], Shard(1), "eltwise_param {operation: 0}"),
    Case("PReLU", (2, 4), [Shard(0)], Shard(0)),
    Case("PReLU", (2, 4, 2), [Shard(2)], Shard(2)),
    Case("PReLU", (2, 4), [Shard(1)], WHOLE),
    Case("PReLU", (4, 2), [Shard(1)], Shard(1), "prelu_param { channel_shared: true }"),
    Case("Softmax", (2, 4, 2), [Shard(0)], Shard(0)),
    Case("Softmax", (2, 4, 2), [Shard(1)], WHOLE),
    Case("Softmax", (2, 4, 2), [Shard(2)], Shard(2)),
    Case("Softmax", (2, 4, 2), [Shard(2)], WHOLE, "softmax_param { axis: -1 }"),
    Case("Convolution", (5, 2, 4, 4), [Shard(0)], Shard(0), CONVOLUTION),
    Case("Convolution", (2, 2, 4, 4), [Shard(-4)], Shard(0), CONVOLUTION),
    Case("Convolution", (2, 2, 4, 4), [Shard(1)], WHOLE, CONVOLUTION),
    Case("Convolution", (2, 2, 4, 4), [Shard(3)], WHOLE, CONVOLUTION),
    Case("Deconvolution", (2, 2, 4, 4), [Shard(0)], Shard(0), CONVOLUTION),
    Case("Pooling", (2, 2, 4, 4), [Shard(0)], Shard(0), MAXIMA, tops=2),
    Case("Pooling", (2, 2, 4, 4), [Shard(2)], WHOLE, MAXIMA),
    Case("InnerProduct", (5, 4), [Shard(0)], Shard(0), dense()),
    Case("InnerProduct", (5, 2, 4), [Shard(1)], WHOLE, dense()),
    Case("InnerProduct", (5, 2, 4), [Shard(1)], Shard(1), dense(-1)),
    Case("InnerProduct", (5, 4), [Shard(0)], WHOLE, dense(0)),
    Case("Triu", (16, 4, 4), [Shard(0)], Shard(0)),
    Case("Triu", (16, 4, 4), [Shard(1)], WHOLE),
    Case("Triu", (16, 4, 4), [Shard(-1)], WHOLE),
    Case("Triu", (4, 2, 4, 4), [Shard(1)], Shard(1), "triu_param { diagonal: 1 }"),
    Case("BatchNorm", (5, 2), [Shard(0)], WHOLE),
    Case("Flatten", (4, 2, 2), [WHOLE], WHOLE),
    Case("Concat", (4, 2), [Shard(0), WHOLE], WHOLE),
]


def part_of(array, placement, comm):
    if placement == WHOLE:
        return array
    return np.array_split(array, comm.size, placement.axis)[comm.rank]


def whole(blob):
    return redistribute(blob, WHOLE).local


def assert_same_on_all_ranks(comm, array):
    for theirs in comm.allgather_obj(np.array(array)):
        np.testing.assert_array_equal(theirs, array)


def check_redistribution(comm):
    data = np.arange(40, dtype=np.float32).reshape(5, 2, 4)
    for old, new in itertools.product([WHOLE, Shard(0), Shard(1), Shard(-1)], repeat=2):
        blob = distribute(data if comm.rank == 1 else None, comm, old, root=1)
        blob.local.diff[...] = -part_of(data, old, comm)
        moved = redistribute(blob, new)
        blob.local.data[...] = 0
        assert moved.shape == data.shape
        np.testing.assert_array_equal(moved.local.data, part_of(data, new, comm), strict=True)
        np.testing.assert_array_equal(moved.local.diff, -part_of(data, new, comm), strict=True)
    assert distribute(3, comm, WHOLE).local.data == 3
    assert whole(distribute(np.zeros((0, 2)), comm, Shard(0))).shape == (0, 2)


def check_against_one_process(comm, case):
    random = np.random.default_rng(0)
    arrays = {f"x{i}": random.standard_normal(case.shape) for i in range(len(case.given))}
    if case.type == "Log":
        arrays["x0"] = np.exp(arrays["x0"])
    names = [f"y{i}" for i in range(case.tops)]
    text = layer(case.type, " ".join(arrays), " ".join(names), case.options, "subject")
    text_file = f"force_backward: true {inputs(**dict.fromkeys(arrays, case.shape))} {text}"
    net = caffe.Net(write(text_file, f"rank{comm.rank}.prototxt"), caffe.TRAIN).cpu()

    bottoms = [distribute(x, comm, p) for x, p in zip(arrays.values(), case.given, strict=True)]
    placed = PlacedLayer(text.strip().removeprefix("layer {").removesuffix("}"), *bottoms)
    params = list(zip(placed.blobs, net.params.get("subject", []), strict=True))
    for ours, theirs in params:
        assert_same_on_all_ranks(comm, ours.data)
        theirs.data[...] = ours.data
    for _ in range(2):  # The parameters' diffs add up.
        net.forward(**arrays)
        placed.forward()
        for top, name in zip(placed.tops, names, strict=True):
            assert (top.placement, top.shape) == (case.expected, net.blobs[name].shape)
            assert_close(top.local.data, part_of(net.blobs[name].data, case.expected, comm))
            net.blobs[name].diff[...] = dy = random.standard_normal(top.shape)
            top.local.diff[...] = part_of(dy, case.expected, comm)
        net.backward()
        placed.backward()
        for bottom, name, given in zip(bottoms, arrays, case.given, strict=True):
            assert_close(bottom.local.diff, part_of(net.blobs[name].diff, given, comm))
        for ours, theirs in params:
            assert_close(ours.data, theirs.data)
            assert_close(ours.diff, theirs.diff)
            assert_same_on_all_ranks(comm, ours.diff)


def check_a_chain_against_numpy(comm):
    random = np.random.default_rng(0)
    x, target = PlacedBlob((1, 4, 4), comm, Shard(0)), PlacedBlob((1, 3), comm, Shard(1))
    triu = PlacedLayer(LayerParameter(type="Triu"), x)
    product = PlacedLayer(f'type: "InnerProduct" {dense()}', *triu.tops)
    loss = PlacedLayer('type: "EuclideanLoss"', *product.tops, target)
    w, b = (blob.data.copy() for blob in product.blobs)
    for count in 16, 2, 7:
        xs, ts = random.standard_normal((count, 4, 4)), random.standard_normal((count, 3))
        for blob, array in (x, xs), (target, ts):
            blob.reshape(*array.shape)
            blob.local.data[...] = part_of(array, blob.placement, comm)
        product.clear_param_diffs()
        for each in triu, product, loss:
            each.forward()
        for each in loss, product, triu:
            each.backward()
        rows = np.triu(xs).reshape(count, 16)
        error = rows @ w.T + b - ts
        assert_close(loss.tops[0].local.data, (error**2).sum() / 2 / count)
        assert_close(product.blobs[0].diff, error.T @ rows / count)
        assert_close(whole(x).diff, np.triu((error @ w).reshape(xs.shape)) / count)


def check_dropout(comm):
    for placement in Shard(0), WHOLE:
        # Shards must differ under one seed, and replicas agree under several.
        caffe.set_random_seed(comm.rank if placement == WHOLE else 0)
        x = distribute(np.ones((comm.size, 64)), comm, placement)
        dropout = PlacedLayer('type: "Dropout"', x)
        (y,) = dropout.tops
        dropout.forward()
        y.local.diff[...] = 1
        dropout.backward()
        mask = whole(y).data
        assert y.placement == placement
        assert set(mask.flat) == {0, 2}
        assert len(np.unique(mask, axis=0)) == comm.size
        assert_same_on_all_ranks(comm, mask)
        np.testing.assert_array_equal(whole(x).diff, mask)
        testing = PlacedLayer('type: "Dropout"', x, phase=caffe.TEST)
        testing.forward()
        assert (testing.tops[0].local.data == 1).all()


def check_all(gpu):
    comm = distributed.create_communicator()
    if gpu:
        caffe.set_device(comm.rank % caffe.device_count())
        caffe.set_mode_gpu()
    caffe.set_random_seed(comm.rank)
    check_redistribution(comm)
    for case in CASES:
        try:
            check_against_one_process(comm, case)
        except Exception as error:
            error.add_note(str(case))
            raise
    check_a_chain_against_numpy(comm)
    check_dropout(comm)
    return PlacedBlob((1,), comm, WHOLE).local.device


def test_placed_blobs_and_layers_give_the_results_of_one_process(device):
    for used in run_ranks(3, check_all, device == "gpu"):
        assert used.startswith("cuda" if device == "gpu" else "cpu")


def misuse():
    comm = distributed.create_communicator()
    x, longer = (PlacedBlob((count, 2), comm, Shard(0)) for count in (3, 4))
    elsewhere = PlacedBlob((3, 2), distributed.create_communicator(), WHOLE)
    relu, add = 'type: "ReLU"', 'type: "Eltwise"'
    for error, message, call in [
        (UsageError, "whole number", lambda: Shard(0.5)),
        (UsageError, "not None", lambda: distribute([1] if comm.rank else None, comm, WHOLE)),
        (UsageError, "no axis 1", lambda: distribute([1], comm, Shard(1))),
        (UsageError, "or Replicate", lambda: redistribute(x, Replicate)),
        (ShapeError, "no axis -3", lambda: redistribute(x, Shard(-3))),
        (UsageError, "Rank 1 asks", lambda: redistribute(x, Shard(comm.rank))),
        (UsageError, "given Blob", lambda: redistribute(x.local, WHOLE)),
        (ShapeError, "number of axes", lambda: x.reshape(6)),
        (UsageError, "given none", lambda: PlacedLayer(relu)),
        (DefinitionError, "typo", lambda: PlacedLayer("typo: 1", x)),
        (UsageError, "phase", lambda: PlacedLayer(relu, x, phase="TEST")),
        (UsageError, "Split", lambda: PlacedLayer(add, x, x)),
        (UsageError, "same communicator", lambda: PlacedLayer(add, x, elsewhere)),
        (ShapeError, "one shape", lambda: PlacedLayer(add, x, longer)),
        (UsageError, "not run forward", lambda: PlacedLayer(relu, x).backward()),
    ]:
        with pytest.raises(error, match=message):
            call()
    longer.local.reshape(9)
    with pytest.raises(ShapeError, match="not its part"):
        redistribute(longer, WHOLE)
    return whole(x).shape


def test_misuse_raises_on_all_ranks_which_can_go_on():
    assert run_ranks(2, misuse) == [(3, 2)] * 2
