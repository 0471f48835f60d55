import contextlib
import gzip
import os
import pty
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import lmdb
import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cuda import driver
from caffe_facade.cli import main
from caffe_facade.proto.caffe_pb2 import Datum
from tests.support import lenet_files, run_python

COMMAND = [sys.executable, "-m", "caffe_facade"]
PREFIX = re.compile(r"[IWE]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] ")
NUMBER = r"-?\d[\d.e+-]*"


def log_of(capfd, *arguments):
    """The messages of a command that must succeed, having checked that each has glog's prefix."""
    capfd.readouterr()
    assert main(arguments) == 0
    lines = capfd.readouterr().err.splitlines()
    assert all(map(PREFIX.match, lines))
    return [PREFIX.sub("", line) for line in lines if "Compiling" not in line]


@pytest.fixture
def gpu_flag(device):
    caffe.set_mode_cpu()
    return "-gpu=0" if device == "gpu" else "--gpu=none"


def test_train_writes_caffes_log(capfd, gpu_flag):
    solver = lenet_files("max_iter: 2 display: 2 test_iter: 1 test_interval: 2 solver_mode: GPU")
    log = log_of(capfd, "train", "--solver", solver, gpu_flag)
    assert caffe.check_mode_gpu() == (gpu_flag == "-gpu=0")
    outputs = ["net output #N: accuracy = N", "net output #N: loss = N (* N = N loss)"]
    testing = ["Iteration N, Testing net (#N)", *(f"    Test {line}" for line in outputs)]
    assert [re.sub(NUMBER, "N", line) for line in log[log.index("Solving Small") + 1 :]] == [
        "Learning Rate Policy: fixed",
        *testing,
        "Iteration N (N iter/s, Ns/N iters), loss = N",
        *(f"    Train {line}" for line in outputs),
        "Iteration N, lr = N",
        "Snapshotting to binary proto file small_iter_Ncaffemodel",
        "Snapshotting solver state to binary proto file small_iter_Nsolverstate",
        "Iteration N, loss = N",
        *testing,
        "Optimization Done.",
    ]


def test_train_resumes_and_fine_tunes(capfd):
    log_of(capfd, "train", "-solver", lenet_files("max_iter: 3"))
    log = log_of(
        capfd,
        "train",
        "-solver",
        lenet_files("max_iter: 5 display: 1"),
        "-snapshot",
        "small_iter_3.solverstate",
    )
    assert [line.split()[1] for line in log if ", lr =" in line] == ["3,", "4,"]
    frozen = lenet_files("max_iter: 1 base_lr: 0 random_seed: 9")
    log_of(
        capfd,
        "train",
        "-solver",
        frozen,
        "-weights",
        "small_iter_3.caffemodel,small_iter_5.caffemodel",
    )
    tuned, source = (caffe.Net("net.prototxt", f"small_iter_{n}.caffemodel", 1) for n in (1, 5))
    np.testing.assert_equal(tuned.params_data, source.params_data)


def test_test_reports_each_batch_and_the_means(capfd, gpu_flag):
    lenet_files()
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.save("weights")
    losses = [float(net.forward()["loss"]) for _ in range(3)]
    log = log_of(
        capfd, "test", "-model=net.prototxt", "-weights=weights", "-iterations=3", gpu_flag
    )
    batches = re.findall(r"Batch \d, loss = (.*)", "\n".join(log))
    assert list(map(float, batches)) == pytest.approx(losses, rel=1e-4)
    assert log[-3].startswith("Loss: ") and log[-2].startswith("accuracy = ")
    assert float(log[-1].split()[2]) == pytest.approx(np.mean(losses), rel=1e-4)


def test_time_reports_every_layer(capfd, gpu_flag):
    lenet_files()
    log = log_of(capfd, "time", "-model", "net.prototxt", "-iterations", "2", gpu_flag)
    layers = list(caffe.Net("net.prototxt", caffe.TRAIN).layer_dict)
    for way in "forward", "backward":
        assert re.findall(rf"(\w+)\t{way}: {NUMBER} ms\.", "\n".join(log)) == layers
    assert log[-1] == "*** Benchmark ends ***"


@pytest.mark.parametrize(
    "command",
    [
        "train -solver solver.prototxt -model absent -iterations 0 --phase=TEST",
        "test -model net.prototxt -weights weights -iterations 1 -solver absent -phase TRAIN",
        "-weights absent time -model net.prototxt -iterations 1 -snapshot= -sighup_effect none",
        "device_query -gpu none -model absent -level 1 -stage a,b -sigint_effect stop",
    ],
)
def test_caffes_commands_ignore_each_others_flags(command):
    lenet_files("max_iter: 1")
    caffe.Net("net.prototxt", caffe.TEST).save("weights")
    assert main(command.split()) == 0


