"""Memory on the host and on one GPU that reads as a single array.

Memory that is borrowed on one side only simply counts as newer there. When a NumPy view is open
while the device may change too, the host copy is saved, and the elements that come to differ from
it are the host's writes. `borrowers` explains leases and loans.

A plan may leave the elements channels last. The first time that anything else wants them, they are
put back in Caffe's order on the host, and from then on they stay so.
"""

import enum
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.memory import aligned_zeros
from caffe_facade.blob.borrowers import Borrowers, Loan, publish_host_writes
from caffe_facade.blob.epochs import BINDINGS, FORKS, ReadinessWatch
from caffe_facade.errors import located
from caffe_facade.ops.array import ChannelsLast, from_channels_last, to_channels_last
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Access, Device, DeviceMemory, HostArray
from caffe_facade.util.turns import Turns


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
        # Of the device's copy if there is one, and else of the host's. None for Caffe's order.
        self.layout: ChannelsLast | None = None
        self._stays_plain = self._is_promised = False
        self._host_passes: frozenset[Turns] = frozenset()  # Of the plans that have a promise.
        self._reordered_images = 0  # On the host. A smaller batch leaves the others as they lie.
        self._borrowers = Borrowers()
        self._check_writer: Callable[[], None] | None = None
        self.keeps_checks = True  # Not one that a check refers to, or neither would be freed.
        self._locks = {FORKS.now: threading.RLock()}

    @property
    def _lock(self) -> AbstractContextManager[bool]:
        """Leases end in whichever thread drops them. A forked child could find the old one held."""
        return self._locks.get(FORKS.now) or self._locks.setdefault(FORKS.now, threading.RLock())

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

    def promise(self, layout: ChannelsLast, host_pass: Turns | None = None) -> bool:
        """Whether a new plan may keep it so. If that ends, the storage counts as having moved.

        A plan for the host gives the lock that it runs under. Its elements are put back in place,
        which has to wait for that.
        """
        with self._lock:
            if self._stays_plain or self._borrowers:
                return False
            if host_pass is None:
                self._is_promised |= (fits := prod(layout.sizes) == self.count)
                return fits
            if self._memory is None:
                self._host_passes |= {host_pass}
            return self._memory is None

    def acquire(
        self,
        device: Device,
        access: Access,
        check_writer: Callable[[], None] | None = None,
        layout: ChannelsLast | None = None,
    ) -> int:
        """Get ready for work on `device`, which finds and leaves it in `layout`. Gives the address.

        `check_writer` is called when the host next fetches what that work has written.
        """
        self._changes += access is not Access.READ
        if device.is_host:
            if self._borrowers.loans:
                # Counts as a lease, or another thread's call would stop the watch in mid-pass.
                self._borrowers.host_threads.add(threading.get_ident())
            self._arrange_host(layout, Access.READ in access)
            self._open_host()
            return self._host_address
        with self._lock:
            self._readiness.invalidate()
            memory = self._memory_on(device)
            if self.layout not in (None, layout):
                if Access.READ in access:  # Or two plans might send it through the host in turns.
                    self._stay_plain()
                self.layout = None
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
            if layout and not self.layout:
                if Access.READ in access:  # Another thread has looked since the plan was checked.
                    memory.upload(to_channels_last(self._download(memory), layout))
                self.layout = layout
            if Access.WRITE in access:
                self._newest = _Newest.DEVICE
                self._check_writer = check_writer if self.keeps_checks else None
            return memory.address

    def is_ready(
        self,
        device: Device,
        access: Access,
        check_writer: Callable[[], None],
        layout: ChannelsLast | None = None,
    ) -> bool:
        """Whether `acquire` has nothing to do."""
        writes = access is not Access.READ
        if (writes and self._is_watched) or layout != self.layout:
            return False
        if device.is_host:
            return self._memory is None and self._newest is _Newest.HOST
        if self._device is not device or self._saved is not None or self._newest is _Newest.HOST:
            return False
        has_check = self._check_writer == check_writer or not self.keeps_checks
        return not writes or (self._newest is _Newest.DEVICE and has_check)

    def stays_ready(
        self,
        device: Device,
        access: Access,
        check_writer: Callable[[], None],
        layout: ChannelsLast | None = None,
    ) -> bool:
        """Whether it is ready until `READINESS` advances. Each storage causes that at most once."""
        with self._lock:
            return self._readiness.begin() and self.is_ready(device, access, check_writer, layout)

    def lease(self, shape: Shape) -> HostArray:
        """A current, writable view of the first elements."""
        self._host_array()
        view = self._borrowers.add_lease(self, self._host_address, shape)
        self.note_change()
        self._end_host_layout()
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
        self._end_host_layout()
        with self._lock:
            if self.layout:
                self._stay_plain()
            self._push_host_writes()
            if self._memory is None or not (
                self._borrowers.loans or self._newest is _Newest.DEVICE
            ):
                return self._host_array()
            return self._download(self._memory)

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

    def stage(self, device: Device, values: HostArray) -> None:
        """Start to upload an array that a later `write` is likely to be given, unchanged."""
        is_plain = values.dtype == np.float32 and values.flags.c_contiguous
        if self._memory and self._device is device and is_plain and values.size <= self.count:
            self._memory.stage(values)

    def write_host(self, shape: Shape, values: HostArray) -> None:
        """As `lease(shape)[...] = values`, but fetches nothing that is about to be replaced."""
        self._end_host_layout()
        with self._lock:
            if self._memory is None and not self._is_promised:
                self._open_host()
                self._host_array()[: prod(shape)].reshape(shape)[...] = values
                self.note_change()
                return
            if prod(shape) == self.count and not self._borrowers:
                self._stay_plain(keeps_values=False)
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
        self._end_host_layout()
        with self._lock:
            loan = Loan(self, self._memory_on(device))
            self._begin_loan(device, loan)
            return loan

    def lend_for_good(self, device: Device) -> int:
        self._end_host_layout()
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

    def _arrange_host(self, layout: ChannelsLast | None, keeps_values: bool) -> None:
        """For a plan on the host, which is about to run."""
        with self._lock:
            if self._memory is not None or layout == self.layout:
                return
            if self.layout and keeps_values:  # Or two plans might reorder it in turns.
                self._stay_plain()
            if layout and keeps_values:
                values = self._host_array()[: prod(layout.sizes)]
                values[...] = to_channels_last(values, layout)
            if layout:
                is_alike = self.layout and self.layout.sizes[1:] == layout.sizes[1:]
                self._reordered_images = max(layout.images, self._reordered_images * bool(is_alike))
            self.layout = layout
            self._readiness.invalidate()

    def _end_host_layout(self) -> None:
        if self._host_passes or (self.layout and self._memory is None):
            self._stay_plain_between(sorted(self._host_passes, key=id))

    def _stay_plain_between(self, passes: Sequence[Turns]) -> None:
        with passes[0] if passes else self._lock:
            if passes:
                self._stay_plain_between(passes[1:])
            else:
                self._stay_plain()

    def _restore_host_order(self) -> None:
        if self.layout and self._memory is None:
            layout = self.layout._replace(images=self._reordered_images)
            values = self._host_array()[: prod(layout.sizes)]
            values[...] = from_channels_last(values, layout)
            self.layout = None
        self._host_passes = frozenset()

    def _stay_plain(self, keeps_values: bool = True) -> None:
        """Go back to Caffe's order for good, if any plan was promised another."""
        if self.layout and self._memory and keeps_values:
            self._memory.upload(from_channels_last(self._download(self._memory), self.layout))
        if self.layout or self._is_promised or self._host_passes:
            self._restore_host_order()
            self.layout, self._is_promised, self._stays_plain = None, False, True
            self._note_move()

    def _download(self, memory: DeviceMemory) -> HostArray:
        with self._named():
            fetched = aligned_zeros(self.count)
        memory.download(fetched)
        return fetched

    def _begin_loan(self, device: Device, loan: Loan | None) -> int:
        """The device counts as newer from now until the host fetches after the last loan."""
        self._stay_plain()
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
            self._stay_plain()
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
        self._stay_plain()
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
            self._restore_host_order()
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
