"""A piece of work that has been recorded, optimised and compiled, and can be run many times."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from caffe_facade.backends.cpu.memory import require_room
from caffe_facade.blob.borrowers import publish_host_writes
from caffe_facade.blob.epochs import BINDINGS, READINESS
from caffe_facade.blob.storage import Storage
from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.fuse import fuse
from caffe_facade.engine.fuse_convolutions import absorb_maps, join_separable
from caffe_facade.engine.layouts import choose_layouts
from caffe_facade.engine.liveness import find_temporaries
from caffe_facade.engine.memory import place_in_arena, plan_memory
from caffe_facade.engine.recorder import Op, Recorder
from caffe_facade.engine.unread_pixels import skip_unread_pixels
from caffe_facade.errors import DeviceError, located
from caffe_facade.ops.array import ChannelsLast
from caffe_facade.ops.protocol import (
    FLOAT_BYTES,
    Access,
    Array,
    Device,
    Engine,
    Preferences,
    Program,
)
from caffe_facade.util.turns import Turns


class Work(NamedTuple):
    """What to record, under a key that tells it from other work."""

    key: Hashable
    # It may return tensors that no op is given, but whose rebinding would change the ops.
    record: Callable[[Recorder], Iterable[Tensor] | None]
    # Brings shapes up to date before a recording, and returns the tensors whose shapes decide it.
    reshape: Callable[[], Sequence[Tensor]] = tuple
    # Of the storages of these ops, those that must be readable afterwards. Without it, all must.
    observed: Callable[[Sequence[Op]], Collection[Storage]] | None = None

    @property
    def name(self) -> str:
        """For traces. A key is a name, or a tuple that begins with one."""
        return str(self.key[0] if isinstance(self.key, tuple) else self.key)


def lower(ops: Sequence[Op], device: Device, engine: Engine) -> Program:
    """Have a back end compile a list. Only here do its storages get memory, and so addresses."""
    fresh: list[Storage] = []

    def resolve(array: Array) -> int:
        if array.storage.is_blank:
            fresh.append(array.storage)
        return int(array.storage.address(device) + array.offset * array.dtype.size)

    try:
        programs, backend = list[Program](), engine.record(resolve)
        for op in ops:
            if op.kind == "call_host":
                addresses = [resolve(use.array) for use in op.uses]
                programs += [backend.finish(), op.arguments[0](device, addresses)]
                backend = engine.record(resolve)
                continue
            with located(" + ".join(map(str, op.layers))) if op.layers else nullcontext():
                op.call(backend)
        if device.is_host:
            require_room(FLOAT_BYTES * sum(storage.count for storage in fresh))
        last = backend.finish()
        return partial(_run_each, [*programs, last]) if programs else last
    except (MemoryError, DeviceError):
        for storage in fresh:  # Leaves room for another try, with a smaller batch.
            storage.discard_unused()
        raise


def _run_each(programs: Sequence[Program]) -> None:
    for program in programs:
        program()


class Plan:
    def __init__(
        self,
        work: Work,
        shaped: Sequence[Tensor],
        device: Device,
        preferences: Preferences,
        engine: Engine,
        arena_for: Callable[[int], Storage],
        segments: Turns,
    ) -> None:
        """`shaped` is what `work.reshape` has just returned. `arena_for` takes a size in floats.

        The caller holds `segments` now, and whenever the plan runs.
        """
        recorder = Recorder()
        bound = set(work.record(recorder) or ())
        ops = recorder.ops
        temporaries = find_temporaries(ops, work.observed(ops)) if work.observed else set()
        ops = _without_stale_packing(fuse(ops, temporaries))
        self._layouts: dict[Storage, ChannelsLast] = {}
        if preferences.channels_last:
            on_host = segments if device.is_host else None
            ops, copies, self._layouts = choose_layouts(ops, temporaries, preferences, on_host)
            temporaries |= copies
        if preferences.has_general_kernels:
            for rewrite in absorb_maps, skip_unread_pixels, join_separable:
                ops = rewrite(ops, temporaries)
        in_order = (tensor for tensor in recorder.tensors if tensor.storage not in self._layouts)
        self._accesses = _accesses_of(ops, temporaries, in_order)
        self.arena: Storage | None = None
        if (memory := plan_memory(ops, temporaries)).offsets:
            self.arena = arena_for(memory.size)
            ops = place_in_arena(ops, memory, self.arena)
        self.ops, self._device = ops, device
        self._program = lower(ops, device, engine)

        # What the program depends on.
        self._tensors = [*{*shaped, *bound, *recorder.tensors}]
        self._revisions = [tensor.revision for tensor in self._tensors]
        self._storages = {
            tensor: tensor.storage
            for tensor in bound | recorder.tensors
            if tensor.storage not in temporaries
        }
        self._shapes = {tensor: tensor.shape for tensor in bound | recorder.tensors_outside_layers}
        # On the host no address changes, and only a layout can come to an end.
        self._movable = list(self._layouts if device.is_host else self._accesses)
        self._moves = [storage.moves for storage in self._movable]
        self._bindings: object = None  # The epochs in which it last looked at everything.
        self.note_current()
        self._readiness: object = None
        self._acquired_each_run: dict[Storage, Access] = {}

    @property
    def storages(self) -> Iterable[Storage]:
        return self._accesses

    def is_current(self) -> bool:
        """Whether none of its tensors has been reshaped or rebound since `note_current`.

        Checking every tensor before each pass would cost Python time. So a global epoch advances
        whenever any tensor changes, and a plan looks at its own only if that has happened.
        """
        if (epoch := BINDINGS.now) is self._bindings:
            return True
        if self._versions != [tensor.version for tensor in self._tensors] or self._has_moved():
            return False
        self._bindings = epoch
        return True

    def note_current(self) -> None:
        self._versions = [tensor.version for tensor in self._tensors]
        self._bindings = None

    def is_reusable(self) -> bool:
        """Whether it would be right again, if the shapes that it was recorded for came back."""
        return (
            self._revisions == [tensor.revision for tensor in self._tensors]
            and all(tensor.storage is storage for tensor, storage in self._storages.items())
            and all(tensor.shape == shape for tensor, shape in self._shapes.items())
            and not self._has_moved()
        )

    def run(self, check_faults: Callable[[], None], program: Program | None = None) -> None:
        """`program` stands in for its own, and must have the same effect."""
        publish_host_writes()
        self._acquire(check_faults)
        try:
            (program or self._program)()
        finally:
            if self._device.is_host:
                self._note_writes()
                publish_host_writes()

    def _note_writes(self) -> None:
        """A storage whose version anyone watches is never among those that a steady run skips."""
        is_steady = READINESS.now is self._readiness
        for storage, access in (self._acquired_each_run if is_steady else self._accesses).items():
            if access is not Access.READ:
                storage.note_change()

    def _has_moved(self) -> bool:
        return self._moves != [storage.moves for storage in self._movable]

    def _acquire(self, check: Callable[[], None]) -> None:
        """In a steady run only a few storages, such as the inputs, are used between two passes."""
        device, epoch = self._device, READINESS.now
        is_steady = epoch is self._readiness
        for storage, access in (self._acquired_each_run if is_steady else self._accesses).items():
            if not storage.is_ready(device, access, check, layout := self._layouts.get(storage)):
                storage.acquire(device, access, check, layout)
        if not is_steady:
            self._acquired_each_run = {
                storage: access
                for storage, access in self._accesses.items()
                if not storage.stays_ready(device, access, check, self._layouts.get(storage))
            }
            self._readiness = epoch


def _without_stale_packing(ops: Sequence[Op]) -> list[Op]:
    """Weights that the list itself updates are not `lasting`, so a back end must not keep them."""
    written = {use.array.storage for op in ops for use in op.uses if use.writes}

    def is_stale(array: Array) -> bool:
        return array.lasting is not None and array.storage in written

    return [
        op.with_inputs(lambda array: replace(array, lasting=None))
        if any(is_stale(use.array) for use in op.uses)
        else op
        for op in ops
    ]


def _accesses_of(
    ops: Sequence[Op], temporaries: Collection[Storage], tensors: Iterable[Tensor]
) -> dict[Storage, Access]:
    """Old contents matter only if the *first* use reads them, or leaves some of them alone."""
    shrunk = {tensor.storage for tensor in tensors if tensor.count < tensor.storage.count}
    accesses: dict[Storage, Access] = {}
    for op in ops:
        for array, reads, writes in op.uses:
            if (storage := array.storage) not in temporaries:
                keeps = reads or Access.READ in array.access or storage in shrunk
                first = accesses.setdefault(storage, Access.READ if keeps else Access.WRITE)
                if writes:
                    accesses[storage] = first | Access.WRITE
    return accesses
