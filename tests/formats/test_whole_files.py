"""Whatever happens to a writer, a name holds the old content or the new, and never a part."""

import errno
import gc
import os
import resource
import signal
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest

from caffe_facade.data.db.databases import new_database, new_databases, open_database
from caffe_facade.data.hdf5_output import RowWriter
from caffe_facade.errors import FileError, ShapeError
from caffe_facade.formats.files import new_file, write_bytes
from caffe_facade.formats.hdf5 import new_hdf5
from tests.support import run_python


def write_plain(path, midway=int):
    with new_file(path) as stream:
        stream.write(bytes(10**5))
        midway()
        stream.write(bytes(10**5))


def write_hdf5(path, midway=int):
    with new_hdf5(path) as file:
        file["a"] = np.ones(10**5, np.uint8)
        midway()
        file["b"] = np.ones(10**5, np.uint8)


def write_records(backend):
    def write(path, midway=int):
        with new_database(Path(path), backend) as put:
            for number in range(2500):
                put(b"%08d" % number, bytes(100))
                if number == 1500:
                    midway()

    return write


WRITERS = {"plain": write_plain, "hdf5": write_hdf5}
WRITERS |= {backend: write_records(backend) for backend in ("lmdb", "leveldb")}
EACH_WRITER = pytest.mark.parametrize("kind", WRITERS)


def hidden():
    return [name for name in os.listdir() if name.startswith(".")]


def visible():
    return {path.name: path.read_bytes() for path in Path().glob("[!.]*")}


def with_earlier_file(kind):
    if not kind.endswith("db"):
        Path("out").write_text("earlier")
    return visible()


def kill_writer(kind):
    script = f"""
import os, signal, sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from {__name__} import WRITERS
WRITERS["{kind}"]("out", lambda: os.kill(os.getpid(), signal.SIGKILL))
"""
    assert run_python("-c", script).returncode == -signal.SIGKILL


@contextmanager
def files_limited_to(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@EACH_WRITER
def test_a_killed_writer_tears_nothing_and_the_next_one_clears_up(kind):
    before = with_earlier_file(kind)
    kill_writer(kind)
    assert visible() == before and len(hidden()) == 1
    write_bytes("another", b"")
    assert not hidden()


@EACH_WRITER
@pytest.mark.parametrize("room", [3000, 150_000])
def test_a_full_disk_is_named_and_changes_nothing(kind, room, capsys):
    before = with_earlier_file(kind)
    cause = f"Cannot write .*out: .*{os.strerror(errno.EFBIG)}"
    with pytest.raises(FileError, match=cause), files_limited_to(room):
        WRITERS[kind]("out")
    assert visible() == before and not hidden()
    assert not h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)
    WRITERS[kind]("out")


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_of_several_databases_the_one_that_fills_the_disk_is_named(backend):
    with (
        pytest.raises(FileError, match=f"Cannot write .* first: .*{os.strerror(errno.EFBIG)}"),
        files_limited_to(150_000),
        new_databases([Path("first"), Path("second")], backend) as (put, _),
    ):
        for number in range(2000):
            put(b"%d" % number, bytes(1000))
    assert not os.listdir()


def test_no_wait_for_the_disk_comes_between_the_names_of_several_databases(monkeypatch):
    seen = set()
    monkeypatch.setattr(os, "fsync", lambda _: seen.add((os.path.exists("a"), os.path.exists("b"))))
    with new_databases([Path("a"), Path("b")], "lmdb"):
        pass
    assert seen == {(False, False), (True, True)}


@EACH_WRITER
def test_a_live_writers_partial_is_left_alone(kind):
    WRITERS[kind]("out", lambda: write_bytes("another", b""))
    assert sorted(os.listdir()) == ["another", "out"]


def test_another_machines_partial_is_left_for_a_day():
    theirs, users = Path(".out.00000000-00000000.partial"), Path(".notes.partial")
    for path in theirs, users:
        path.touch()
    write_bytes("out", b"")
    assert theirs.exists()
    for path in theirs, users:
        os.utime(path, (0, path.stat().st_mtime - 25 * 3600))
    write_bytes("out", b"")
    assert hidden() == [users.name]


@EACH_WRITER
def test_the_content_reaches_the_disk_before_the_name_and_the_name_after(kind, monkeypatch):
    synced = set()
    monkeypatch.setattr(
        os, "fsync", lambda n: synced.add((os.fstat(n).st_ino, Path("out").exists()))
    )
    WRITERS[kind]("out")
    content = {(path.stat().st_ino, False) for path in (Path("out"), *Path("out").glob("*"))}
    assert synced == content | {(os.stat(".").st_ino, True)}


