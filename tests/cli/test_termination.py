"""A command that is told to end leaves no unfinished work."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffe_facade.data.db.databases import new_database
from tests.support import data_layer, make_net, run_python, write, write_lmdb

# The signal comes when the command first waits for the disk, or opens a LevelDB.
SCRIPT = """
import os, signal, sys
from caffe_facade.cli import main
from caffe_facade.util import glog
def send(*_):
    os.kill(os.getpid(), signal.{name})
os.fsync = send
glog.info = lambda text: text in ("Opened leveldb source", "Writing Testing data") and send()
signal.signal(signal.{name}, signal.{handler})
sys.exit(main())
"""


def signalled(command, name="SIGTERM", handler="SIG_DFL"):
    script = SCRIPT.format(name=name, handler=handler)
    return run_python("-c", script, *command.split(), env=os.environ | {"TMPDIR": os.getcwd()})


@pytest.fixture
def files():
    Image.new("RGB", (2, 2)).save("a.png")
    write("a.png 0\n", "list"), write("base_lr: 1", "solver"), write("earlier", "out")
    for name in "test_batch", *(f"data_batch_{n}" for n in range(1, 6)):
        Path(f"{name}.bin").write_bytes(bytes(3073))
    write_lmdb("db", np.zeros((2, 1, 1, 1), np.uint8), [0, 1])
    write(data_layer(), "net"), make_net(data_layer()).save("weights")
    with new_database(Path("source"), "leveldb") as put:
        put(b"a", b"")
    return set(os.listdir())


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("convert_imageset ./ list new", "SIGTERM"),
        ("convert_imageset ./ list new -backend leveldb", "SIGHUP"),
        ("convert_cifar_data . . lmdb", "SIGTERM"),
        ("extract_features weights net data,label a,b 1 leveldb", "SIGTERM"),
        ("compute_image_mean source out -backend leveldb", "SIGTERM"),
        ("upgrade_solver_proto_text solver out", "SIGTERM"),
    ],
)
def test_a_terminated_command_leaves_nothing(files, command, name):
    assert signalled(command, name).returncode == -getattr(signal, name)
    assert set(os.listdir()) == files and Path("out").read_text() == "earlier"


def test_a_signal_that_nohup_ignores_stays_ignored(files):
    assert signalled("convert_imageset ./ list new", "SIGHUP", "SIG_IGN").returncode == 0
    assert set(os.listdir()) == files | {"new"}
