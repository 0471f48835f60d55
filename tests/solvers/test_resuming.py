"""A resumed run must equal an unbroken one, bit for bit."""

import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import FileError, WeightsError
from caffe_facade.formats import blobs
from caffe_facade.proto.caffe_pb2 import SolverState
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.solver import state_of
from tests.support import data_layer, inputs, layer, lenet_files, lenet_solver, write, write_lmdb

COUNT, AUGMENT = 13, "transform_param { crop_size: 6 mirror: true scale: 0.01 }"
XAVIER = 'weight_filler { type: "xavier" }'
BODY = "".join(
    [
        layer(
            "Convolution",
            "data",
            "c",
            f"convolution_param {{ num_output: 3 kernel_size: 3 {XAVIER} }}",
        ),
        layer("BatchNorm", "c", "c"),
        layer("ReLU", "c", "c"),
        layer("Pooling", "c", "p", "pooling_param { pool: STOCHASTIC kernel_size: 2 }"),
        layer("SPP", "p", "s", "spp_param { pool: STOCHASTIC pyramid_height: 2 }"),
        layer("Dropout", "s", "s"),
        layer("InnerProduct", "s", "y", f"inner_product_param {{ num_output: 3 {XAVIER} }}"),
        layer("SoftmaxWithLoss", "y label", "loss"),
    ]
)
SOURCES = {
    "Data": data_layer("db", 4, AUGMENT),
    "ImageData": layer(
        "ImageData",
        "",
        "data label",
        AUGMENT + 'image_data_param { source: "images" batch_size: 4 shuffle: true rand_skip: 9 }',
    ),
    "WindowData": layer(
        "WindowData",
        "",
        "data label",
        f'window_data_param {{ source: "windows" batch_size: 4 scale: 0.01 }} {AUGMENT}',
    ),
    "HDF5Data": layer(
        "HDF5Data", "", "data label", 'hdf5_data_param { source: "h5" batch_size: 4 shuffle: true }'
    ),
    "MemoryData": layer(
        "MemoryData",
        "",
        "data label",
        "memory_data_param { batch_size: 4 channels: 3 height: 8 width: 8 }",
    ),
    "DummyData": layer(
        "DummyData",
        "",
        "data label",
        "dummy_data_param { shape { dim: [4, 3, 6, 6] } shape { dim: 4 } "
        'data_filler { type: "gaussian" } data_filler { value: 1 } }',
    ),
}
RUN = (
    'net: "net" type: "Adam" base_lr: 0.01 momentum: 0.9 lr_policy: "multistep" gamma: 0.5 '
    "stepvalue: [3, 9] iter_size: 2 average_loss: 5 display: 2 test_iter: 2 test_interval: 4 "
    'max_iter: 12 snapshot_prefix: "run" '
)


@pytest.fixture
def arrays(random):
    """Writes one small data set in every form."""
    images = random.integers(256, size=(COUNT, 3, 8, 8), dtype=np.uint8)
    labels = random.integers(3, size=COUNT)
    write_lmdb("db", images, labels)
    for number, image in enumerate(images):
        Image.fromarray(image.transpose(1, 2, 0)).save(f"{number}.png")
    write("".join(f"{number}.png {label}\n" for number, label in enumerate(labels)), "images")
    windows = "# {0}\n{0}.png\n3 8 8\n2\n1 0.9 0 0 5 6\n0 0.1 2 1 7 7\n"
    write("".join(map(windows.format, range(COUNT))), "windows")
    for name, rows in ("a.h5", np.s_[:6]), ("b.h5", np.s_[6:]):
        with h5py.File(name, "w") as file:
            file["data"], file["label"] = images[rows] / 100, labels[rows]
    write("a.h5\nb.h5\n", "h5")
    return np.float32(images[:12] / 100), np.float32(labels[:12])


def start(options, seed, arrays=None):
    caffe.set_random_seed(seed)
    solver = caffe.get_solver(write(RUN + options))
    for net in (solver.net, *solver.test_nets) if arrays else ():
        net.set_input_arrays(*arrays)
    return solver


def log_from(iteration, capfd):
    """All that was logged about the iterations from this one on, but for the times."""
    lines = [line.split("] ", 1)[1] for line in capfd.readouterr().err.splitlines()]
    text = re.sub(r" \(\S+ iter/s.*?\)", "", "\n".join(x for x in lines if "napshot" not in x))
    return text[text.index(f"Iteration {iteration},") :]


