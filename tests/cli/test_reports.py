import csv
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffe_facade import io
from caffe_facade.cli import main
from tests.support import ROOT, assert_close, inputs, layer, lenet_files, make_net, write

LENET = str(ROOT / "models/lenet/train_val.prototxt")


def output_of(capfd, *arguments):
    capfd.readouterr()
    assert main(arguments) == 0
    return capfd.readouterr().out


def error_of(capfd, *arguments):
    assert main(arguments) == 1
    return capfd.readouterr().err


def test_without_graphviz_draw_net_writes_its_source_and_names_the_remedy(capfd, monkeypatch):
    monkeypatch.setenv("PATH", "")
    output_of(capfd, "draw_net", LENET, "net.gv", "--phase", "TRAIN", "--rankdir", "TB")
    source = Path("net.gv").read_text()
    assert "rankdir=TB" in source and "conv2" in source and "Accuracy" not in source
    write("mine", "net.png")
    assert "install graphviz" in error_of(capfd, "draw_net", LENET, "net.png")
    assert Path("net.png").read_text() == "mine"


def test_draw_net_saves_what_graphviz_makes_or_passes_on_its_complaint(capfd, monkeypatch):
    script = '#!/bin/sh\nread first\n[ "$1" = -Tsvg ] && echo "$first" || ! echo unknown >&2'
    Path(write(script, "dot")).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    output_of(capfd, "draw_net", LENET, "net.SVG")
    assert Path("net.SVG").read_text() == 'digraph "LeNet" {\n'
    assert "'xyz': unknown" in error_of(capfd, "draw_net", LENET, "net.xyz")


def test_a_missing_extra_is_named(capfd, monkeypatch):
    for module in "pydot", "matplotlib.figure":
        monkeypatch.setitem(sys.modules, module, None)
    assert "caffe_facade[draw]" in error_of(capfd, "draw_net", LENET, "net.dot")
    assert "caffe_facade[plot]" in error_of(capfd, "plot_log", log_file("a.log", 0))
    assert Path("a.log.csv").exists()


def table_of(capfd, *arguments):
    rows = (
        re.split(r"  +", line) for line in output_of(capfd, "summarize", *arguments).split("\n")
    )
    return {name: cells for name, *cells in rows}


def test_summarize_does_without_the_databases_if_given_a_shape(capfd):
    assert "-shape" in error_of(capfd, "summarize", LENET)
    assert "['data', 'label']" in error_of(capfd, "summarize", LENET, "-shape", "image=1,1")
    table = table_of(capfd, "-model", LENET, "-shape", "2,1,28,28", "-phase", "TRAIN")
    assert table["data"] == ["Input", "2 x 1 x 28 x 28, 2", "6.1 KiB"]
    assert table["conv1"] == ["Convolution", "2 x 20 x 24 x 24", "520", "1.2 M", "90.0 KiB"]
    assert table["relu1"] == ["ReLU", "2 x 500"]
    assert table["Total"][:3] == ["9 layers", "431,080", "9.2 M"]


def test_summarize_counts_groups_and_shared_weights_and_writes_nothing(capfd):
    window = "convolution_param { num_output: 6 kernel_size: 2 stride: 2 group: 2 bias_term: 0 }"
    text = inputs(x=(1, 4, 2, 2)) + layer("Deconvolution", "x", "up", window)
    for name in "ab":
        text += layer("Convolution", "x", name, f'param {{ name: "w" }} {window}', name)
    text += layer("HDF5Output", "a b", "", 'hdf5_output_param { file_name: "out.h5" }')
    table = table_of(capfd, write(text))
    assert table["deconvolution"][2:] == ["48", "384", "384 B"]
    assert (table["a"][2:4], table["b"][2:4]) == (["48", "96"], ["shared", "96"])
    assert table["Total"] == ["4 layers", "96", "576", "496 B"]
    assert not Path("out.h5").exists()


@pytest.mark.parametrize(("kind", "flops"), [("LSTM", "896"), ("RNN", "272")])
def test_summarize_counts_a_static_input_once_for_all_steps(capfd, kind, flops):
    text = inputs(x=(3, 2, 5), cont=(3, 2), static=(2, 7))
    text += layer(kind, "x cont static", "h", "recurrent_param { num_output: 2 }", "loop")
    assert table_of(capfd, write(text))["loop"][3] == flops


def log_file(name, *iterations, loss="2.5"):
    """In BVLC Caffe's words, with two test nets."""
    lines = [
        f"I0210 13:39:22.381027 25210 solver.cpp:218] {line}\n"
        for at in iterations
        for line in [
            f"Iteration {at}, Testing net (#0)",
            "    Test net output #0: accuracy = 0.25",
            f"Iteration {at}, Testing net (#1)",
            "    Test net output #0: per/class = 0.5",
            "    Test net output #1: per/class = 1e-05",
            f"Iteration {at} (-nan iter/s, 0.2s/10 iters), loss = {loss}",
            f"    Train net output #0: loss = {loss} (* 1 = {loss} loss)",
            f"Iteration {at}, lr = 0.01",
        ]
    ]
    return write("".join(lines), name)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_plot_log_joins_resumed_runs_and_parts_new_ones(capfd):
    first, resumed = log_file("a.log", 0, 10, 20, 30), log_file("b.log", 10, 20, loss="-nan")
    logs = first, resumed, log_file("_$c$.log", 0, 10, 0)
    output_of(capfd, "plot_log", *logs, "-output", "all.csv", "-output", "all.svg")
    rows = rows_of("all.csv")
    assert [(row["run"], row["iteration"], row["loss"]) for row in rows] == [
        *[("a.log", "0", "2.5"), ("a.log", "10", "nan"), ("a.log", "20", "nan")],
        *[("_$c$.log", "0", "2.5"), ("_$c$.log", "10", "2.5"), ("_$c$.log #2", "0", "2.5")],
    ]
    assert list(rows[0].items())[3:] == [
        ("learning_rate", "0.01"),
        ("train/loss", "2.5"),
        ("test0/accuracy", "0.25"),
        ("test1/per/class", "0.5"),
        ("test1/per/class[1]", "1e-05"),
    ]
    assert "a.log, test0 accuracy: 0.25" in Path("all.svg").read_text()


