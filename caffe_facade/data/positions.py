"""Where a reader stands in its data."""

from typing import NamedTuple


class Position(NamedTuple):
    """With a reader's streams, all that decides a batch. Each reader uses the fields it needs."""

    batches: int = 0  # How many came before. This is the draw for the crops and mirrors.
    key: bytes = b""  # Of a database's next record.
    files: int = 0  # How many HDF5 files have been finished, over all epochs,
    row: int = 0  # and how many rows of the next.
