"""Messages in protobuf's binary form."""

import os
from typing import TypeVar

from google.protobuf import message

from caffe_facade.errors import CaffeError
from caffe_facade.formats.files import AnyPath, read_bytes

Message = TypeVar("Message", bound=message.Message)


def read_binary_message(
    path: AnyPath, kind: type[Message], description: str, error: type[CaffeError]
) -> Message:
    try:
        return kind.FromString(read_bytes(path))
    except message.DecodeError:
        name = os.fsdecode(path)
        raise error(
            f"{name} is not {description} in binary protobuf form, or is cut short."
        ) from None