SPELLINGS = {
    "nan": "nan -nan NaN NAN -nan(ind) nan(snan) nan(0x8000) NaNQ 1.#QNAN -1.#QNAN0 1.#SNAN "
    "-1.#IND -1.#IND00 1.#QNANe+000 1.#QO 1.#R 1.$",
    "inf": "inf +Inf INF Infinity 1.#INF 1.#INF00 1.#INFe+000 1.#IO 1.#J ∞",
    "-inf": "-inf -Infinity -1.#INF",
    "0.015": "1.5e-002 1.5E-02 .015",
}


@pytest.mark.parametrize("value", SPELLINGS)
def test_plot_log_reads_each_c_librarys_numbers(capfd, value):
    for text in SPELLINGS[value].split():
        log = log_file("a.log", 0, loss=text)
        output_of(capfd, "plot_log", log, "-output", "a.csv")
        assert [(row["loss"], row["train/loss"]) for row in rows_of("a.csv")] == [(value, value)]


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "1500000000  INFO: src/caffe/solver.cpp : line 218 : {}",
        "INFO:root:{}",
        "Caffe output: {}",
        "2020-01-02 03:04:05,678 INFO {}",
        "[2020-01-02 03:04:05.678] [info] {}",
        "Mar  1 09:00:00 host caffe[12]: {}",
        "train_1  |\t{}",
        "[1,0]<stderr>:{}",
        "\x1b[0;32m{}\x1b[m",
        '{{"log":"{}\\n","stream":"stderr"}}',
    ],
)
def test_plot_log_reads_after_any_loggers_prefix(capfd, form):
    glog = Path(log_file("glog", 0, 10)).read_text()
    write("".join(form.format(line.split("] ")[1]) + "\n" for line in glog.splitlines()), "other")
    for name in "glog", "other":
        output_of(capfd, "plot_log", name, "-output", f"{name}.csv")
    assert rows_of("other.csv") == [row | {"run": "other"} for row in rows_of("glog.csv")]


def test_plot_log_passes_over_a_quoted_line(capfd):
    log = Path(log_file("a.log", 0, 10)).read_text() + "Best so far: Iteration 0, loss = 9\n"
    output_of(capfd, "plot_log", write(log, "a.log"), "-output", "a.csv")
    assert [row["loss"] for row in rows_of("a.csv")] == ["2.5", "2.5"]


def test_plot_log_reads_what_train_logs(capfd):
    solver = lenet_files("max_iter: 4 display: 2 test_iter: 1 test_interval: 4")
    assert main(["train", "-solver", solver]) == 0
    output_of(capfd, "plot_log", write(capfd.readouterr().err, "train.log"))
    found = [
        (r["iteration"], bool(r["loss"]), bool(r["test0/loss"])) for r in rows_of("train.log.csv")
    ]
    assert found == [("0", True, True), ("2", True, False), ("4", True, True)]
    with Image.open("train.log.png") as picture:
        assert picture.format == "PNG"
    assert "no losses" in error_of(capfd, "plot_log", solver)
    assert "'log'" in error_of(capfd, "plot_log", "train.log", "-output", "train.log")


@pytest.fixture
def classify():
    """The command, for a net whose scores are its one pixel."""
    text = inputs(data=(1, 3, 1, 1)) + layer("Flatten", "data", "scores")
    make_net(text).save("net.caffemodel")
    Path("images").mkdir()
    for name, colour in ("b", (10, 20, 90)), ("a", (70, 20, 30)):
        Image.new("RGB", (5, 4), colour).save(f"images/{name}.png")
    return "classify", "--model_def", write(text), "--pretrained_model", "net.caffemodel"


def test_classify_scores_a_folder_in_order_as_bgr_less_the_mean(capfd, classify):
    mean = io.array_to_blobproto(np.reshape([1, 2, 3], (1, 3, 1, 1)))
    Path("mean.binaryproto").write_bytes(mean.SerializeToString())
    flags = "--ext", "png", "--mean_file", "mean.binaryproto"
    assert "a.png: class 2" in output_of(capfd, *classify, "images", "out", *flags)
    assert_close(np.load("out.npy"), [[29, 18, 67], [89, 18, 7]])


def test_classify_takes_an_array_and_caffes_options(capfd, classify, device):
    np.save("in.npy", np.arange(54).reshape(2, 3, 3, 3))
    flags = ["--center_only", "--images_dim=3,3", "--raw_scale=2", "--input_scale=3"]
    flags += ["--channel_swap=", "--mean_file=", *["--gpu"] * (device == "gpu")]
    output_of(capfd, *classify, "in.npy", "out.npy", *flags)
    assert_close(np.load("out.npy"), np.array([[12, 13, 14], [39, 40, 41]]) * 6)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("images", "no .jpg"),
        ("no.png", "no.png"),
        ("bad.png", "not an image"),
        ("bad.npy", "NumPy"),
    ],
)
def test_classify_explains_bad_input(capfd, classify, source, cause):
    write("text", "bad.png"), write("text", "bad.npy")
    assert cause in error_of(capfd, *classify, source, "out")
