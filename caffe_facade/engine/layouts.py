"""Keeps activations channels last, and in the type that a device prefers, between convolutions.

Every convolution asks for that layout. Pooling, LRN and loops follow if one of their operands has
it, and any other op gets Caffe's order. For cuDNN, filters and their diffs are converted in copies.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.layout_copies import Copies
from caffe_facade.engine.recorder import Op
from caffe_facade.ops.array import ChannelsLast, DType
from caffe_facade.ops.formula import as_tuple, identity, trace_formula
from caffe_facade.ops.geometry import MAX_ELEMENTS, Convolution, Patches, Pooling
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Access, Array, Preferences, Stage
from caffe_facade.util.turns import Turns

# The roles of each convolution's inputs and of its output.
_ROLES = {
    "convolve": ("x", "filters", "y"),
    "convolve_input_grad": ("y", "filters", "x"),
    "convolve_weight_grad": ("x", "y", "filters"),
}
_WINDOW_OPS = "max_pool", "max_pool_grad", "average_pool", "average_pool_grad", "lrn", "lrn_grad"
_LOOK_AHEAD = 16  # Ops.
_MAX_TAPS = 64  # Of a pooling window. A GPU's kernels for this layout unroll it.
_THIN = 4  # An image of so few channels is cut into patches, to give the tensor cores more.
_PIXEL_BYTES = 16  # They want each pixel's channels to fill a multiple of this.


class Arranged(NamedTuple):
    ops: list[Op]
    copies: set[Storage]  # New temporaries.
    layouts: dict[Storage, ChannelsLast]  # Of the other storages that the ops find or leave so.


def choose_layouts(
    ops: Sequence[Op],
    temporaries: Collection[Storage],
    preferences: Preferences,
    host_pass: Turns | None = None,
) -> Arranged:
    """`host_pass` is for `Storage.promise`."""
    return _LayoutPass(ops, temporaries, preferences, host_pass).run()


class _LayoutPass:
    def __init__(
        self,
        ops: Sequence[Op],
        temporaries: Collection[Storage],
        preferences: Preferences,
        host_pass: Turns | None,
    ) -> None:
        dtype = preferences.channels_last or DType.FLOAT32
        self._ops, self._dtype, self._is_general = ops, dtype, preferences.has_general_kernels
        self._parameters = {array.storage for op in ops for array in _parameters_of(op)}
        self._argmaxes = {array.storage for op in ops if (array := _argmax_of(op))}
        self._copies = Copies(ops, temporaries, self._parameters, self._argmaxes, host_pass)
        self._exact = _holders_of_inputs(ops) if dtype is not DType.FLOAT32 else set()
        self._result: list[Op] = []
        self._written: set[Storage] = set()
        self._packed: dict[Storage, dict[Hashable, Array]] = {}  # Until the storage is written.
        # Filters are all converted in one op at the start, and their diffs when first needed.
        self._first_copies: list[Stage] = []
        self._due_copies: dict[Storage, Stage] = {}

    def run(self) -> Arranged:
        for index, op in enumerate(self._ops):
            if any(use.array.storage in self._due_copies for use in op.uses):
                self._copy_diffs()
            first = len(self._result)
            self._arrange(op, index)
            self._copies.send_home(op, index)
            self._add()
            self._result[first:] = [replace(new, layers=op.layers) for new in self._result[first:]]
            for storage in (use.array.storage for use in op.uses if use.writes):
                self._written.add(storage)
                self._packed.pop(storage, None)
        self._copy_diffs()
        start = [Op.of_conversions(self._first_copies)] if self._first_copies else []
        return Arranged(start + self._result, self._copies.made, self._copies.homes)

    def _arrange(self, op: Op, index: int) -> None:
        if self._convolution(op) or self._window_op(op, index) or self._loop(op, index):
            return
        if op.kind == "by_channel" and self._layouts_among(op):
            # Its "channels" are planes, as in a global pooling. Each stage alone may yet fit.
            for stage in op.stages:
                self._arrange(Op.of_stage(stage, ()), index)
        else:
            self._add_plain(op)

    def _add(self, *ops: Op) -> None:
        """After the conversions that their operands have called for."""
        self._result += [*self._copies.take_conversions(), *ops]

    def _add_plain(self, op: Op) -> None:
        holders = {
            use.array.storage: self._copies.use(use.array, None, *use[1:]) for use in op.uses
        }
        if any(storage is not holder for storage, holder in holders.items()):
            op = op.with_arrays(lambda array: replace(array, storage=holders[array.storage]))
        self._add(op)

    def _is_whole(self, array: Array) -> bool:
        is_activation = array.storage not in self._parameters and array.is_contiguous
        return is_activation and 0 < array.size == self._copies.size(array.storage)

    def _whole(self, array: Array, layout: ChannelsLast, writes: bool) -> Array:
        return layout.array(self._copies.use(array, layout, not writes, writes), array.access)

    # Convolutions.

    def _convolution(self, op: Op) -> bool:
        if op.kind not in _ROLES:
            return False
        shape, roles = op.arguments[0], _ROLES[op.kind]
        arrays = dict(zip(roles, (*op.arguments[1:3], op.keywords["out"]), strict=True))
        if not all(map(self._is_whole, _images(arrays))):
            return False
        if self._is_general:
            self._add(self._with_images_last(op, arrays))
            return True
        if len(shape.kernel) != 2 or shape.direct:
            return False
        cut, patches = _in_patches(shape, self._dtype)
        sizes = dict(zip(_ROLES["convolve"], cut.operand_sizes, strict=True))
        *inputs, output = (
            (arrays[role], ChannelsLast(*sizes[role], self._dtype), patches.get(role))
            for role in roles
        )
        arguments = [cut, *(self._input(*each) for each in inputs), *op.arguments[3:]]
        if op.kind == "convolve":
            arguments[-1] = self._epilogue(op)
        self._add_convolution(replace(op, arguments=tuple(arguments)), *output)
        return True

    def _with_images_last(self, op: Op, arrays: dict[str, Array]) -> Op:
        """Its parameters stay as they are."""
        for use in op.uses:
            if use.array.storage in self._parameters:
                self._copies.use(use.array, None, use.reads, use.writes)
        shape: Convolution = op.arguments[0]
        sizes = dict(zip(_ROLES["convolve"], shape.operand_sizes, strict=True))
        for role in (role for role in arrays if role != "filters"):
            layout = ChannelsLast(*sizes[role], self._dtype)
            arrays[role] = self._whole(arrays[role], layout, writes=role == _ROLES[op.kind][-1])
        first, second, out = arrays.values()
        arguments = shape, first, second, *op.arguments[3:]
        return replace(op, arguments=arguments, keywords={**op.keywords, "out": out})

    def _input(self, array: Array, layout: ChannelsLast, patches: Patches | None) -> Array:
        if not patches and array.storage not in self._parameters:
            return self._whole(array, layout, writes=False)
        if not patches and layout.is_caffes_order:
            return replace(layout.array(array.storage, array.access), offset=array.offset)
        known = self._packed.setdefault(array.storage, {})
        if (key := (array.offset, layout, patches)) not in known:
            copy = layout.array(self._copies.temporary(prod(layout.sizes)), Access.WRITE)
            source = replace(array, storage=self._copies.use(array, None, True, False))
            if patches:
                self._add(Op("space_to_depth", (patches, source), {"out": copy}))
            elif array.storage in self._written:
                self._add(Op.of_conversions([_copy_of(source, copy)]))
            else:
                self._first_copies.append(_copy_of(source, copy))
            known[key] = replace(copy, access=Access.READ)
        return known[key]

    def _epilogue(self, op: Op) -> object:
        """cuDNN can add a bias itself, but only one of the activations' own type."""
        bias, gain, slope = epilogue = op.arguments[-1]
        if not bias or gain or slope:
            return epilogue
        layout = ChannelsLast(1, bias.size, 1, self._dtype)
        return epilogue._replace(bias=self._input(bias, layout, None))

    def _add_convolution(
        self, op: Op, out: Array, layout: ChannelsLast, patches: Patches | None
    ) -> None:
        if not patches and out.storage not in self._parameters:
            self._add(replace(op, keywords={"out": self._whole(out, layout, writes=True)}))
            return
        adds = op.keywords.get("accumulate", False)
        out = replace(out, storage=self._copies.use(out, None, adds, True))
        if not patches and layout.is_caffes_order:
            nhwc = replace(layout.array(out.storage, out.access), offset=out.offset)
            self._add(replace(op, keywords={**op.keywords, "out": nhwc}))
        else:
            copy = layout.array(self._copies.temporary(prod(layout.sizes)), Access.WRITE)
            self._add(replace(op, keywords={**dict.fromkeys(op.keywords, False), "out": copy}))
            copy = replace(copy, access=Access.READ)
            if patches:
                self._add(Op("depth_to_space", (patches, copy), {"out": out, "accumulate": adds}))
            else:
                target = out.reshape(*layout.sizes)
                self._due_copies[out.storage] = Stage(identity, (copy,), (target,), accumulate=adds)

    def _copy_diffs(self) -> None:
        if self._due_copies:
            self._add(Op.of_conversions(self._due_copies.values()))
            self._due_copies = {}

    # Pooling and LRN.

    def _window_op(self, op: Op, index: int) -> bool:
        if op.kind not in _WINDOW_OPS or not all(self._is_whole(use.array) for use in op.uses):
            return False
        shape, x = op.arguments[:2]
        taps = shape.kernel_height * shape.kernel_width if isinstance(shape, Pooling) else 0
        if taps > _MAX_TAPS and not self._is_general:
            return False
        planes = shape.planes if isinstance(shape, Pooling) else prod(x.shape[:2])
        near = [*self._layouts_among(op), *self._layouts_ahead(op, index)]
        images = next((layout.images for layout in near if planes % layout.images == 0), 0)
        if not images or (not isinstance(shape, Pooling) and images != x.shape[0]):
            return False
        channels = planes // images

        def to_nhwc(array: Array, writes: bool) -> Array:
            dtype = DType.FLOAT32 if array.storage in self._argmaxes else self._dtype
            layout = ChannelsLast(images, channels, array.size // (images * channels), dtype)
            return self._whole(array, layout, writes)

        op = op.with_inputs(lambda array: to_nhwc(array, writes=False))
        self._add(op.with_outputs(lambda array: to_nhwc(array, writes=True)))
        return True

    # Maps and sums.

    def _loop(self, op: Op, index: int) -> bool:
        if not _is_loop(op):
            return False
        # The bits of an argmax are integers, and what is made from them must stay exact.
        if any(use.array.storage in self._argmaxes for use in op.uses):
            return False
        found = self._layouts_among(op) or self._layouts_ahead(op, index)
        for images, _, pixels, _ in sorted(found, key=lambda layout: -layout.pixels):
            stages = _over_images(op, images, pixels)
            if stages and (layouts := self._loop_layouts(stages, images, pixels)):
                nhwc = tuple(self._to_nhwc(stage, layouts) for stage in stages)
                self._add(Op.of_stage(nhwc[0], ()) if op.stage else Op(op.kind, (nhwc,), {}))
                return True
        return False

    def _layouts_among(self, op: Op) -> list[ChannelsLast]:
        return [layout for use in op.uses for layout in self._copies.layouts(use.array.storage)]

    def _layouts_ahead(self, op: Op, index: int) -> list[ChannelsLast]:
        """Where a gradient spreads out from an inner product, it follows the ops that read it."""
        inputs = op.stage.broadcast().inputs if op.stage else ()
        spreads = op.kind == "map" and all(x.is_broadcast for x in inputs if isinstance(x, Array))
        if not (spreads or op.kind == "average_pool_grad"):
            return []
        out = op.uses[-1].array.storage
        later = self._ops[index + 1 : index + _LOOK_AHEAD]
        readers = [each for each in later if any(use.array.storage is out for use in each.uses)]
        return [layout for reader in readers for layout in self._layouts_among(reader)]

    def _loop_layouts(
        self, stages: Sequence[Stage], images: int, pixels: int
    ) -> dict[Storage, ChannelsLast]:
        """For the storages of which the stages see whole channels, and nothing else."""
        layouts: dict[Storage, ChannelsLast] = {}
        others = set()
        for stage in stages:
            for number, array in enumerate(stage.arrays):
                storage, size = array.storage, self._copies.size(array.storage)
                sizes = images, size // (images * pixels), pixels
                is_activation = storage not in self._parameters and prod(sizes) == size
                if not (is_activation and _is_channel_range(array, sizes)):
                    others.add(storage)
                elif storage not in layouts:
                    is_input = number < len(stage.arrays) - len(stage.outputs)
                    is_kept = is_input or stage.sums or array.size < size
                    layouts[storage] = self._loop_layout(storage, sizes, is_kept)
        return {} if others & layouts.keys() else layouts

    def _loop_layout(
        self, storage: Storage, sizes: tuple[int, int, int], is_kept: bool
    ) -> ChannelsLast:
        """Loops take any mix of types, so values that are float32, such as labels, stay so."""
        if not (is_kept and self._copies.has_value(storage)):
            return ChannelsLast(*sizes, DType.FLOAT32 if storage in self._exact else self._dtype)
        present = (layout for layout in self._copies.layouts(storage) if layout.sizes == sizes)
        return next(present, ChannelsLast(*sizes, DType.FLOAT32))

    def _to_nhwc(self, stage: Stage, layouts: dict[Storage, ChannelsLast]) -> Stage:
        def view(array: Array, reads: bool, writes: bool) -> Array:
            layout = layouts.get(array.storage)
            holder = self._copies.use(array, layout, reads, writes)
            if not layout:
                return replace(array, storage=holder)
            first = array.offset // layout.pixels
            return layout.array(holder, array.access)[:, first : first + array.shape[1]]

        inputs = [view(x, True, False) if isinstance(x, Array) else x for x in stage.inputs]
        outputs = [view(y, stage.accumulate, True) for y in stage.outputs]
        return stage._replace(inputs=inputs, outputs=outputs)


def _copy_of(source: Array, copy: Array) -> Stage:
    return Stage(identity, (source.reshape(*copy.shape),), (copy,))


def _is_loop(op: Op) -> bool:
    return op.kind in ("map", "reduce", "by_channel")


def _images(arrays: dict[str, Array]) -> tuple[Array, Array]:
    return arrays["x"], arrays["y"]


def _parameters_of(op: Op) -> list[Array]:
    """A convolution's filters or their diff, and the vectors of its epilogue."""
    if op.kind not in _ROLES:
        return []
    filters = (*op.arguments[1:3], op.keywords["out"])[_ROLES[op.kind].index("filters")]
    return [filters, *filter(None, op.arguments[-1][:2] if op.kind == "convolve" else ())]


def _argmax_of(op: Op) -> Array | None:
    argmax: Array | None = (
        op.arguments[2] if op.kind == "max_pool_grad" else op.keywords.get("argmax")
    )
    return argmax


def _holders_of_inputs(ops: Sequence[Op]) -> set[Storage]:
    """Those that loops fill, at least in part, with values that no convolution has touched.

    Labels may travel so, as through a Concat and a Slice, and bf16 would round them.
    """
    computed = {use.array.storage for op in ops for use in op.uses if use.array.storage.layout}
    holders: set[Storage] = set()
    for op in ops:
        for stage in op.stages if _is_loop(op) else ():
            for number, out in enumerate(stage.outputs):
                sources = _large_sources(stage.broadcast(), number)
                if sources and (sources & computed) <= holders:
                    holders.add(out.storage)
        if op.kind in _ROLES or any(use.array.storage in computed for use in op.uses):
            computed.update(use.array.storage for use in op.uses if use.writes)
    return holders


def _large_sources(stage: Stage, output: int) -> set[Storage]:
    """Of the inputs with a value for each element, those that an output is made from."""
    symbols, used = trace_formula(lambda *x: as_tuple(stage.formula(*x))[output], len(stage.inputs))
    needed = (x for x, symbol in zip(stage.inputs, symbols, strict=True) if symbol in used)
    return {x.storage for x in needed if isinstance(x, Array) and not x.is_broadcast}


def _in_patches(shape: Convolution, dtype: DType) -> tuple[Convolution, dict[str, Patches]]:
    """For a thin image: the same convolution, of stride 1 over patches, and how to cut them.

    Zeros fill the filters up to whole patches, and so let a NaN reach one window further. But on
    a thin image with a stride, cuDNN's engines for TF32 would copy their operands.
    """
    unit = _PIXEL_BYTES // dtype.size
    depth = ceil_div(shape.in_channels * prod(shape.stride), unit) * unit
    is_dense = all(s <= k for s, k in zip(shape.stride, shape.kernel, strict=True))
    is_plain = is_dense and shape.groups == 1 and shape.dilation == (1, 1)
    if not (is_plain and shape.in_channels <= _THIN and depth > shape.in_channels):
        return shape, {}
    kernel = tuple(map(ceil_div, shape.kernel, shape.stride))
    size = tuple(out + taps - 1 for out, taps in zip(shape.out_size, kernel, strict=True))
    if shape.images * depth * prod(size) > MAX_ELEMENTS:
        return shape, {}
    image = shape.images, shape.in_channels, *shape.in_size, *size, depth, *shape.stride, *shape.pad
    filters = shape.out_channels, shape.in_channels, *shape.kernel, *kernel, depth, *shape.stride
    cut = replace(shape, in_channels=depth, in_size=size, kernel=kernel, stride=(1, 1), pad=(0, 0))
    return cut, {"x": Patches._make(image), "filters": Patches._make((*filters, 0, 0))}


def _over_images(op: Op, images: int, pixels: int) -> list[Stage]:
    """The op's stages as loops over (images, channels, pixels). Empty if they are not that."""
    if images * pixels == 1:
        return []
    if not op.stage:  # Its stages have that form already, or are for each channel.
        stages = list(op.stages)
        fits = all(stage.shape[::2] in ((images, pixels), (1, 1)) for stage in stages)
        return stages if fits else []
    stage = op.stage.broadcast()
    size = prod(stage.shape)
    reshaped = stage.reshaped((images, size // (images * pixels), pixels)) if size else None
    return [reshaped] if reshaped else []


def _is_channel_range(array: Array, sizes: tuple[int, int, int]) -> bool:
    """Whether it is [:, first:last] of a blob of those sizes."""
    images, channels, pixels = sizes
    steps = zip(array.shape, array.strides, (channels * pixels, pixels, 1), strict=True)
    first, spare = divmod(array.offset, pixels)
    return (
        array.shape[::2] == (images, pixels)
        and all(size == 1 or step == dense for size, step, dense in steps)
        and not spare
        and first + array.shape[1] <= channels
    )
