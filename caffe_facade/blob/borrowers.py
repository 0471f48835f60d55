"""Who holds a storage's memory from outside, and so may write to it without our knowledge.

A *lease* is a NumPy view that Python holds, and a *loan* is a device address that it holds.

Python drops a Ctrl-C that arrives in a finalizer. So leases and loans end through weak references
whose callback is in C, and only a lease on lent memory has a finalizer, to upload its writes.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from caffe_facade.errors import DeviceError
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import DeviceMemory, HostArray

if TYPE_CHECKING:
    from caffe_facade.blob.storage import Storage

_FOR_GOOD = object()  # Stands among the loans for a bare address, whose end we cannot see.
_leased_and_lent: set[Storage] = set()


def publish_host_writes() -> None:
    """Let lent device memory see what has been written through views that are still open.

    This also ends the calling thread's work on the host, which `Storage.acquire` began.
    """
    for storage in _leased_and_lent.copy():
        storage.settle(finished_thread=threading.get_ident())


class Borrowers:
    def __init__(self) -> None:
        self.leases: set[weakref.ref[_Lease]] = set()
        self.loans: set[object] = set()
        self.host_threads: set[int] = set()  # Those in a CPU pass over lent memory.

    def __bool__(self) -> bool:
        return bool(self.leases or self.loans)

    def add_lease(self, storage: Storage, address: int, shape: Shape) -> HostArray:
        lease = _Lease(storage, address, shape)
        self.leases.add(weakref.ref(lease, self.leases.discard))
        return np.asarray(lease)

    def add_loan(self, loan: Loan | None) -> None:
        """None stands for a loan that never ends."""
        self.loans.add(weakref.ref(loan, self.loans.discard) if loan else _FOR_GOOD)

    def watch_leases(self, storage: Storage) -> None:
        """Have `storage.settle` called by `publish_host_writes`, and when each lease ends."""
        _leased_and_lent.add(storage)
        for reference in self.leases.copy():
            if (lease := reference()) and not lease.finalizer:
                lease.finalizer = _Settler(storage)

    def stop_watching(self, storage: Storage) -> None:
        _leased_and_lent.discard(storage)


class _Lease:
    """The base object of a view, which NumPy keeps for as long as any array derived from it."""

    def __init__(self, storage: Storage, address: int, shape: Shape) -> None:
        self._storage = storage
        self.finalizer: _Settler | None = None
        data = address, False
        self.__array_interface__ = {"version": 3, "typestr": "=f4", "shape": shape, "data": data}


class _Settler:
    """Ends just after the lease that holds it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():
            # A failed device stays failed, so the next call reports this where it can be caught.
            with suppress(DeviceError):
                self._storage.settle()


class Loan:
    """Keeps device memory alive, and counts as a possible writer to it, until it is dropped."""

    def __init__(self, storage: Storage, memory: DeviceMemory) -> None:
        self.storage, self._memory = storage, memory
        self.address = memory.address
