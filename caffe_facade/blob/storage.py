"""Memory on the host and on one GPU that reads as a single array.

Memory that is borrowed on one side only simply counts as newer there. When a NumPy view is open
while the device may change too, the host copy is saved, and the elements that come to differ from
it are the host's writes. `borrowers` explains leases and loans.
"""

import enum
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import prod

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.memory import aligned_zeros
from caffe_facade.blob.borrowers import Borrowers, Loan, publish_host_writes
from caffe_facade.blob.epochs import BINDINGS, ReadinessWatch
from caffe_facade.errors import located
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Access, Device, DeviceMemory, HostArray


class _Newest(enum.Enum):
    HOST = enum.auto()
    DEVICE = enum.auto()
    BOTH = enum.auto()


class Storage:
    """Each side is allocated when first needed, reads as zeros at first, and then stays put."""

    def __init__(self, count: int, purpose: str = "") -> None:
        """`purpose` names it, should there be no memory for it."""
        self.count, self.purpose = count, purpose
        self._changes, self._is_watched = 0, False
        self._readiness = ReadinessWatch()
        self.moves = 0  # Counts changes of the device address, which make recorded plans stale.
        self._host: HostArray | None = None
        self._host_address = 0
        self._device: Device | None = None
        self._memory: DeviceMemory | None = None
        self._newest = _Newest.BOTH
        self._saved: HostArray | None = None
        self._borrowers = Borrowers()
        self._check_writer: Callable[[], None] | None = None
        self.keeps_checks = True  # Not one that a check refers to, or neither would be freed.
        self._lock = threading.RLock()  # Leases end in whichever thread drops them.

    @property
    def is_blank(self) -> bool:
        """Whether it has no memory yet, on either side."""
        return self._host is None and self._memory is None

    def discard_unused(self) -> None:
        """Be blank again, if only its address has been asked for. That must not be used."""
        with self._lock:
            if not self._changes and not self._borrowers.loans:
                self._host = self._device = self._memory = None
                self._newest = _Newest.BOTH
                self._note_move()

    def address(self, device: Device) -> int:
        """Where `device` finds the elements. `acquire` is what makes them current there."""
        if device.is_host:
            self._host_array()
            return self._host_address
        with self._lock:
            return self._memory_on(device).address

    def acquire(
        self, device: Device, access: Access, check_writer: Callable[[], None] | None = None
    ) -> int:
        """Get ready for work on `device`, and return the address.

        `check_writer` is called when the host next fetches what that work has written.
        """
        self._changes += access is not Access.READ
        if device.is_host:
            if self._borrowers.loans:
                # Counts as a lease, or another thread's call would stop the watch in mid-pass.
                self._borrowers.host_threads.add(threading.get_ident())
            self._open_host()
            return self._host_address
        with self._lock:
            self._readiness.invalidate()
            memory = self._memory_on(device)
            if self._newest is not _Newest.HOST:
                watching = bool(self._borrowers)
                self._push_host_writes()
                if not watching:
                    self._saved = None
            else:
                if Access.READ in access:
                    memory.upload(self._host_array())
                self._newest = _Newest.BOTH
                self._saved = self._host_array().copy() if self._borrowers.leases else None
            if Access.WRITE in access:
                self._newest = _Newest.DEVICE
                self._check_writer = check_writer if self.keeps_checks else None
            return memory.address

    def is_ready(self, device: Device, access: Access, check_writer: Callable[[], None]) -> bool:
        """Whether `acquire` has nothing to do."""
        writes = access is not Access.READ
        if writes and self._is_watched:
            return False
        if device.is_host:
            return self._memory is None and self._newest is _Newest.HOST
        if self._device is not device or self._saved is not None or self._newest is _Newest.HOST:
            return False
        has_check = self._check_writer == check_writer or not self.keeps_checks
        return not writes or (self._newest is _Newest.DEVICE and has_check)

    def stays_ready(self, device: Device, access: Access, check_writer: Callable[[], None]) -> bool:
        """Whether it is ready until `READINESS` advances. Each storage causes that at most once."""
        with nullcontext() if device.is_host else self._lock:  # A forked child may find it held.
            return self._readiness.begin() and self.is_ready(device, access, check_writer)

    def lease(self, shape: Shape) -> HostArray:
        """A current, writable view of the first elements."""
        view = self._borrowers.add_lease(self, self._host_array(), shape)
        self.note_change()
        self._open_host()
        return view

    def version(self) -> int | None:
        """Differs after any change to the elements. It is None while one could go unseen."""
        self._is_watched = True
        self._readiness.invalidate()
        changes = self._changes  # First, in case a lease begins and ends in another thread.
        return None if self._borrowers else changes

    def note_change(self) -> None:
        """Follows a write too, as another thread may have taken the `version` halfway through."""
        self._changes += 1

    def peek(self) -> HostArray:
        """The current elements, to be read at once. Unlike a lease, this causes no later upload."""
        with self._lock:
            self._push_host_writes()
            if self._memory is None or not (
                self._borrowers.loans or self._newest is _Newest.DEVICE
            ):
                return self._host_array()
            with self._named():
                fetched = aligned_zeros(self.count)
            self._memory.download(fetched)
            return fetched

    def check_writer(self) -> None:
        """Raise any fault in the work that last wrote the elements. Every host read does so."""
        check, self._check_writer = self._check_writer, None
        if check:
            self._readiness.invalidate()
            check()

    def write(self, device: Device, values: HostArray | float) -> None:
        """Overwrite the first elements, or set all to one value, without waiting for a GPU."""
        count = values.size if isinstance(values, np.ndarray) else self.count
        self.acquire(device, Access.WRITE if count == self.count else Access.READ | Access.WRITE)
        if device.is_host:
            self._host_array()[:count] = np.ravel(values)
            self.note_change()
            publish_host_writes()
        elif isinstance(values, np.ndarray):
            self._memory_on(device).feed(np.ascontiguousarray(values, np.float32))
        else:
            self._memory_on(device).fill(values)

    def write_host(self, shape: Shape, values: HostArray) -> None:
        """As `lease(shape)[...] = values`, but fetches nothing that is about to be replaced."""
        with self._lock:
            if prod(shape) == self.count and not self._borrowers:
                self._readiness.invalidate()
                self._newest = _Newest.HOST
        self.lease(shape)[...] = values

    def leave_other_devices(self, device: Device) -> None:
        """Give back the memory on any other GPU, unless it is on loan."""
        with self._lock:
            if (
                self._memory is not None
                and self._device is not device
                and not self._borrowers.loans
            ):
                self._open_host()
                self._device = self._memory = None
                self._note_move()

    def lend(self, device: Device) -> Loan:
        with self._lock:
            loan = Loan(self, self._memory_on(device))
            self._begin_loan(device, loan)
            return loan

    def lend_for_good(self, device: Device) -> int:
        with self._lock:
            return self._begin_loan(device, None)

    def settle(self, finished_thread: int = 0) -> None:
        """Send the host's writes to the device, and stop watching for them if no view is left."""
        with self._lock:
            self._borrowers.host_threads.discard(finished_thread)
            # A lease may end at any time, after one more write.
            leased = bool(self._borrowers.leases)
            self._push_host_writes()
            if self._borrowers.host_threads and self._borrowers.loans:
                return
            if not leased:
                self._saved = None
            if not (leased and self._borrowers.loans):
                self._borrowers.stop_watching(self)

    def _note_move(self) -> None:
        self.moves += 1
        self._readiness.invalidate()
        BINDINGS.advance()

    def _begin_loan(self, device: Device, loan: Loan | None) -> int:
        """The device counts as newer from now until the host fetches after the last loan."""
        address = self.acquire(device, Access.READ | Access.WRITE, self._check_writer)
        self._borrowers.add_loan(loan)
        self.note_change()
        if self._borrowers.leases:
            self._borrowers.watch_leases(self)
        return address

    def _open_host(self) -> None:
        """Make the host copy current, for someone who may then write to it."""
        host = self._host_array()
        if self._memory is None:
            self._newest = _Newest.HOST
            return
        with self._lock:
            self._readiness.invalidate()
            self._push_host_writes()
            lent = bool(self._borrowers.loans)
            if lent or self._newest is _Newest.DEVICE:
                self._memory.download(host)
            if lent:
                self._saved = host.copy()
                self._borrowers.watch_leases(self)
            else:
                self._newest, self._saved = _Newest.HOST, None
        self.check_writer()

    def _push_host_writes(self) -> None:
        saved, memory = self._saved, self._memory
        if saved is None or memory is None:
            return
        if not _differences(self._host_array(), saved).any():
            return
        host = self._host_array().copy()  # Another thread may be writing through its view.
        changed = _differences(host, saved)
        if changed.all() or (self._newest is _Newest.BOTH and not self._borrowers.loans):
            memory.upload(host)
        else:
            merged = np.empty_like(host)
            memory.download(merged)
            np.copyto(merged, host, where=changed)
            memory.upload(merged)
        saved[...] = host

    def _named(self) -> AbstractContextManager[None]:
        return located(self.purpose) if self.purpose else nullcontext()

    def _host_array(self) -> HostArray:
        if self._host is None:
            with self._named():
                self._host = aligned_zeros(self.count)
            self._host_address = self._host.ctypes.data
        return self._host

    def _memory_on(self, device: Device) -> DeviceMemory:
        if self._memory is None or self._device is not device:
            with self._named():
                memory = device.allocate(self.count)
            if self._memory is not None:
                # Moving to another GPU. Loans keep the old memory, but no longer follow the blob.
                self._open_host()
                self._borrowers.loans.clear()
                self._newest, self._saved = _Newest.HOST, None
            if not memory.starts_as_zeros:
                self._newest = _Newest.HOST  # Its zeros are uploaded, if they come to be read.
            self._device, self._memory = device, memory
            self._note_move()
        return self._memory


def _differences(a: HostArray, b: HostArray) -> NDArray[np.bool_]:
    """Compares bits, as NaN would differ from itself, and -0 would not differ from 0."""
    return np.asarray(a.view(np.uint32) != b.view(np.uint32))
