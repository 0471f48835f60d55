"""A recorded program, with the storages that it touches."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from caffe_facade.backends.cpu.capacity import require_room
from caffe_facade.backends.merging import merging
from caffe_facade.backends.protocol import FLOAT_BYTES, Access, Array, Device, Engine, Ops, Program
from caffe_facade.blob.epochs import BINDINGS, READINESS
from caffe_facade.blob.storage import Storage, publish_host_writes
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DeviceError
from caffe_facade.layer_types.faults import FaultLog
from caffe_facade.runtime import Mode, Placement

# Records ops. It may return tensors that it depends on without passing them to any op.
Recorder = Callable[[Ops], Iterable[Tensor] | None]
_MOST_PLANS = 4096


class Work(NamedTuple):
    """What to record, under a key that tells it from other work."""

    key: Hashable
    record: Recorder

    def then(self, other: "Work") -> "Work":
        def record(ops: Ops) -> list[Tensor]:
            return [*(self.record(ops) or ()), *(other.record(ops) or ())]

        return Work((self.key, other.key), record)


class Plan:
    def __init__(self, device: Device, engine: Engine, record: Recorder) -> None:
        self._device = device
        self._accesses: dict[Storage, Access] = {}
        touched: set[Tensor] = set()
        fresh: list[Storage] = []

        def resolve(array: Array) -> int:
            touched.add(array.storage)
            storage: Storage = array.storage.storage
            if storage.is_blank:
                fresh.append(storage)
            # Old contents matter only if the *first* access reads them, or leaves some alone.
            shrunk = array.storage.count < storage.count
            first = self._accesses.setdefault(storage, Access.READ if shrunk else array.access)
            self._accesses[storage] = first | (array.access & Access.WRITE)
            return storage.address(device) + array.offset * FLOAT_BYTES

        try:
            ops = merging(engine.record(resolve), resolve)
            touched.update(record(ops) or ())
            if device.is_host:
                require_room(FLOAT_BYTES * sum(storage.count for storage in fresh))
            self._program: Program = ops.finish()
        except (MemoryError, DeviceError):
            for storage in fresh:  # Leaves room for another try, with a smaller batch.
                storage.discard_unused()
            raise
        self._tensors = list(touched)
        self._versions = [tensor.version for tensor in self._tensors]
        self._moves = [storage.moves for storage in self._accesses]
        self._bindings: object = None  # The epochs in which it last looked at everything.
        self._readiness: object = None
        self._restless: dict[Storage, Access] = {}

    @property
    def storages(self) -> Iterable[Storage]:
        return self._accesses

    def is_current(self) -> bool:
        if (epoch := BINDINGS.now) is self._bindings:
            return True
        if self._versions != [tensor.version for tensor in self._tensors]:
            return False
        if not self._device.is_host and self._moves != [s.moves for s in self._accesses]:
            return False
        self._bindings = epoch
        return True

    def run(self, check_faults: Callable[[], None]) -> None:
        publish_host_writes()
        self._acquire(check_faults)
        try:
            self._program()
        finally:
            if self._device.is_host:
                publish_host_writes()

    def _acquire(self, check: Callable[[], None]) -> None:
        """In a steady run only a few storages, such as the inputs, are used between two passes."""
        device, epoch = self._device, READINESS.now
        is_steady = epoch is self._readiness
        for storage, access in (self._restless if is_steady else self._accesses).items():
            if not storage.is_ready(device, access, check):
                storage.acquire(device, access, check)
        if not is_steady:
            accesses = self._accesses.items()
            self._restless = {s: a for s, a in accesses if not s.stays_ready(device, a, check)}
            self._readiness = epoch


class Engines(dict[Device, Engine]):
    """The place and the workspaces of one net, or of a solver and its nets."""

    def __init__(self) -> None:
        self.placement = Placement()
        self.users: weakref.WeakSet[Plans] = weakref.WeakSet()

    def move(self, mode: Mode) -> None:
        """Give back the memory on the device that is left. The new one gets data as it needs it."""
        device, self.placement.own = mode.device, mode
        for plans in self.users:
            plans.leave_other_devices(device)
        for other in set(self) - {device}:
            del self[other]

    def __missing__(self, device: Device) -> Engine:
        engine = self[device] = device.new_engine()
        return engine


class Plans:
    """Records each piece of work once, and again after a shape, a binding or the device changes."""

    def __init__(self, engines: Engines, faults: FaultLog) -> None:
        self._engines, self._faults = engines, faults
        self._plans: dict[tuple[Device, Hashable], Plan] = {}
        engines.users.add(self)

    def leave_other_devices(self, device: Device) -> None:
        for key in [key for key in self._plans if key[0] is not device]:
            self._faults.check()
            for storage in self._plans.pop(key).storages:
                storage.leave_other_devices(device)

    def forget(self) -> None:
        self._plans.clear()

    def run(self, device: Device, key: Hashable, record: Recorder) -> None:
        plan = self._plans.get((device, key))
        if plan is None or not plan.is_current():
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans.pop((device, key), None)  # Frees outgrown memory before more is taken.
            del plan
            try:
                plan = self._plans[device, key] = Plan(device, self._engines[device], record)
            except (MemoryError, DeviceError):
                self._engines.pop(device, None)  # Its workspace may have grown for this plan.
                raise
        plan.run(self._faults.check)
