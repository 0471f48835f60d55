"""Deals one rank's data out to all."""

import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from caffe_facade.distributed.comm.communicator import Communicator
from caffe_facade.errors import UsageError

Dataset = TypeVar("Dataset", list[Any], NDArray[Any])
Part = TypeVar("Part")


def scatter_dataset(
    data: Dataset | None,
    comm: Communicator,
    root: int = 0,
    shuffle: bool = False,
    seed: int | None = None,
    *,
    pad: bool = False,
) -> Dataset:
    """This rank's part of the root's list or array. Of the options, only the root's count.

    Each item goes to one rank, and the first ranks get one more if they must. With `pad` the
    others repeat an item, so that all can take the same number of steps. A `seed` gives the same
    shuffle to any data of the same length.
    """

    def cut() -> list[Any]:
        if not (isinstance(data, list) or (isinstance(data, np.ndarray) and data.ndim)):
            # A tuple is most likely (images, labels), which would go to a rank each.
            found = "an array with no axes" if isinstance(data, np.ndarray) else type(data).__name__
            raise UsageError(f"it needs one list or array of items, not {found}.")
        order = _shuffled(len(data), seed) if shuffle else np.arange(len(data))
        parts = np.array_split(order, comm.size)
        if pad:
            spares, longest = iter(np.resize(order, comm.size)), len(parts[0])
            parts = [np.append(p, next(spares)) if len(p) < longest else p for p in parts]
        return [[data[i] for i in p] if isinstance(data, list) else data[p] for p in parts]

    part: Dataset = scatter_from(comm, root, cut)
    return part


def scatter_from(comm: Communicator, root: int, cut: Callable[[], Sequence[Part]]) -> Part:
    """This rank's item of what `cut` returns on the root. If that fails, all ranks raise."""
    parts, failure, complaint = None, None, ""
    if comm.rank == root:
        try:
            parts = cut()
            for part in parts:  # A trial, which copies no array: a failed send would hang the rest.
                pickle.dumps(part, protocol=5, buffer_callback=lambda _: None)
        except Exception as error:
            failure, complaint = error, str(error) or type(error).__name__
    if complaint := comm.bcast_obj(complaint, root):
        raise UsageError(f"Rank {root} cannot scatter its data: {complaint}") from failure
    return comm.scatter_obj(parts, root)


def _shuffled(count: int, seed: int | None) -> NDArray[Any]:
    if seed is not None and not (hasattr(seed, "__index__") and operator.index(seed) >= 0):
        raise UsageError(f"the seed is a whole number from 0 up, not {seed!r}.")
    return np.random.default_rng(seed).permutation(count)
