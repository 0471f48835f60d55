import signal
import threading
import time

import pytest

from caffe_facade.data import prefetch
from caffe_facade.data.prefetch import Prefetcher
from tests.support import run_python


def test_after_ctrl_c_no_item_is_lost_and_no_two_reads_overlap():
    reading, interrupted = threading.Lock(), threading.Event()

    def read(position):
        assert reading.acquire(blocking=False)
        if position == 1 and not interrupted.is_set():
            interrupted.set()
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
        reading.release()
        return position, position + 1

    items = Prefetcher(read, 0, 2, 1)
    assert items.take() == 0
    with pytest.raises(KeyboardInterrupt):
        items.take()
    assert [items.take() for _ in range(3)] == [1, 2, 3]


def test_a_stuck_read_does_not_hold_up_whoever_drops_it(monkeypatch):
    monkeypatch.setattr(prefetch, "_PATIENCE_SECONDS", 0.05)
    stuck, freed, finished = threading.Event(), threading.Event(), []

    def read(position):
        if position:
            stuck.set()
            finished.append(freed.wait(30))
        return position, position + 1

    items = Prefetcher(read, 0, 2, 1)
    items.take()
    stuck.wait()
    del items
    assert not finished
    freed.set()


@pytest.mark.parametrize(
    "work",
    [
        "open('pipe').read()",
        "while True: file['a'][()]",  # h5py holds a lock that it needs again at exit.
    ],
    ids=["blocked", "in-h5py"],
)
def test_the_interpreter_exits_while_a_read_goes_on(work):
    script = f"""
import os, h5py, numpy as np
from caffe_facade.data import prefetch
prefetch._PATIENCE_SECONDS = 0.05
os.mkfifo("pipe")
with h5py.File("rows", "w") as file:
    file.create_dataset("a", data=np.arange(2e6), compression="gzip")

def read(position):
    if position:
        file = h5py.File("rows")
        {work}
    return position, position + 1

items = prefetch.Prefetcher(read, 0, 2, 1)
print(items.take())
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")