@pytest.mark.parametrize("kind", ["plain", "hdf5", "lmdb"])
def test_new_files_follow_the_umask(kind):
    before = os.umask(0o007)
    try:
        WRITERS[kind]("out")
    finally:
        os.umask(before)
    for path in Path("out"), *Path("out").glob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o770 if path.is_dir() else 0o660)


def test_a_link_is_followed_and_its_file_keeps_its_mode():
    Path("real").touch(0o600)
    Path("links").mkdir()
    Path("links/out").symlink_to("../real")
    write_bytes("links/out", b"new")
    assert Path("links/out").is_symlink() and Path("real").read_bytes() == b"new"
    assert stat.S_IMODE(os.stat("real").st_mode) == 0o600


def test_the_longest_name_can_be_written():
    write_bytes("é" * 127, b"new")
    assert visible() == {"é" * 127: b"new"}


@pytest.mark.parametrize("name", ["loop", ".", "nowhere/out"])
def test_an_impossible_target_is_named(name):
    Path("loop").symlink_to("loop")
    with pytest.raises(FileError, match=f"Cannot write {name}: "):
        write_bytes(name, b"new")
    assert os.listdir() == ["loop"] and Path("loop").is_symlink()


def test_a_fifo_is_given_the_content():
    os.mkfifo("pipe")
    reader = threading.Thread(target=lambda: Path("copy").write_bytes(Path("pipe").read_bytes()))
    reader.start()
    write_hdf5("pipe")
    reader.join()
    with h5py.File("copy") as file:
        assert Path("pipe").is_fifo() and file["b"][()].sum() == 10**5


def test_standard_output_may_be_a_pipe_or_a_file_that_is_added_to():
    script = "from caffe_facade.formats.files import *; write_bytes('/dev/stdout', b'new')"
    assert run_python("-c", script).stdout == "new"
    Path("log").write_text("old ")
    with open("log", "a") as log:
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
    assert visible() == {"log": b"old new"}


def test_a_database_that_has_appeared_meanwhile_is_not_replaced():
    with pytest.raises(FileError, match="it exists"):
        WRITERS["lmdb"]("out", lambda: WRITERS["leveldb"]("out"))
    assert len(list(open_database("out", "leveldb").scan())) == 2500 and not hidden()


def rows(number, width=5000):
    return {"data": np.full((1, width), number, "f"), "label": np.full(1, number, "f")}


def stored_rows():
    with h5py.File("out") as file:
        assert (file["label"][()] == file["data"][()].T).all()
        return file["label"][()].tolist()


@pytest.mark.parametrize("has_links", [True, False])
def test_added_rows_outlast_a_full_disk_and_a_wrong_shape(has_links, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    writer = RowWriter("out")
    for number in range(4):
        writer.write(rows(number))
        assert stored_rows() == list(range(number + 1))
    with (
        pytest.raises(FileError, match="Cannot write out"),
        files_limited_to(os.stat("out").st_size),
    ):
        writer.write(rows(8))
    with pytest.raises(ShapeError):
        writer.write(rows(9) | {"label": np.ones((1, 2), "f")})
    assert stored_rows() == [0, 1, 2, 3]
    for number in 4, 5:
        writer.write(rows(number))
    assert stored_rows() == [0, 1, 2, 3, 4, 5]
    del writer
    gc.collect()
    assert not hidden()


def test_what_a_user_adds_between_rows_is_kept():
    writer = RowWriter("out")
    for number in range(5):
        writer.write(rows(number))
        with h5py.File("out", "r+") as file:
            file[f"note {number}"] = number
    with h5py.File("out") as file:
        assert len(file) == 7


def test_a_kill_while_rows_are_added_leaves_the_earlier_ones():
    script = """
import os, signal, h5py, numpy as np
from caffe_facade.data.hdf5_output import RowWriter

def store_and_die(dataset, *arguments):
    store(dataset, *arguments)
    dataset.file.flush()
    os.kill(os.getpid(), signal.SIGKILL)

writer, store = RowWriter("out"), h5py.Dataset.__setitem__
for number in range(4):
    if number == 3:
        h5py.Dataset.__setitem__ = store_and_die
    writer.write({"data": np.full((1, 9), number), "label": np.full(1, number)})
"""
    assert run_python("-c", script).returncode == -signal.SIGKILL
    assert stored_rows() == [0, 1, 2]
