import pytest

from caffe_facade.distributed.comm.waiting import Activity
from caffe_facade.distributed.watchdog import Roster

TIMEOUT = 20


def first_verdict(ranks):
    """Each rank is an activity, with `+` if it makes progress, or `-` if it falls silent."""
    roster = Roster(range(len(ranks)))
    for second in range(1, 100):
        for rank, state in enumerate(ranks):
            if second == 1 or not state.endswith("-"):
                roster.note(rank, Activity[state.strip("+-").upper()], second * ("+" in state))
        if verdict := roster.judge(1, TIMEOUT, is_complete=True):
            return second, verdict
    return None


@pytest.mark.parametrize(
    "ranks",
    [
        "working+ waiting waiting",  # Rank 0 runs a long test alone.
        "working working",  # One very slow step.
        "working idle",  # A script does something else while its server stands by.
        "working finished",
        "waiting+ waiting+",
    ],
)
def test_slow_jobs_are_left_alone(ranks):
    assert first_verdict(ranks.split()) is None


@pytest.mark.parametrize(
    ("ranks", "second", "verdict"),
    [
        ("waiting working waiting working", 21, "ranks 1, 3 stalled, keeping"),
        ("waiting waiting- waiting", 21, "rank 1 stalled, with no sign"),
        ("working+ idle-", 21, "rank 1 stalled, with no sign"),
        ("waiting waiting idle", 21, "no rank can go on, with ranks 0, 1 left"),
        ("waiting finished", 6, "rank 1 finished early"),
    ],
)
def test_the_rank_to_blame_is_named(ranks, second, verdict):
    found = first_verdict(ranks.split())
    assert found[0] == second
    assert found[1].startswith(verdict)
