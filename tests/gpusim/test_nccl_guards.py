"""Each test plants a mistake in the use of NCCL, which the stand-in must show."""

import pytest

from tests.gpu.ranks import PATIENCE_SECONDS, outputs_of, started

pytestmark = pytest.mark.simulator


@pytest.mark.usefixtures("deferred")
def test_without_the_event_a_sum_reads_its_input_too_early():
    script = """
        type(comm._stream).fork = lambda _: None
        memory = holding(context, [1])
        memory.fill(10)
        comm.start_sum(memory.address, 1)
        wait_until(comm.is_idle)
        print(read(memory))
    """
    assert outputs_of(script, [0, 1]) == ["[10.]", "[10.]"]  # The fill came last. 20 is right.


@pytest.mark.usefixtures("deferred")
def test_without_the_join_the_result_is_missing_even_though_the_peer_has_it():
    script = """
        memory = holding(context, [rank + 1])
        comm.start_sum(memory.address, 1)
        comm.join() if rank else hear("summed")
        print(read(memory))
        tell("summed")
    """
    assert outputs_of(script, [0, 1]) == ["[1.]", "[3.]"]


def test_two_ranks_on_one_gpu_are_refused():
    with started("", [1, 1]) as processes:
        for process in processes:
            _, errors = process.communicate(timeout=PATIENCE_SECONDS)
            assert "invalid usage. ranks 0 and 1 use the same GPU" in errors


@pytest.mark.parametrize(
    ("mistake", "described"),
    [
        ("comm.start_sum(memory.address, 1 + rank)", "rank 1 sums 2 float32"),
        ("comm.start_sum(memory.address, 2, half=rank)", "rank 1 sums 2 float16"),
        ("comm.start_broadcast(memory.address, 2, rank)", "broadcasts 2 float32 from rank 1"),
    ],
    ids=["count", "type", "root"],
)
def test_collectives_that_differ_fail_on_every_rank(mistake, described):
    script = f"""
        memory = holding(context, [1, 2])
        {mistake}
        try:
            wait_until(comm.is_idle)
        except DeviceError as error:
            print(error)
    """
    for output in outputs_of(script, [0, 1]):
        assert "invalid usage" in output
        assert described in output


def test_a_sum_past_the_end_of_an_allocation_is_a_fault():
    script = """
        memory = holding(context, [1, 2])
        comm.start_sum(memory.address, 3)
        try:
            context.synchronize()
        except DeviceError as error:
            print(error)
    """
    assert "ILLEGAL_ADDRESS" in outputs_of(script, [0])[0]