def assert_same_training(resumed, unbroken):
    assert resumed.iter == unbroken.iter
    np.testing.assert_equal(resumed.net.params_data, unbroken.net.params_data)


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_resumes_exactly(source, arrays, capfd):
    write(SOURCES[source] + BODY, "net")
    arrays = arrays if source == "MemoryData" else None
    (unbroken := start("snapshot: 5", 1, arrays)).solve()
    expected = log_from(6, capfd)
    (resumed := start("", 2, arrays)).solve("run_iter_5.solverstate")
    assert log_from(6, capfd) == expected
    assert_same_training(resumed, unbroken)


@pytest.mark.parametrize(("format_name", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_a_solver_can_go_back_to_its_own_snapshot(format_name, suffix, arrays, device, capfd):
    write(SOURCES["Data"] + BODY, "net")
    (solver := start(f"snapshot: 4 snapshot_format: {format_name}", 1)).solve()
    expected, weights = log_from(8, capfd), [array.copy() for array in solver.net.params_data]
    caffe.set_random_seed(7)  # The snapshot's streams outrank it.
    solver.solve(f"run_iter_8.solverstate{suffix}")
    assert log_from(8, capfd) == expected
    np.testing.assert_equal(solver.net.params_data, weights)


def test_saved_diffs_do_not_enter_the_next_step(arrays, device):
    unused = layer("InnerProduct", "s", "z", f"inner_product_param {{ num_output: 2 {XAVIER} }}")
    write(SOURCES["Data"] + BODY + unused, "net")
    (unbroken := start("snapshot: 5 snapshot_diff: true weight_decay: 0.1", 1)).solve()
    (resumed := start("weight_decay: 0.1", 2)).solve("run_iter_5.solverstate")
    assert_same_training(resumed, unbroken)


def test_resuming_a_finished_run_keeps_its_saved_diffs(arrays):
    write(SOURCES["Data"] + BODY, "net")
    start("snapshot_diff: true", 1).solve()
    finished = Path("run_iter_12.caffemodel").read_bytes()
    start("snapshot_diff: true", 2).solve("latest")
    assert Path("run_iter_12.caffemodel").read_bytes() == finished


def test_a_run_stopped_in_a_test_repeats_that_test(arrays, capfd):
    write(SOURCES["Data"] + BODY, "net")
    start("", 1).solve()
    expected = log_from(4, capfd)
    stopped = start("", 1)
    stopped.test_nets[0].after_forward(
        lambda _: stopped.iter == 4 and state_of(stopped).strategy.request(Effect.STOP)
    )
    stopped.solve()
    assert "Test interrupted." in capfd.readouterr().err
    start("", 2).solve("run_iter_4.solverstate")
    assert log_from(4, capfd) == expected


def test_a_recurrent_state_goes_on(device):
    shapes = "shape { dim: [3, 2, 4] } shape { dim: [3, 2] }"
    fillers = 'data_filler { type: "gaussian" } data_filler { value: 1 }'
    net = layer("DummyData", "", "x cont", f"dummy_data_param {{ {shapes} {fillers} }}")
    net += layer("LSTM", "x cont", "h", f"recurrent_param {{ num_output: 4 {XAVIER} }}")
    write(net + layer("EuclideanLoss", "h x", "loss"), "net")
    (unbroken := start("snapshot: 10", 1)).solve()
    (resumed := start("", 2)).solve("run_iter_10.solverstate")
    assert_same_training(resumed, unbroken)


def test_another_batch_size_goes_on_from_the_same_record(arrays):
    source = layer(
        "ImageData", "", "data label", 'image_data_param { source: "images" batch_size: 4 }'
    )
    write(source + BODY, "net")
    start("snapshot: 1", 1).step(1)  # Two batches of four.
    write(source.replace("size: 4", "size: 2") + BODY, "net")
    (solver := start("", 1)).restore("run_iter_1.solverstate")
    solver.net.forward()
    np.testing.assert_allclose(solver.net.blobs["data"].data[:, ::-1], arrays[0][8:10] * 100, 1e-6)


def rewrite_state(path, change):
    state = SolverState.FromString(Path(path).read_bytes())
    change(state)
    Path(path).write_bytes(state.SerializeToString())


def test_a_state_without_extras_starts_the_data_again_as_caffe_does():
    (first := lenet_solver("snapshot: 1")).step(1)
    first_batch = first.net.blobs["data"].data.copy()
    rewrite_state("small_iter_1.solverstate", lambda state: state.ClearField("extras"))
    (second := lenet_solver()).restore("latest")
    second.step(1)
    assert second.iter == 2
    np.testing.assert_equal(second.net.blobs["data"].data, first_batch)


def test_damaged_extras_are_refused_before_anything_changes():
    (solver := lenet_solver("snapshot: 1")).step(2)
    rewrite_state("small_iter_1.solverstate", lambda state: state.extras.rank[0].loss.append(1))
    with pytest.raises(WeightsError, match=r"small_iter_1\.solverstate: .* is damaged"):
        solver.restore("small_iter_1.solverstate")
    assert solver.iter == 2


def test_latest_passes_over_what_is_not_whole(capfd):
    lenet_solver("snapshot: 2").step(12)
    Path("small_iter_12.caffemodel").unlink()
    Path("small_iter_10.solverstate").write_bytes(
        Path("small_iter_10.solverstate").read_bytes()[:99]
    )
    shutil.copy("small_iter_2.caffemodel", "small_iter_8.caffemodel")  # As if of another run.
    shutil.copy("small_iter_6.solverstate", "small_iter_6_iter_99.solverstate")
    (solver := lenet_solver()).restore("latest")
    assert solver.iter == 6
    assert re.findall(r"Passing over the snapshot small_iter_(\d+)", capfd.readouterr().err) == [
        "12",
        "10",
        "8",
    ]
    solver.restore("small_iter_8.solverstate")  # Someone who names it may have edited it.
    assert "small_iter_8.caffemodel has changed since" in capfd.readouterr().err


@pytest.mark.parametrize("format_name", ["BINARYPROTO", "HDF5"])
def test_snapshots_are_found_in_a_folder_that_was_moved(format_name, tmp_path):
    Path("here").mkdir()
    options = f'snapshot: 2 snapshot_format: {format_name} snapshot_prefix: "{tmp_path}/here/a"'
    (first := lenet_solver(options)).step(4)
    Path("here").rename("there")
    for prefix, name in ("there/a", "latest"), ("a", Path("there")):
        (second := lenet_solver(f'snapshot_prefix: "{prefix}"')).restore(name)
        assert_same_training(second, first)


def test_one_command_starts_and_resumes(capfd):
    lenet_solver("random_seed: 5").net.save("first.caffemodel")
    command = ["train", "-snapshot", "latest", "-weights", "first.caffemodel", "-solver"]
    assert main([*command, lenet_files("max_iter: 3")]) == 0
    assert re.search(r"so this run is new.*Finetuning from first", capfd.readouterr().err, re.S)
    assert main([*command, lenet_files("max_iter: 7")]) == 0
    assert "Resuming from small_iter_3.solverstate" in capfd.readouterr().err
    (unbroken := lenet_solver('weights: "first.caffemodel"')).step(7)
    saved = caffe.Net("net.prototxt", "small_iter_7.caffemodel", caffe.TRAIN)
    np.testing.assert_equal(saved.params_data, unbroken.net.params_data)


def test_latest_never_starts_afresh_over_damaged_snapshots(capfd):
    with pytest.raises(FileError, match="no snapshot small_iter_N"):
        lenet_solver().restore("latest")
    write("", "small_iter_5.solverstate")
    assert main(["train", "-solver", lenet_files("max_iter: 5"), "-snapshot", "latest"]) == 1
    assert "no whole snapshot small_iter_N" in capfd.readouterr().err


@pytest.mark.parametrize("limit", [1000, 6500], ids=["weights", "only Adam's history"])
def test_snapshots_too_large_for_protobuf_are_hdf5(limit, monkeypatch, capfd):
    monkeypatch.setattr(blobs, "_LARGEST_MESSAGE", limit)
    first = lenet_solver('type: "Adam" snapshot: 2')
    assert "will be HDF5 files" in capfd.readouterr().err
    first.step(2)
    assert all(h5py.is_hdf5(f"small_iter_2.{kind}.h5") for kind in ("caffemodel", "solverstate"))
    (second := lenet_solver('type: "Adam"')).restore("latest")
    assert_same_training(second, first)


@pytest.mark.parametrize("format", ["BINARYPROTO", "HDF5"])
def test_a_run_does_not_resume_with_another_forks_loss_unless_that_is_stated(format, capfd):
    scores = layer("Bias", "x", "scores") + layer("SigmoidCrossEntropyLoss", "scores t", "loss")
    net = inputs(x=(1, 1, 2, 2), t=(1, 1, 2, 2)) + scores
    path = write(f'net_param {{ {net} }} snapshot_prefix: "s" snapshot_format: {format}')
    caffe.get_solver(path, fork="hed").snapshot()
    with pytest.raises(caffe.errors.WeightsError, match=r"'sigmoidcrossentropyloss' .*-fork hed"):
        caffe.get_solver(path).restore("latest")
    caffe.get_solver(path, fork="hed").restore("latest")
    assert "goes on as in" not in capfd.readouterr().err
    caffe.get_solver(path, fork="bvlc").restore("latest")
    assert "goes on as in 'bvlc'" in capfd.readouterr().err
