"""Requires the other files that an HDF5 dataset keeps its values in.

The library reads a fill value, and reports nothing, where the source of a virtual dataset cannot
be opened or is too small, and where an external raw file ends early.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from caffe_facade.errors import FileError

_SPECIFIER = re.compile("%[%b]")
_DEEPEST = 16  # As for the library's links. It would follow a circle of sources until it crashed.


class _Mapping(NamedTuple):
    target: Any  # A selection of the virtual dataset.
    file_name: str
    name: str
    source: Any  # A selection of the source.


class _Axis(NamedTuple):
    number: int
    start: int
    stride: int
    block: int

    def taken_from(self, shape: tuple[int, ...]) -> int:
        blocks, rest = divmod(max(0, shape[self.number] - self.start), self.stride)
        return blocks * self.block + min(rest, self.block)


@contextmanager
def sources_open(dataset: Any) -> Iterator[None]:
    """They stay open for the read, so that the library cannot run out of descriptors in it."""
    with ExitStack() as stack:
        if dataset.is_virtual or dataset.external:
            with open(os.devnull, "rb"):  # It takes one more to see that a file is open already.
                _Sources(stack).require(dataset)
        yield


def follow(group: Any, name: str | bytes) -> Any:
    """The member of that name, or None. h5py gives None for a link that leads nowhere, too."""
    if (member := group.get(name)) is not None:
        return member
    parent, _, last = (name := os.fsencode(name)).rpartition(b"/")
    if parent and not hasattr(group := follow(group, parent), "keys"):
        return None
    if not last or not group.id.links.exists(last):
        return None
    place = group.id.links.get_val(last) if _is_symbolic(group, last) else ()
    target = " in ".join(map(os.fsdecode, place[::-1] if isinstance(place, tuple) else [place]))
    what = f"is a link to {target}, which cannot be opened" if target else "is damaged"
    raise FileError(f"{os.fsdecode(name)!r} of {group.name} {what}.")


def _is_symbolic(group: Any, name: bytes) -> bool:
    import h5py

    return bool(group.id.links.get_info(name).type != h5py.h5l.TYPE_HARD)


class _Sources:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._files: dict[Path, Any] = {}
        self._checked: set[Any] = set()

    def require(self, dataset: Any, depth: int = 0) -> None:
        if dataset.id in self._checked:
            return
        if depth > _DEEPEST:
            raise FileError(f"the sources of the dataset {dataset.name!r} lead in a circle.")
        _require_raw_files(dataset)
        for mapping in _mappings(dataset):
            for file_name, name in _source_names(dataset, mapping):
                where = f"the dataset {dataset.name!r} takes values from {name!r} in {file_name}"
                source = follow(self._open(dataset, file_name, where), name)
                if not hasattr(source, "shape"):
                    raise FileError(f"{where}, which has no such dataset.")
                if not _is_covered(dataset, mapping, source):
                    raise FileError(f"{where}, whose shape {source.shape} does not fit.")
                self.require(source, depth + 1)
        self._checked.add(dataset.id)

    def _open(self, dataset: Any, name: str, where: str) -> Any:
        import h5py

        if name == ".":
            return dataset.file
        if not (path := next(filter(os.path.isfile, _places(dataset, name)), None)):
            raise FileError(f"{where}, which is missing.")
        if path not in self._files:
            try:
                self._files[path] = self._stack.enter_context(h5py.File(path, "r"))
            except OSError as error:
                raise FileError(f"{where}, which cannot be opened: {error}") from error
        return self._files[path]


def _require_raw_files(dataset: Any) -> None:
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    left = (dataset.size or 0) * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external or ():
        if not left:
            break
        path, used = os.path.join(prefix, name), min(size, left)
        where = f"the dataset {dataset.name!r} takes values from {os.path.abspath(path)}"
        if not os.path.exists(path):
            raise FileError(f"{where}, which is missing.")
        if os.path.isfile(path) and (held := os.path.getsize(path)) < offset + used:
            raise FileError(f"{where}, which is cut short: it has {held} of {offset + used} bytes.")
        left -= used


def _mappings(dataset: Any) -> Iterator[_Mapping]:
    """As h5py's `virtual_sources`, which fails if one of them selects nothing."""
    if dataset.is_virtual:
        layout = dataset.id.get_create_plist()
        for n in range(layout.get_virtual_count()):
            target = layout.get_virtual_vspace(n)
            if _endless_axis(target) or target.get_select_npoints():
                names = layout.get_virtual_filename(n), layout.get_virtual_dsetname(n)
                yield _Mapping(target, *names, layout.get_virtual_srcspace(n))


def _places(dataset: Any, name: str) -> Iterator[Path]:
    """Where the library looks for a source file, in its order."""
    if (path := Path(name)).is_absolute():
        yield path
        path = Path(path.name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    own = Path(dataset.file.filename)
    for folder in *map(Path, filter(None, prefixes)), own.parent, Path(), own.resolve().parent:
        yield folder / path


def _source_names(dataset: Any, mapping: _Mapping) -> Iterator[tuple[str, str]]:
    """An unlimited mapping may take each block from another source, numbered by `%b`."""
    count = 1
    if (axis := _endless_axis(mapping.target)) and not _endless_axis(mapping.source):
        count = max(1, len(range(axis.start, dataset.shape[axis.number], axis.stride)))
    for block in range(count):
        yield _expand(mapping.file_name, block), _expand(mapping.name, block)


def _expand(name: str, block: int) -> str:
    return _SPECIFIER.sub(lambda found: str(block) if found[0] == "%b" else "%", name)


def _is_covered(dataset: Any, mapping: _Mapping, source: Any) -> bool:
    """Whether the source has all the elements that the dataset takes from it."""
    import h5py

    shape, target_axis = source.shape, _endless_axis(mapping.target)
    if shape is None:
        return False
    if mapping.source.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size == _block_size(mapping.target))
    if axis := _endless_axis(mapping.source):
        start, stride, count, block = mapping.source.get_regular_hyperslab()
        last = [
            a + (n - 1) * s + b - 1 for a, s, n, b in zip(start, stride, count, block, strict=True)
        ]
        last[axis.number] = -1
    else:
        last = list(mapping.source.get_select_bounds()[1])
    if len(last) != len(shape) or any(at >= n for at, n in zip(last, shape, strict=True)):
        return False
    if axis and target_axis:
        return axis.taken_from(shape) >= target_axis.taken_from(dataset.shape)
    return True


def _block_size(space: Any) -> int:
    if not (axis := _endless_axis(space)):
        return int(space.get_select_npoints())
    _, _, counts, blocks = space.get_regular_hyperslab()
    return prod(blocks) * prod(n for number, n in enumerate(counts) if number != axis.number)


def _endless_axis(space: Any) -> _Axis | None:
    """That along which a selection is unlimited."""
    from h5py import h5s

    if space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        slab = zip(*space.get_regular_hyperslab(), strict=True)
        for number, (start, stride, count, block) in enumerate(slab):
            if h5s.UNLIMITED in (count, block):
                return _Axis(number, start, max(stride, block), block)
    return None
