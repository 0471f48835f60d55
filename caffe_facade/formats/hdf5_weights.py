"""Where each layer's blobs lie in an HDF5 file of weights."""

import re
from urllib.parse import quote, unquote

from caffe_facade.errors import WeightsError
from caffe_facade.formats import hdf5

# What HDF5 would drop from a path or cut it at, what could be another layer's blob, and what
# could be taken for one of our own escapes.
_UNSAFE = re.compile(r"^/|//|/\Z|(^|/)\.(/|\Z)|\0|/\d+(/|\Z)|%(2F|2E|00|25)")


def group_name(layer: str) -> str:
    """The layer's own name, or else that name percent-encoded, if HDF5 would not keep it."""
    return quote(layer, safe="").replace(".", "%2E") if _UNSAFE.search(layer) else layer


def layer_groups(file: hdf5.Group) -> list[tuple[str, hdf5.Group]]:
    """A slash in a layer's name nests its group in others, which are not layers for that."""
    if not hdf5.is_group(file.get("data")):
        raise WeightsError("it has no group named 'data', so it does not hold weights.")
    members: list[tuple[str | bytes, hdf5.Group]] = []
    file["data"].visititems(lambda *named: members.append(named))
    return [
        (_layer_name(name), group)
        for name, group in members
        if hdf5.is_group(group) and (not len(group) or hdf5.dataset_names(group))
    ]


def _layer_name(group: str | bytes) -> str:
    stored = group.decode(errors="replace") if isinstance(group, bytes) else group
    return name if group_name(name := unquote(stored)) == stored else stored
