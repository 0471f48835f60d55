"""The ops on channels-last arrays, but for loops and convolutions, and the copies to that layout.

Each has a kernel of its own, and a plain equivalent by which that is checked, or replaced.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, Self

import numpy as np

from caffe_facade.backends.cuda import loops, trials
from caffe_facade.backends.cuda.compiler import C_TYPES, kernel_source, widest_pack
from caffe_facade.backends.cuda.program import BLOCK_THREADS, Argument, ProgramBuilder
from caffe_facade.ops.array import Access, ChannelsLast, DType, Layout
from caffe_facade.ops.formula import identity, total, zero
from caffe_facade.ops.geometry import Lrn, Patches, Pooling
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Array, Resolver, Stage

_RUN = 8  # As in layouts.cu.
_MAX_LRN_RADIUS = 8  # A wider window would not fit in registers.


class LayoutOps:
    _program: ProgramBuilder
    _resolve: Resolver

    @abstractmethod
    def __init__(self, resolve: Resolver, program: ProgramBuilder) -> None: ...

    @abstractmethod
    def _launch_source(
        self, source: str, name: str, threads: int, *arguments: Array | Argument
    ) -> None: ...

    def _agree(
        self,
        what: str,
        key: object,
        arrays: Sequence[Array],
        record: Callable[[Self, bool], None],
    ) -> bool:
        """`record` gets fresh ops, and whether to use the fast kernel."""

        def record_with(resolve: Resolver, program: ProgramBuilder, is_fast: bool) -> None:
            record(type(self)(resolve, program), is_fast)

        return trials.agree(self._program, what, key, arrays, record_with)

    # Copies.

    def convert(self, copies: Sequence[Stage]) -> None:
        """See `Op.of_conversions`. Only the layout pass adds this op and the two for patches."""
        groups: dict[tuple[bool, DType], list[Stage]] = defaultdict(list)
        for copy in copies:
            source, target = copy.arrays
            from_nhwc = source.layout is Layout.CHANNELS_LAST
            groups[from_nhwc, (source if from_nhwc else target).dtype].append(copy)
        for (from_nhwc, dtype), group in groups.items():
            self._convert(group, self._trusts_transposition(from_nhwc, dtype))

    def _trusts_transposition(self, from_nhwc: bool, dtype: DType) -> bool:
        tried = []
        for number, sizes in enumerate([(3, 21, 70), (5, 64, 9), (1, 10, 1)]):
            plain = Array(("plain", number), sizes, Access.READ)
            nhwc = ChannelsLast(*sizes, dtype).array(("nhwc", number), Access.READ)
            source, target = (nhwc, plain) if from_nhwc else (plain, nhwc)
            tried.append(Stage(identity, [source], [target], accumulate=from_nhwc and number == 1))
        arrays = [array for copy in tried for array in copy.arrays]

        def record(ops: Self, is_fast: bool) -> None:
            ops._convert(tried, is_fast)

        return self._agree("a change of layout", (from_nhwc, dtype), arrays, record)

    def _convert(self, copies: Sequence[Stage], is_fast: bool) -> None:
        if is_fast:
            self._transpose(copies)
            return
        for copy in copies:
            source, target = copy.arrays
            self._copy(source, target, copy.accumulate)

    def _transpose(self, copies: Sequence[Stage]) -> None:
        """In one launch. They all go the same way, between the same types."""
        table, blocks = [], 0
        for copy in copies:
            source, target = copy.arrays
            from_nhwc = source.layout is Layout.CHANNELS_LAST
            images, channels, pixels = source.shape
            rows, columns = (pixels, channels) if from_nhwc else (channels, pixels)
            if 1 in (rows, columns):  # It only changes type, and a thread had better take one.
                images, rows, columns = 1, source.size, 1
            runs = ceil_div(columns, _RUN)
            threads = images * rows * runs
            places = self._resolve(source), self._resolve(target), blocks, threads, columns
            table.append([*places, copy.accumulate, *_divisors(rows, runs)])
            blocks += ceil_div(threads, BLOCK_THREADS)
        name = "from_channels_last" if from_nhwc else "to_channels_last"
        text = _source("layouts", (source if from_nhwc else target).dtype)
        address = self._program.table(np.array(table, np.int64))
        self._program.launch(text, name, blocks * BLOCK_THREADS, address, len(table), blocks)

    def _copy(self, source: Array, target: Array, accumulate: bool = False) -> None:
        stage = Stage(total, [source, target] if accumulate else [source], [target])
        loops.launch(self._program, self._resolve, stage)

    def space_to_depth(self, patches: Patches, x: Array, *, out: Array) -> None:
        """From Caffe's order to channels last."""
        self._move_patches(patches, x, out, False, self._trusts_patches(patches, out.dtype))

    def depth_to_space(self, patches: Patches, x: Array, *, out: Array, accumulate: bool) -> None:
        """The way back. An element that is in no patch gets 0."""
        self._move_patches(patches, x, out, accumulate, self._trusts_patches(patches, x.dtype))

    def _trusts_patches(self, patches: Patches, dtype: DType) -> bool:
        # Some of the image's columns are in no patch, and some rows of patches are all padding.
        rows, columns = patches.pad_height + 6, patches.pad_width + 7
        height, width = 5 * patches.patch_height - 1, (columns + 1) * patches.patch_width
        tried = patches._replace(images=3, height=height, width=width, rows=rows, columns=columns)
        x, dx = (Array(name, tried[:4], Access.READ) for name in ("x", "dx"))
        layout = ChannelsLast(tried.images, tried.depth, tried.rows * tried.columns, dtype)
        cut = layout.array("cut", Access.READ)

        def there_and_back(ops: Self, is_fast: bool) -> None:
            ops._move_patches(tried, x, cut, False, is_fast)
            ops._move_patches(tried, cut, dx, True, is_fast)

        return self._agree(
            "cutting an image into patches", (tried, dtype), [x, cut, dx], there_and_back
        )

    def _move_patches(
        self, patches: Patches, source: Array, target: Array, accumulate: bool, is_fast: bool
    ) -> None:
        from_nhwc = source.layout is Layout.CHANNELS_LAST
        cut, image = (source, target) if from_nhwc else (target, source)
        if not is_fast:
            if not accumulate:
                loops.launch(self._program, self._resolve, Stage(zero, [], [target]))
            for pixels, places in _places_in_patches(patches, image, cut):
                origin, goal = (places, pixels) if from_nhwc else (pixels, places)
                self._copy(origin, goal, accumulate)
            return
        p, lanes = patches, 16 // cut.dtype.size
        sizes = *p[1:6], p.depth // lanes, p.patch_height, p.patch_width
        geometry = [*_divisors(*sizes), p.pad_height, p.pad_width]
        text = _source("layouts", cut.dtype)
        if from_nhwc:
            arguments = geometry, image.size, cut, image, accumulate
            self._launch_source(text, "depth_to_space", image.size, *arguments)
        else:
            count = cut.size // lanes
            self._launch_source(text, "space_to_depth", count, geometry, count, image, cut)

    # Pooling and LRN.

    def _over_windows(
        self, kind: str, shape: Pooling | Lrn, *inputs: Array, **outputs: Array | None
    ) -> None:
        """Does the op of that kind, whose arrays are channels last."""
        arrays = [*inputs, *filter(None, outputs.values())]
        places = [(self._resolve(array), array.dtype) for array in arrays]
        lanes = widest_pack(inputs[0].shape[1], places)
        is_possible = isinstance(shape, Pooling) or shape.radius <= _MAX_LRN_RADIUS
        is_fast = is_possible and self._trusts_windows(kind, shape, inputs[0].dtype, lanes)
        self._run_windows(kind, shape, lanes if is_fast else 0, *inputs, **outputs)

    def _trusts_windows(self, kind: str, shape: Pooling | Lrn, dtype: DType, lanes: int) -> bool:
        """Both passes are tried together, since the gradient needs what the forward pass leaves.

        A kernel is the same for all sizes of image, so one trial on small ones serves them all.
        """
        kind, images, channels = kind.removesuffix("_grad"), 3, 5 * lanes
        pixels = out_pixels = 99
        if isinstance(shape, Pooling):
            shape = _on_small_images(shape, images * channels)
            pixels, out_pixels = shape.height * shape.width, shape.out_height * shape.out_width
        whole, pooled = (ChannelsLast(images, channels, n, dtype) for n in (pixels, out_pixels))
        x, dx = (whole.array(name, Access.READ) for name in ("x", "dx"))
        y, dy = (pooled.array(name, Access.READ) for name in ("y", "dy"))
        argmax = pooled._replace(dtype=DType.FLOAT32).array("argmax", Access.READ)
        kept = {"argmax": argmax} if kind == "max_pool" else {}

        def both_passes(ops: Self, is_fast: bool) -> None:
            ops._run_windows(kind, shape, lanes * is_fast, x, out=y, **kept)
            inputs = (x, y, dy) if kind == "lrn" else (dy, *kept.values())
            ops._run_windows(f"{kind}_grad", shape, lanes * is_fast, *inputs, out=dx)

        return self._agree(
            f"{kind} with the channels last",
            (shape, whole, lanes),
            [x, dx, y, dy, *kept.values()],
            both_passes,
        )

    def _run_windows(
        self, kind: str, shape: Pooling | Lrn, lanes: int, *inputs: Array, **outputs: Array | None
    ) -> None:
        """With no `lanes`, by the plain kernel, on copies in Caffe's order."""
        if not lanes:
            self._in_caffes_order(kind, shape, inputs, outputs)
            return
        out = outputs["out"]
        assert out
        packs, count = out.shape[1] // lanes, out.size // lanes
        if isinstance(shape, Pooling):
            names = map("_".join, product(("kernel", "stride", "pad"), ("height", "width")))
            window = {name.upper(): getattr(shape, name) for name in names}
            text = _source("pooling_channels_last", out.dtype, LANES=lanes, **window)
            sizes = _divisors(packs, shape.height, shape.width, shape.out_height, shape.out_width)
            results: list[Array | int] = [array or 0 for array in outputs.values()]
            self._launch_source(text, kind, count, sizes, count, *inputs, *results)
        else:
            text = _source("lrn_channels_last", out.dtype, LANES=lanes, RADIUS=shape.radius)
            settings: list[Argument] = [_divisors(packs), count, *map(float, shape[1:])]
            self._launch_source(text, kind, count, *settings, *inputs, out)

    def _in_caffes_order(
        self, kind: str, shape: object, inputs: Sequence[Array], outputs: dict[str, Array | None]
    ) -> None:
        written = {name: array for name, array in outputs.items() if array}
        copies = loops.plain_copies(self._program, [*inputs, *written.values()])
        for array, copy in zip(inputs, copies, strict=False):
            self._copy(array, copy)
        results = dict(zip(written, copies[len(inputs) :], strict=True))
        getattr(self, kind)(shape, *copies[: len(inputs)], **outputs | results)
        for name, array in written.items():
            self._copy(results[name], array)


