"""What goes wrong around a snapshot must not cost the run, or an earlier snapshot."""

import io
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import FileError, WeightsError
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.solver import state_of
from tests.formats.test_whole_files import files_limited_to
from tests.support import inputs, layer, lenet_files, lenet_solver, run_python, write


def snapshot_files():
    return {path.name: path.read_bytes() for path in Path().glob("*_iter_*")}


def extend_net(text):
    write(Path("net.prototxt").read_text() + text, "net.prototxt")


@pytest.mark.parametrize("open_ends", [os.pipe, pty.openpty])
def test_a_run_snapshots_although_its_log_has_gone(open_ends, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = open_ends()
    solver = lenet_files("max_iter: 100000000 display: 100")
    command = [sys.executable, "-m", "caffe_facade", "train", "-solver", solver]
    with subprocess.Popen(command, stderr=writer) as run:
        try:
            os.close(writer)
            with open(reader, "rb") as log:
                next(line for line in log if b"lr =" in line)
            run.send_signal(signal.SIGTERM)
            assert run.wait(300) == 0
        finally:
            run.kill()
    assert len(snapshot_files()) == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_log_on_a_full_disk_does_not_stop_training(monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", io.TextIOWrapper(full))
        lenet_solver("max_iter: 3 display: 1").solve()
    assert "small_iter_3.solverstate" in snapshot_files()


@pytest.mark.parametrize("format_name", ["BINARYPROTO", "HDF5"])
def test_a_state_that_does_not_fit_leaves_the_pair_that_it_would_replace(format_name):
    options = "inner_product_param { num_output: 100 }"
    net = inputs(x=(1, 100)) + layer("InnerProduct", options=options)
    text = f'net_param {{ {net} }} type: "Adam" snapshot_prefix: "a" snapshot_format: {format_name}'
    (solver := caffe.get_solver(write(text))).snapshot()
    before = snapshot_files()
    solver.net.params["innerproduct"][0].data[...] = 1
    with files_limited_to(65_000), pytest.raises(FileError, match=r"Cannot write a_iter_0\.solver"):
        solver.snapshot()  # The weights take 40,400 bytes, and Adam's history twice as many.
    assert snapshot_files() == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_snapshot_needs_no_copy_of_the_weights():
    options = "inner_product_param { num_output: 4096 weight_filler { value: 1 } }"
    net = inputs(x=(1, 4096)) + layer("InnerProduct", options=options)
    script = """
import resource, sys, caffe_facade as caffe
solver = caffe.get_solver(sys.argv[1])
solver.step(1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**25, resource.RLIM_INFINITY))
solver.snapshot()
"""
    solver = write(f'net_param {{ {net} }} lr_policy: "fixed" snapshot_prefix: "a"')
    ran = run_python("-c", script, solver)
    assert ran.returncode == 0, ran.stderr
    assert Path("a_iter_1.solverstate").stat().st_size > 2**26


def test_every_cut_of_a_state_is_refused():
    net = inputs(x=(1, 2)) + layer("InnerProduct", options="inner_product_param { num_output: 1 }")
    (solver := caffe.get_solver(write(f'net_param {{ {net} }} snapshot_prefix: "a"'))).snapshot()
    content = Path("a_iter_0.solverstate").read_bytes()
    for size in range(len(content)):
        Path("cut").write_bytes(content[:size])
        with pytest.raises(WeightsError):
            solver.restore("cut")


def test_a_signal_in_the_last_test_leaves_the_last_snapshot_alone():
    options = "max_iter: 4 display: 4 test_interval: 4 test_iter: 2 test_initialization: false"
    lenet_solver(options).solve()
    unbroken, solver = snapshot_files(), lenet_solver(options)
    solver.test_nets[0].after_forward(lambda _: state_of(solver).strategy.request(Effect.SNAPSHOT))
    solver.solve()
    assert snapshot_files() == unbroken


def test_names_that_hdf5_cannot_hold_are_reported_before_training():
    path = lenet_files("max_iter: 4 snapshot_format: HDF5")
    extend_net(layer("Bias", "ip2", "shifted", name="ip1"))
    with pytest.raises(WeightsError, match="'ip1'"):
        (solver := caffe.get_solver(path)).solve()
    assert solver.iter == 0


def test_a_folder_that_only_a_signal_would_need_is_warned_about(capfd):
    path = lenet_files('max_iter: 1 snapshot_after_train: false snapshot_prefix: "absent/a"')
    assert main(["train", "-solver", path]) == 0
    assert "A signal will not be able to save this run" in capfd.readouterr().err


def test_weights_that_only_a_test_net_has_are_loaded_again_on_resuming(capfd):
    path = lenet_files("max_iter: 2 test_interval: 2 test_iter: 1")
    options = "inner_product_param { num_output: 1 } include { phase: TEST }"
    extend_net(layer("InnerProduct", "ip2", "probe", options, "probe"))
    source = caffe.Net("net.prototxt", caffe.TEST)
    source.params["probe"][1].data[...] = 42
    source.save("start.caffemodel")
    for _ in range(2):
        command = ["train", "-solver", path, "-snapshot", "latest", "-weights", "start.caffemodel"]
        assert main(command) == 0
        assert "probe = 42" in (log := capfd.readouterr().err)
    assert "Resuming from small_iter_2" in log
    Path("start.caffemodel").unlink()
    assert main(command) == 0
    assert "will start afresh" in capfd.readouterr().err


def test_both_files_exist_by_the_time_that_the_log_names_the_state(monkeypatch):
    solver, found = lenet_solver(), []

    class Log(io.StringIO):
        def write(self, text):
            if "Snapshotting solver state" in text:
                found.extend(snapshot_files())

    monkeypatch.setattr(sys, "stderr", Log())
    solver.snapshot()
    assert sorted(found) == ["small_iter_0.caffemodel", "small_iter_0.solverstate"]
