"""Runs each Python example of the pages as it stands, and checks what the page says of it."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.proto.caffe_pb2 import SolverParameter
from tests.distributed.support import run_ranks, try_ranks
from tests.distributed.test_strategies import average_by_hand
from tests.docs.pages import blocks
from tests.support import (
    ROOT,
    assert_all_close,
    assert_close,
    inputs,
    layer,
    lenet_files,
    make_net,
    run_python,
    weights_of,
    write,
    write_lmdb,
)

DEMO = ROOT / "caffe_facade/demo/lenet"
tested = []


def example(place, number=0):
    """Give a test the `script` of a Python block under that heading."""
    tested.append(place)
    return pytest.mark.parametrize("script", [(place, number)], indirect=True, ids=[place])


def block_at(place, language="python", number=0):
    return [block.text for block in blocks(language) if block.place == place][number]


@pytest.fixture
def script(request):
    place, number = request.param
    return write(block_at(place, number=number), "example.py")


@pytest.fixture
def demo():
    """The demo's deploy net, untrained weights under the name of its last snapshot, and a photo."""
    net = caffe.Net(shutil.copy(DEMO / "deploy.prototxt", "."), caffe.TEST)
    solver = text_format.Parse((DEMO / "solver.prototxt").read_text(), SolverParameter())
    net.params["ip2"][1].data[7] = 100  # So that it calls everything a 7.
    net.save(f"{solver.snapshot_prefix}_iter_{solver.max_iter}.caffemodel")
    Image.new("RGB", (64, 48), (200, 100, 50)).save("cat.jpg", "PNG")  # Its colour stays exact.
    return net


def test_every_python_example_has_a_test():
    followed = "CONTRIBUTING.md", "docs/tutorial.md"  # Each has a test that follows it through.
    places = [block.place for block in blocks("python", "py", "python3", "pycon")]
    assert sorted(tested) == sorted(p for p in places if not p.startswith(followed))


@example("docs/fork-models.md#plug-ins")
def test_the_plug_in_reads_its_own_block(script):
    runpy.run_path(script)
    net = make_net(inputs(x=(2,)) + layer("Shift", options="shift_param { by: 3 }"))
    assert_close(net.forward(x=[1, 2])["y"], [4, 5])


def test_every_block_names_its_language():
    """Or else an example could escape these tests."""
    assert [block.place for block in blocks("")] == []


@pytest.mark.gpu
@example("README.md#the-pycuda-and-cublas-bridge")
def test_the_host_sees_weights_that_cublas_halved_three_times(script, capsys):
    first = caffe.get_solver(lenet_files("base_lr: 0")).net.params["conv1"][0].data
    runpy.run_path(script)
    assert float(capsys.readouterr().out) == pytest.approx(first.std() / 8, rel=1e-5)


@pytest.mark.gpu
@example("docs/gpu.md#the-bridge")
def test_cublas_shrinks_all_weights_between_steps(script):
    first = weights_of(caffe.get_solver(lenet_files("base_lr: 0", batch=1)).net)
    solver = runpy.run_path(script)["solver"]
    scalings = solver.iter // 10
    assert scalings > 1
    assert_all_close(solver.net.params_data, [array * 0.999**scalings for array in first])


@example("docs/python.md#the-python-api")
def test_a_reshaped_net_classifies_eight_images(script, demo, capsys):
    runpy.run_path(script)
    assert capsys.readouterr().out == "[7 7 7 7 7 7 7 7]\n"


@example("docs/python.md#loading-weights")
def test_a_strict_load_names_the_layers_left_over_on_either_side(script, demo, capsys):
    assert_all_close(runpy.run_path(script)["net"].params_data, demo.params_data)
    deploy = Path("deploy.prototxt")
    deploy.write_text(deploy.read_text().replace('name: "ip2"', 'name: "scores"'))
    runpy.run_path(script)
    printed = capsys.readouterr().out
    assert "'ip2'" in printed and "'scores'" in printed


@example("docs/python.md#less-memory")
def test_only_the_kept_blob_stays_readable(script, demo):
    names = runpy.run_path(script)
    assert names["features"].shape[1:] == (500,)
    with pytest.raises(caffe.errors.UsageError):
        names["net"].blobs["conv1"].data.sum()


