"""Keeps plans by their work and its shapes, so that a shape which comes back is not recorded."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial

from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.blob.storage import Storage
from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.faults import FaultLog
from caffe_facade.engine.plan import Plan, Work
from caffe_facade.engine.profile import OpTimer
from caffe_facade.errors import DeviceError
from caffe_facade.ops.protocol import Device, Engine, Preferences
from caffe_facade.runtime import DeviceChoice, Mode
from caffe_facade.util import glog, trace
from caffe_facade.util.turns import Turns

MAX_SHAPES = 32  # For each piece of work. An image pyramid has about a dozen.
_Key = tuple[Device, Hashable, Preferences]


class DeviceContext:
    """The device of a net, or of a solver and its nets, and what their plans share there."""

    def __init__(self) -> None:
        self.choice = DeviceChoice()
        self.calls = Turns()  # Held through a script's call, with any Python layers and callbacks.
        self.segments = Turns(delays_forks=True)  # Held while a plan is recorded or run.
        self.caches: weakref.WeakSet[PlanCache] = weakref.WeakSet()
        self._engines: dict[Device, Engine] = {}
        self._arenas: dict[Device, Storage] = {}

    def engine(self, device: Device) -> Engine:
        if device not in self._engines:
            self._engines[device] = device.new_engine()
        return self._engines[device]

    def arena(self, device: Device, size: int) -> Storage:
        """Room for temporaries. Plans run one at a time, so one arena serves them all."""
        old = self._arenas.get(device)
        if old is None or old.count < size:
            self._arenas[device] = Storage(size, "the blobs that share their memory")
            for cache in self.caches if old else ():
                cache.forget(lambda plan: plan.arena is old)
        return self._arenas[device]

    def release(self, device: Device) -> None:
        """Let go of the workspaces there. Plans keep what they use of them."""
        self._engines.pop(device, None)
        self._arenas.pop(device, None)

    def release_all(self) -> None:
        """Drop every plan too, so that the arena and the workspaces are freed."""
        for cache in self.caches:
            cache.forget()
        for device in list(self._engines):
            self.release(device)

    def move(self, mode: Mode) -> None:
        """Give back the memory on the device that is left. The new one gets data as it needs it."""
        device, self.choice.own = mode.device, mode
        for cache in self.caches:
            cache.leave_other_devices(device)
        for other in set(self._engines) - {device}:
            self.release(other)


class PlanCache:
    """The least recently used go first, among the pieces of work and among the shapes of each."""

    def __init__(self, context: DeviceContext, faults: FaultLog, max_keys: int = 256) -> None:
        self._context, self._faults, self._max_keys = context, faults, max_keys
        # In both dictionaries, the latest to be used comes last.
        self._plans: OrderedDict[_Key, dict[Hashable, Plan]] = OrderedDict()
        self.op_timer: OpTimer | None = None
        context.caches.add(self)

    def run(self, device: Device, work: Work) -> None:
        with self._context.segments:
            plan, timer = self._plan_for(device, work), self.op_timer
            timed = timer.program_for(plan, device, self._context.engine(device)) if timer else None
            plan.run(self._faults.check, timed)

    def prepare(self, device: Device, work: Work) -> None:
        """Make the plan, and so find its memory, but do not run it."""
        with self._context.segments:
            self._plan_for(device, work)

    def _plan_for(self, device: Device, work: Work) -> Plan:
        key = device, work.key, (preferences := device.preferences())
        if (by_shape := self._plans.get(key)) is None:
            by_shape = self._plans[key] = {}
            if len(self._plans) > self._max_keys:
                self._plans.popitem(last=False)
        self._plans.move_to_end(key)
        if by_shape and _latest(by_shape).is_current():
            return _latest(by_shape)
        shaped = work.reshape()
        shapes = tuple(tensor.shape for tensor in shaped)
        if shapes in by_shape and by_shape[shapes].is_reusable():
            plan = by_shape.pop(shapes)
            plan.note_current()
        else:
            _remove(by_shape, lambda plan: not plan.is_reusable())  # Frees outgrown memory first.
            if len(by_shape) == MAX_SHAPES:
                del by_shape[next(iter(by_shape))]
            plan = self._plan_that_fits(work, shaped, device, preferences)
        by_shape[shapes] = plan
        return plan

    def _plan_that_fits(
        self, work: Work, shaped: Sequence[Tensor], device: Device, preferences: Preferences
    ) -> Plan:
        """Copies in another layout take memory, which a full GPU may not have."""
        if device.is_host or not preferences.channels_last:
            return self._new_plan(work, shaped, device, preferences)
        with suppress(OutOfMemory):
            return self._new_plan(work, shaped, device, preferences)
        plan = self._new_plan(work, shaped, device, preferences._replace(channels_last=None))
        glog.warn_once(
            "layout", "The GPU has no room to put the channels last, so a pass is slower."
        )
        return plan

    def _new_plan(
        self, work: Work, shaped: Sequence[Tensor], device: Device, preferences: Preferences
    ) -> Plan:
        context = self._context
        try:
            arena_for = partial(context.arena, device)
            with trace.span("record and compile", "plan"):
                engine = context.engine(device)
                return Plan(work, shaped, device, preferences, engine, arena_for, context.segments)
        except (MemoryError, DeviceError):
            context.release(device)  # Its workspaces may have grown for this plan.
            raise

    def forget(self, which: Callable[[Plan], bool] = lambda plan: True) -> None:
        for by_shape in self._plans.values():
            _remove(by_shape, which)

    def leave_other_devices(self, device: Device) -> None:
        for key in [key for key in self._plans if key[0] is not device]:
            self._faults.check()
            for plan in self._plans.pop(key).values():
                for storage in plan.storages:
                    storage.leave_other_devices(device)


def _latest(by_shape: dict[Hashable, Plan]) -> Plan:
    return next(reversed(by_shape.values()))


def _remove(by_shape: dict[Hashable, Plan], which: Callable[[Plan], bool]) -> None:
    for shapes in [shapes for shapes, plan in by_shape.items() if which(plan)]:
        del by_shape[shapes]