def _on_small_images(p: Pooling, planes: int) -> Pooling:
    """With 5 by 6 windows. The last ones overhang the image by a pixel, or by the padding."""
    height = 4 * p.stride_height + max(1, p.kernel_height - p.pad_height - max(1, p.pad_height))
    width = 5 * p.stride_width + max(1, p.kernel_width - p.pad_width - max(1, p.pad_width))
    return replace(p, planes=planes, height=height, width=width, out_height=5, out_width=6)


def _source(name: str, dtype: DType, **macros: Any) -> str:
    return kernel_source(name, "packs", T=C_TYPES[dtype], **macros)


def _divisors(*values: int) -> list[int]:
    """The words of a `Divisor` in packs.cu, for each."""
    words = []
    for value in values:
        shift = (value - 1).bit_length()
        words += [value, (2**shift - value << 32) // value + 1, shift]
    return words


def _places_in_patches(p: Patches, image: Array, cut: Array) -> list[tuple[Array, Array]]:
    """For each place in a patch: the image's pixels that lie there, and where they go."""

    def spans(place: int, size: int, count: int, step: int, pad: int) -> tuple[slice, slice]:
        start = max(0, ceil_div(pad - place, step))
        stop = max(start, min(count, ceil_div(size + pad - place, step)))
        first = start * step + place - pad
        return slice(first, first + (stop - start) * step, step), slice(start, stop)

    sizes = p.images, p.depth, p.rows, p.columns
    patches = cut.strided(sizes, (prod(sizes[1:]), 1, p.columns * p.depth, p.depth))
    image, pairs = image.reshape(*p[:4]), []
    for number, (down, across) in enumerate(product(range(p.patch_height), range(p.patch_width))):
        ys, rows = spans(down, p.height, p.rows, p.patch_height, p.pad_height)
        xs, columns = spans(across, p.width, p.columns, p.patch_width, p.pad_width)
        channels = slice(number * p.channels, (number + 1) * p.channels)
        pairs.append((image[:, :, ys, xs], patches[:, channels, rows, columns]))
    return pairs