@pytest.mark.torch
@example("docs/python.md#sharing-memory-with-pytorch-cupy-jax-and-numpy")
def test_pytorch_changes_the_nets_own_filters(script, demo):
    caffe.set_random_seed(1)
    expected = caffe.Net("deploy.prototxt", caffe.TEST).params["conv1"][0].data
    expected[:10] /= 2
    caffe.set_random_seed(1)
    assert_close(runpy.run_path(script)["net"].params["conv1"][0].data, expected)


@example("docs/python.md#layers-in-python")
def test_the_registered_layer_multiplies_in_both_passes(script):
    runpy.run_path(script)
    times = layer("Times", options='python_param { param_str: "3" }')
    net = make_net(f"force_backward: true {inputs(x=(2,))} {times}")
    assert net.forward(x=np.float32([1, 2]))["y"].tolist() == [3, 6]
    assert net.backward(y=np.float32([4, 5]))["x"].tolist() == [12, 15]


@example("docs/pycaffe.md#io")
def test_the_transformer_applies_its_steps_in_order(script, demo):
    bgr = (np.array([50, 100, 200]) - [104, 117, 123]) * 0.017
    assert_close(runpy.run_path(script)["item"], bgr[:, None, None] * np.ones((227, 227)))


@example("docs/pycaffe.md#resizing")
def test_resizing_beforehand_does_not_blur(script):
    stripes = np.zeros((681, 681), np.uint8)
    stripes[1::3] = 255  # The rows on which the result's pixels are centred.
    Image.fromarray(stripes).save("cat.jpg", "PNG")
    assert_close(runpy.run_path(script)["image"], np.ones((227, 227, 3)), 1e-3)


@example("docs/pycaffe.md#classifier-and-detector")
def test_the_classifier_scores_the_photo(script, demo):
    assert_close(runpy.run_path(script)["scores"], np.eye(10)[[7]])


@example("docs/pycaffe.md#classifier-and-detector", 1)
def test_the_detector_scores_the_window(script, demo):
    (found,) = runpy.run_path(script)["found"]
    assert (found["filename"], tuple(found["window"])) == ("cat.jpg", (0, 0, 20, 30))
    assert_close(found["prediction"], np.eye(10)[7])


@example("docs/pycaffe.md#net_spec")
def test_the_specified_net_runs(script):
    write_lmdb("train_lmdb", np.zeros((2, 1, 6, 6), np.uint8), [3, 9])
    net = make_net(runpy.run_path(script)["prototxt"])
    assert list(net.params) == ["conv", "InnerProduct1"]
    assert net.forward()["loss"] == pytest.approx(np.log(10))


@example("docs/onnx.md#exporting-to-onnx")
def test_the_exported_model_takes_a_batch_of_eight(script):
    mean = layer("Pooling", "data", "mean", "pooling_param { pool: AVE global_pooling: true }")
    scores = layer("InnerProduct", "mean", "scores", "inner_product_param { num_output: 2 }")
    text = inputs(data=(1, 3, 8, 8)) + mean + scores + layer("Softmax", "scores", "prob")
    net = caffe.Net(write(text, "deploy.prototxt"), caffe.TEST)
    net.params["innerproduct"][1].data[...] = np.log([1, 3])
    net.save("net.caffemodel")
    assert_close(runpy.run_path(script)["prob"], [[0.25, 0.75]] * 8)


@pytest.mark.torch
@example("docs/pytorch.md#exporting-to-pytorch")
def test_the_exported_module_takes_a_batch_of_eight(script, demo, monkeypatch):
    demo.save("lenet.caffemodel")
    monkeypatch.syspath_prepend(".")
    assert runpy.run_path(script)["prob"].argmax(1).tolist() == [7] * 8


@pytest.mark.torch
@example("docs/pytorch.md#training")
def test_the_exported_module_takes_a_step_of_training(script, demo, monkeypatch):
    demo.save("lenet.caffemodel")
    monkeypatch.syspath_prepend(".")
    tuned = runpy.run_path(script)["torch"].load("tuned.pt")
    assert tuned["ip2.bias"][7] < 100


@example("docs/onnx.md#quantising-to-int8")
def test_the_quantiser_takes_every_convolution_of_a_resnet(script, random):
    # Imported here, as a GPU host does without ONNX's packages.
    from tests.onnx_export.quantised import assert_all_convolutions_are_quantised

    assert_all_convolutions_are_quantised(lambda: runpy.run_path(script), random)