def test_help_leaves_out_the_ignored_flags(capfd):
    with pytest.raises(SystemExit, match="0"):
        main(["time", "--help"])
    text = capfd.readouterr().out
    assert "-phase" in text and "-weights" not in text


@pytest.mark.parametrize("command", ["device_query", "train -solver solver.prototxt -gpu all"])
def test_a_process_held_to_the_cpu_never_asks_the_driver(capfd, monkeypatch, command):
    monkeypatch.setenv("CAFFE_FACADE_DEVICE", "cpu")
    monkeypatch.setattr(driver, "api", lambda: pytest.fail("The driver was loaded."))
    lenet_files("max_iter: 1")
    assert "Ignoring -gpu all, as CAFFE_FACADE_DEVICE is cpu." in log_of(capfd, *command.split())


@pytest.mark.gpu
def test_device_query(capfd):
    log = log_of(capfd, "device_query", "-gpu", "0")
    assert "Device id:                     0" in log and "Warp size:                     32" in log


def test_asking_for_a_missing_gpu_names_the_way_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GPUSIM_DEVICES", "0")
    result = run_python("-m", "caffe_facade", "train", "-solver", lenet_files("solver_mode: GPU"))
    assert result.returncode == 1
    assert re.fullmatch(r"caffe-facade: error: solver.prototxt .*-gpu none.*\n", result.stderr)


@pytest.mark.parametrize(
    "flags", [["-gpu", "first"], ["-iterations", "0"], ["-phase", "EVAL"], ["-x"]]
)
def test_a_bad_flag_is_named(capfd, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["time", "-model", "net.prototxt", *flags])
    assert flags[0] in capfd.readouterr().err.splitlines()[-1]


def test_sighup_snapshots_and_sigint_stops():
    solver = lenet_files("max_iter: 100000000 display: 100")
    with subprocess.Popen(
        [*COMMAND, "train", "-solver", solver], stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            next(line for line in run.stderr if "lr =" in line)
            run.send_signal(signal.SIGHUP)
            next(line for line in run.stderr if "Snapshotting solver state" in line)
            next(line for line in run.stderr if "lr =" in line)
            run.send_signal(signal.SIGINT)
            assert "Optimization stopped early." in run.stderr.read()
            assert run.wait() == 0
        finally:
            run.kill()
    assert len(list(Path().glob("*.solverstate"))) == 2


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, terminal = pty.openpty()
    solver, shown = lenet_files("max_iter: 20 display: 10"), b""
    with subprocess.Popen([*COMMAND, "train", "-solver", solver], stderr=terminal):
        os.close(terminal)
        # Linux reports the end of a terminal as an error.
        with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as screen:
            while chunk := screen.read(4096):
                shown += chunk
    assert b"20/20" in shown and b"Iteration 10, lr = 0.05" in shown


@pytest.fixture
def mnist(random):
    """Large enough to outgrow LMDB's first map."""
    images = random.integers(256, size=(2500, 70, 80), dtype=np.uint8)
    Path("images").write_bytes(struct.pack(">4I", 2051, *images.shape) + images.tobytes())
    Path("labels").write_bytes(
        gzip.compress(struct.pack(">2I", 2049, 2500) + bytes(range(10)) * 250)
    )
    return images


def test_convert_mnist_data_writes_caffes_records(capfd, mnist):
    log_of(capfd, "convert_mnist_data", "images", "labels", "out", "--backend=lmdb")
    with lmdb.open("out", readonly=True) as environment, environment.begin() as transaction:
        assert environment.stat()["entries"] == 2500
        datum = Datum.FromString(transaction.get(b"00002497"))
    assert datum == Datum(channels=1, height=70, width=80, label=7, data=mnist[2497].tobytes())


def test_a_failed_conversion_leaves_everything_as_it_was(capfd, mnist):
    Path("taken").mkdir()
    Path("short").write_bytes(Path("images").read_bytes()[:-1])
    before = sorted(os.listdir())
    for arguments, cause in [
        ("labels images out", "labels is not an IDX file of images"),
        ("short labels out", "short is cut short"),
        ("images labels taken", "taken: it exists"),
        ("images labels nowhere/out", "nowhere/out: No such file"),
    ]:
        assert main(["convert_mnist_data", *arguments.split()]) == 1
        assert cause in capfd.readouterr().err
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("line", ["-version", "--version", "train -version", "-version time"])
def test_the_version_is_printed_in_caffes_words(capsys, line):
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    assert capsys.readouterr().out == "caffe version 1.0.0\n"
