"""Mean average precision, in a solver's tests and in the `test` command."""

import re

import h5py
import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import cli
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.net.net import executor_of
from caffe_facade.net.scores import Scores
from tests.support import inputs, layer, make_net, write

BOX, ELSEWHERE = [0, 0, 0.4, 0.4], [0.5, 0.5, 0.9, 0.9]
# Four images have a box each. By falling score, the detections are false, true, false and true.
FOUND = [(0.6, BOX), (0.9, ELSEWHERE), (0.8, BOX), (0.7, ELSEWHERE)]
PRECISIONS = {"Integral": 1 / 4, "MaxIntegral": 1 / 4, "11point": 6 / 22}


def detector(found=FOUND):
    with h5py.File("boxes.h5", "w") as file:
        file["found"] = [[[[0, 1, score, *box]]] for score, box in found]
        file["truth"] = [[[[0, 1, 0, *BOX, 0]]]] * len(found)
    source = f'hdf5_data_param {{ source: "{write("boxes.h5")}" batch_size: 1 }}'
    options = "detection_evaluate_param { num_classes: 3 }"
    text = layer("HDF5Data", "", "found truth", source)
    return write(text + layer("DetectionEvaluate", "found truth", "table", options))


def score(capfd, net, options, batches=4):
    text = f'net: "{net}" test_iter: {batches} test_interval: 1 max_iter: 0 lr_policy: "poly"'
    caffe.get_solver(write(f"{text} snapshot_after_train: false {options}")).solve()
    return capfd.readouterr().err


def logged(name, log):
    return float(re.findall(rf"{name} ([-\d.e]+)\n", log)[-1])


@pytest.mark.parametrize("version", PRECISIONS)
def test_a_solver_pools_its_batches_and_counts_a_class_without_boxes_as_0(capfd, version):
    options = f'eval_type: "detection" ap_version: "{version}" show_per_class_result: true'
    log = score(capfd, detector(), options)
    assert logged("class1:", log) == pytest.approx(PRECISIONS[version], 1e-5)
    assert logged("class2:", log) == 0
    assert logged("output #0: table =", log) == pytest.approx(PRECISIONS[version] / 2, 1e-5)


@pytest.mark.parametrize(
    ("version", "hits", "expected"),
    [
        ("Integral", [1, 0, 1, 1], (1 + 2 / 3 + 3 / 4) / 4),
        ("MaxIntegral", [1, 0, 1, 1], (1 + 3 / 4 + 3 / 4) / 4),
        ("11point", [1] * 7 + [0] * 3, 7 / 11),  # In float32, 7 / 10 is under 0.7.
    ],
)
def test_each_version_draws_the_curve_its_own_way(capfd, version, hits, expected):
    net = detector([(-rank, BOX if hit else ELSEWHERE) for rank, hit in enumerate(hits)])
    log = score(capfd, net, f'ap_version: "{version}"', len(hits))
    assert logged("table =", log) == pytest.approx(expected / 2, 1e-5)


@pytest.mark.parametrize(
    ("flags", "version"), [("", "Integral"), ("-ap_version 11point", "11point")]
)
def test_the_test_command_gives_it_too(capfd, flags, version):
    net = detector()
    caffe.Net(net, caffe.TEST).save("weights")
    assert not cli.main(f"test -model {net} -weights weights -iterations 4 {flags}".split())
    expected = PRECISIONS[version] / 2
    assert logged("table =", capfd.readouterr().err) == pytest.approx(expected, 1e-5)


def test_ranks_that_share_the_batches_order_ties_as_one_process_does():
    net = make_net(inputs(table=(1, 1, 2, 5)))
    ranks = [Scores(executor_of(net).graph, expects_tables=True) for _ in range(3)]
    for batch, hit in enumerate([0, 1, 1, 0]):
        net.blobs["table"].data[...] = [[-1, 1, 1, -1, -1], [0, 1, 0.5, hit, 1 - hit]]
        ranks[batch % 2].add_batch(batch)
    sent = []
    for rank in ranks:
        rank.pooled(lambda totals: sent.append(totals) or [])
    assert np.isclose(ranks[2].pooled(lambda _: sent).mean("table"), (1 / 2 + 2 / 3) / 4)


def test_what_cannot_be_scored_is_refused(capfd):
    net = write(inputs(x=(1, 5)))
    with pytest.raises(ShapeError, match="as DetectionEvaluate makes"):
        score(capfd, net, 'eval_type: "detection"')
    for name in "eval_type", "ap_version":
        with pytest.raises(DefinitionError, match=f"{name} is 'voc'"):
            score(capfd, net, f'{name}: "voc"')
