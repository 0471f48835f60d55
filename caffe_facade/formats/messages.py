"""Messages in protobuf's binary form."""

import io
import os
from typing import TypeVar

from google.protobuf import message

from caffe_facade.errors import CaffeError
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.sniff import Kind, identify, mismatch, read_as
from caffe_facade.formats.wire import top_level

Message = TypeVar("Message", bound=message.Message)

_MAX_BYTES = 2**31 - 1  # Both are protobuf's own limits.
_DEEPEST = 100
_KINDS = {"NetParameter": Kind.WEIGHTS, "SolverState": Kind.STATE, "BlobProto": Kind.BLOB}


def read_binary_message(
    path: AnyPath, kind: type[Message], description: str, error: type[CaffeError]
) -> Message:
    name, needed = os.fsdecode(path), _KINDS[kind.DESCRIPTOR.name]
    content = read_as(path, needed, error, _MAX_BYTES)
    try:
        return kind.FromString(content)
    except (message.DecodeError, RecursionError):  # The second, from protobuf in pure Python.
        stream = io.BytesIO(content)
    found, missing = identify(stream), top_level(stream).missing_bytes
    if found is Kind.TEXT and content.isascii() and content[:1].isalnum():
        raise error(f"{mismatch(name, found, needed)} It begins {content[:40].decode()!r}.")
    if found is needed and missing:
        raise error(
            f"{name} is {description} that is cut short: it has {len(content):,} bytes, and needs "
            f"at least {len(content) + missing:,}. Download or copy it again."
        )
    raise error(
        f"{name} is not {description} in binary protobuf form, or is cut short, damaged, or "
        f"nested more than {_DEEPEST} deep."
    )
