"""Tracks the layouts in which each storage's value exists, and converts when an op needs another.

A storage's own memory holds one layout, its *home*. Any other lies in a temporary copy.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.recorder import Op
from caffe_facade.ops.array import ChannelsLast
from caffe_facade.ops.formula import identity
from caffe_facade.ops.protocol import Access, Array, Stage
from caffe_facade.util.turns import Turns

Form = ChannelsLast | None  # None is float32 in Caffe's order.


@dataclass
class _Value:
    size: int = 0  # As far as the list uses the storage.
    is_inherited: bool = False  # Whether the list needs what it held before.
    last_write: int = -1
    last_use: int = -1
    home: Form = None
    holders: dict[Form, Storage] = field(default_factory=dict)
    current: list[Form] = field(default_factory=list)  # Empty until the value is first written.


class Copies:
    def __init__(
        self,
        ops: Sequence[Op],
        temporaries: Collection[Storage],
        plain: Collection[Storage],
        private: Collection[Storage],
        host_pass: Turns | None,
    ) -> None:
        """The `plain` storages stay in Caffe's order. No script reads the `private` ones."""
        self.made: set[Storage] = set()
        self._temporaries, self._private, self._host_pass = temporaries, private, host_pass
        self._values: dict[Storage, _Value] = defaultdict(_Value)
        self._conversions: list[Op] = []
        for index, op in enumerate(ops):
            for array, reads, writes in op.uses:
                value = self._values[array.storage]
                if value.last_use < 0 and (reads or Access.READ in array.access):
                    value.is_inherited, value.current = True, [None]
                value.size, value.last_use = max(value.size, array.extent.stop), index
                value.last_write = index if writes else value.last_write
        for storage, value in self._values.items():  # An earlier plan may have left it so.
            found = storage.layout if value.current and storage not in plain else None
            if found and prod(found.sizes) == value.size and storage.promise(found, host_pass):
                value.home, value.current = found, [found]

    @property
    def homes(self) -> dict[Storage, ChannelsLast]:
        return {storage: value.home for storage, value in self._values.items() if value.home}

    def size(self, storage: Storage) -> int:
        return self._values[storage].size

    def has_value(self, storage: Storage) -> bool:
        return bool(self._values[storage].current)

    def layouts(self, storage: Storage) -> list[ChannelsLast]:
        """Those other than Caffe's in which it could be read now."""
        return [form for form in self._values[storage].current if form]

    def temporary(self, count: int) -> Storage:
        self.made.add(storage := Storage(count))
        return storage

    def use(self, array: Array, form: Form, reads: bool, writes: bool) -> Storage:
        """Where an op finds the array's storage in that form. Calls come in the order of use."""
        storage, value = array.storage, self._values[array.storage]
        if form and form.is_caffes_order:
            form = None
        if form and not value.current and self._may_keep(storage, form):
            value.home = form
        is_replaced = not reads and array.is_contiguous and array.size == value.size
        if value.current and not is_replaced:
            self._make_current(storage, form)
        if writes:
            value.current = [form]
        return self._holder(storage, form)

    def send_home(self, op: Op, index: int) -> None:
        """Convert back what op `index` has written for the last time, if it may be read later."""
        for storage in dict.fromkeys(use.array.storage for use in op.uses):
            value = self._values[storage]
            if value.last_write == index and storage not in self._temporaries:
                self._make_current(storage, value.home)

    def take_conversions(self) -> list[Op]:
        conversions, self._conversions = self._conversions, []
        return conversions

    def _may_keep(self, storage: Storage, form: ChannelsLast) -> bool:
        """What the list writes and never reads is an output, which a script is likely to want."""
        value = self._values[storage]
        is_output = value.last_use == value.last_write and storage not in self._private
        is_inner = storage not in self._temporaries and not is_output
        return is_inner and storage.promise(form, self._host_pass)

    def _make_current(self, storage: Storage, form: Form) -> None:
        current = self._values[storage].current
        if form in current:
            return
        if form:
            self._make_current(storage, None)
        layout = form or current[0]
        assert layout
        plain = Array(self._holder(storage, None), layout.sizes, Access.READ)
        nhwc = layout.array(self._holder(storage, layout), Access.READ)
        source, target = (plain, nhwc) if form else (nhwc, plain)
        # An inherited value may have more elements than the list uses, and those must be kept.
        keeps = target.storage is storage and self._values[storage].is_inherited
        target = replace(target, access=Access.WRITE | Access.READ if keeps else Access.WRITE)
        copy = Stage(identity, (source,), (target,))
        self._conversions.append(Op.of_conversions([copy]))
        current.append(form)

    def _holder(self, storage: Storage, form: Form) -> Storage:
        value = self._values[storage]
        if form == value.home:
            return storage
        if form not in value.holders:
            value.holders[form] = self.temporary(value.size)
        return value.holders[form]
