"""Tells, from what ranks report about themselves, whether a job has hung and who is to blame."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

# A wait for a rank that has finished is hopeless, so it is not given the whole time-out.
_HOPELESS_SECONDS = 5.0


class Activity(enum.IntEnum):
    WORKING = enum.auto()
    WAITING = enum.auto()  # For other ranks.
    IDLE = enum.auto()  # A server without a request, which is in no hurry.
    FINISHED = enum.auto()


@dataclass
class _Record:
    activity: Activity = Activity.WORKING
    progress: int = -1
    silent_for: float = 0.0
    still_for: float = 0.0


class Roster:
    """Time passes only by `judge`, so a job that was suspended as a whole is not found hung."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._records = {rank: _Record() for rank in ranks}

    def note(self, rank: int, activity: Activity, progress: int) -> None:
        record = self._records[rank]
        if (activity, progress) != (record.activity, record.progress):
            record.activity, record.progress, record.still_for = activity, progress, 0.0
        record.silent_for = 0.0

    def judge(self, elapsed: float, timeout: float, is_complete: bool) -> str | None:
        """What has gone wrong, if anything. A roster of only some ranks can judge only silence."""
        for record in self._records.values():
            record.silent_for += elapsed
            record.still_for += elapsed
        if silent := [rank for rank, r in self._records.items() if r.silent_for > timeout]:
            return f"{_names(silent)} stalled, with no sign of life for {timeout:g} s."
        if not is_complete:
            return None
        if self._stuck(Activity.WAITING, timeout) and (
            stalled := self._stuck(Activity.WORKING, timeout)
        ):
            return f"{_names(stalled)} stalled, keeping the others waiting for {timeout:g} s."
        return self._deadlock(timeout)

    def _deadlock(self, timeout: float) -> str | None:
        finished = self._stuck(Activity.FINISHED, 0)
        limit = min(timeout, _HOPELESS_SECONDS) if finished else timeout
        waiting = self._stuck(Activity.WAITING, limit)
        # A rank that has gone silent may have been waiting when it last reported.
        if not waiting or any(
            r.activity is Activity.WORKING or r.still_for <= limit or r.silent_for > limit / 2
            for r in self._records.values()
        ):
            return None
        cause = f"{_names(finished)} finished early" if finished else "no rank can go on"
        return f"{cause}, with {_names(waiting)} left waiting. All ranks must make the same calls."

    def _stuck(self, activity: Activity, seconds: float) -> list[int]:
        records = self._records.items()
        return [rank for rank, r in records if r.activity is activity and r.still_for > seconds]


def _names(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