@example("docs/opencv.md#an-ssd-detector")
def test_the_detector_of_the_opencv_guide_finds_the_red_quarter(script):
    # A prior for each quarter of the image, whose score is the sigmoid of its mean red less 123.
    cells = "pooling_param { pool: AVE kernel_size: 150 stride: 150 }"
    pointwise = "convolution_param {{ num_output: {} kernel_size: 1 }}".format
    detection = "num_classes: 2 code_type: CENTER_SIZE nms_param { nms_threshold: 0.45 }"
    write(
        inputs(data=(1, 3, 150, 150))
        + layer("Pooling", "data", "cells", cells)
        + layer("Convolution", "cells", "offsets", pointwise(4), name="offsets")
        + layer("Flatten", "offsets", "loc", name="loc")
        + layer("Convolution", "cells", "scores", pointwise(2), name="scores")
        + layer("Softmax", "scores", "odds")
        + layer("Permute", "odds", "last", "permute_param { order: [0, 2, 3, 1] }")
        + layer("Flatten", "last", "conf", name="conf")
        + layer("PriorBox", "cells data", "priors", "prior_box_param { min_size: 150 }")
        + layer(
            "DetectionOutput", "loc conf priors", "out", f"detection_output_param {{ {detection} }}"
        ),
        "deploy.prototxt",
    )
    net = caffe.Net("deploy.prototxt", caffe.TEST)
    net.params["scores"][0].data[1, 2] = 1
    net.save("model.caffemodel")
    photo = Image.new("RGB", (600, 400), "blue")
    photo.paste((125, 0, 0), (300, 0, 600, 200))
    photo.save("photo.png")
    job = run_python(script, "deploy.prototxt", "model.caffemodel", "photo.png")
    assert job.stdout == "class 1, score 0.88, box [300, 0, 600, 200]\n", job.stderr


def trained_weights(script):
    solver = runpy.run_path(script)["solver"]
    return solver.iter, weights_of(solver.net)


@example("docs/distributed.md#from-python")
def test_ranks_save_the_weights_that_they_share(script):
    first = weights_of(caffe.get_solver(lenet_files()).net)
    results = run_ranks(2, trained_weights, script)
    saved = caffe.Net("net.prototxt", caffe.TEST, weights="mean.caffemodel").params_data
    assert not np.allclose(saved[0], first[0])
    for iterations, weights in results:
        assert iterations == 100
        assert_all_close(weights, saved)


def run_script(script):
    runpy.run_path(script)


@pytest.mark.gpu
@example("docs/averaging.md#a-parameter-server")
def test_the_parameter_server_saves_the_mean_of_its_workers(script):
    solver_file, solvers = lenet_files("random_seed: 1"), []
    run_ranks(3, run_script, script)
    caffe.set_solver_count(2)
    for rank in range(2):
        caffe.set_solver_rank(rank)
        solvers.append(caffe.get_solver(solver_file))
    for _ in range(4):
        for solver in solvers:
            solver.step(5)
        average_by_hand(solvers)
    saved = caffe.Net("net.prototxt", caffe.TEST, weights="mean.caffemodel").params_data
    assert_all_close(saved, solvers[0].net.params_data, 1e-4)


@example("docs/placements.md#spreading-data-and-blobs-over-ranks")
def test_three_ranks_print_the_shards_that_the_page_shows(script):
    job = try_ranks(3, run_script, script)
    printed = block_at("docs/placements.md#spreading-data-and-blobs-over-ranks", "text")
    assert (job.returncode, job.stdout) == (0, printed), job.stderr


def scattered(script):
    given = {"distributed": caffe.distributed, "comm": caffe.distributed.create_communicator()}
    given |= {"all_images": np.arange(5) * 10, "all_labels": np.arange(5)}
    names = runpy.run_path(script, given)
    return names["images"], names["labels"]


@example("docs/placements.md#data-sets")
def test_scattered_images_keep_their_labels(script):
    images, labels = np.stack(run_ranks(2, scattered, script), axis=1)
    assert labels.shape == (2, 3) and set(labels.flat) == set(range(5))
    assert (images == labels * 10).all()


def test_the_summary_of_lenet_is_the_one_that_the_page_shows(monkeypatch, capsys):
    typed, printed = block_at("docs/reports.md#summarize", "console").split("\n", 1)
    monkeypatch.chdir(ROOT)
    assert main(typed.split()[2:]) == 0
    assert capsys.readouterr().out == printed
