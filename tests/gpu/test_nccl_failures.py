"""A peer that stalls or dies blocks neither a poll nor the way out. These need two GPUs."""

import os
import signal

import pytest

from tests.gpu.ranks import hear, printed_by, started, tell

pytestmark = pytest.mark.simulator
IN_STEP = """
        memory = holding(context, [rank + 1])
        tell(f"ready{rank}")
        hear("go")
        comm.start_sum(memory.address, 1, half=True)
        comm.join()
"""


def interrupt(process, how):
    hear("ready0")
    hear("ready1")
    process.send_signal(how)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    tell("go")


@pytest.mark.parametrize("schedule", ["deferred", "eager"])
def test_a_stopped_peer_can_be_polled_for_until_it_goes_on(schedule):
    script = """
        if rank == 0:
            print(any(comm.is_idle() for _ in range(100)))
            tell("polled")
        wait_until(comm.is_idle)
        print(read(memory))
    """
    with started(IN_STEP + script, [0, 1], GPUSIM_SCHEDULE=schedule) as (first, second):
        interrupt(second, signal.SIGSTOP)
        hear("polled")
        second.send_signal(signal.SIGCONT)
        assert (printed_by(first), printed_by(second)) == ("False\n[3.]", "[3.]")


def test_a_dead_peer_is_an_error_after_which_the_gpu_still_works():
    script = """
        try:
            wait_until(comm.is_idle)
        except DeviceError as error:
            print(error)
        del memory
        print(read(holding(context, [7])))
    """
    with started(IN_STEP + script, [0, 1]) as (first, second):
        interrupt(second, signal.SIGKILL)
        error, values = printed_by(first).splitlines()
    assert "remote process exited" in error
    assert values == "[7.]"


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "dead"])
def test_a_rank_exits_with_work_that_cannot_finish(how):
    with started(IN_STEP + "        print('leaving')", [0, 1]) as (first, second):
        interrupt(second, how)
        assert printed_by(first) == "leaving"


def test_abort_frees_a_thread_that_waits_for_a_stopped_peer():
    script = """
        import threading
        waiter = threading.Thread(target=context.synchronize)
        waiter.start()
        waiter.join(0.2)
        print(waiter.is_alive(), comm.is_idle())
        comm.abort()
        waiter.join()
    """
    with started(IN_STEP + script, [0, 1]) as (first, second):
        interrupt(second, signal.SIGSTOP)
        assert printed_by(first) == "True False"
