"""Puts the two files in their folder, without overwriting anybody's work."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import FileError
from caffe_facade.formats.files import file_errors, read_bytes, write_bytes
from caffe_facade.util.atomic_write import copy_permissions, partial_folder, publish, sync_whole

SOURCE, WEIGHTS = "model.py", "model.safetensors"
_METADATA = {"producer": "caffe_facade"}


def check_folder(folder: Path) -> None:
    """It may be new, or lack our files, or have them just as an export left them."""
    with file_errors("write to", folder):
        if not (folder.is_dir() if os.path.lexists(folder) else folder.parent.is_dir()):
            raise FileError(
                f"Cannot write to {folder}: it must be a folder, or a new name in one that exists."
            )
        for name, is_ours in (SOURCE, _is_our_source), (WEIGHTS, _are_our_weights):
            path = folder / name
            if os.path.lexists(path) and not (path.is_file() and is_ours(path)):
                raise FileError(
                    f"{path} was not written by export_torch, or has been changed since, so it "
                    "will not be replaced. Move or delete it, or name another folder."
                )


@contextmanager
def drafted(folder: Path, source: str, weights: Mapping[str, NDArray[Any]]) -> Iterator[Path]:
    """Yields a hidden folder with the two files. They go to `folder` if the block completes."""
    from safetensors.numpy import save

    exists = os.path.isdir(folder)
    with (
        file_errors("write to", folder),
        partial_folder(folder / SOURCE if exists else folder) as draft,
    ):
        content = source.encode()
        (draft / SOURCE).write_bytes(_first_line(content) + b"\n" + content)
        arrays = {key: np.asarray(values, order="C") for key, values in weights.items()}
        (draft / WEIGHTS).write_bytes(save(arrays, _METADATA))
        yield draft
        if os.path.lexists(folder):
            check_folder(folder)  # Again, as the comparison may have taken minutes.
            _replace_files(draft, folder)
        else:
            publish(draft, folder)


def _replace_files(draft: Path, folder: Path) -> None:
    """The small file goes first, as it is easy to put back if the other cannot follow."""
    source = folder / SOURCE
    earlier = read_bytes(source) if source.exists() else None
    sync_whole(draft)
    for name in SOURCE, WEIGHTS:
        copy_permissions(folder / name, draft / name)
    try:
        for name in SOURCE, WEIGHTS:
            publish(draft / name, folder / name)
    finally:
        if (draft / WEIGHTS).exists() and not (draft / SOURCE).exists():
            if earlier is None:
                source.unlink()
            else:
                write_bytes(source, earlier)


def _first_line(content: bytes) -> bytes:
    digest = hashlib.sha256(content).hexdigest()[:16]
    return f"# From caffe-facade export_torch, which will not overwrite edits: {digest}".encode()


def _is_our_source(path: Path) -> bool:
    # A checkout on Windows changes the ends of lines, which is no edit.
    first, _, rest = read_bytes(path).replace(b"\r\n", b"\n").partition(b"\n")
    return first == _first_line(rest)


def _are_our_weights(path: Path) -> bool:
    """Weights that were saved after further training lack our metadata."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as weights:
            return bool(weights.metadata() == _METADATA)
    except SafetensorError:
        return False
