"""Random small changes to bytes, text, protobuf messages and HDF5 files."""

import io
import re
from math import inf, nan

import h5py
import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message

SMALL = [0, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33]
LARGE = [255, 1000, 2**16, 2**30, 2**31 - 1]
INTEGERS = {
    Field.CPPTYPE_INT32: [*LARGE, -1, -1, -2, -3, -5, -(2**31)],
    Field.CPPTYPE_UINT32: [*LARGE, 2**31, 2**32 - 1],
    Field.CPPTYPE_INT64: [*LARGE, -1, -2, 2**31, 2**32, 2**63 - 1, -(2**63)],
    Field.CPPTYPE_UINT64: [*LARGE, 2**32, 2**59, 2**63, 2**64 - 1],
}
REALS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -2.5, 1e-45, 1e-20, 1e10, 3e38, -3e38, inf, -inf, nan]
# Protobuf's API refuses a string that is not UTF-8, so `serialized` puts one in this one's place.
NOT_UTF8 = "<not UTF-8>"
STRINGS = ["", " ", ".", "\0", "a\0b", "a\nb", "é", "%s{0}", "a,b", "x" * 5000, NOT_UTF8]
TOKENS = [
    *"{}[]<>:;,#\"'\\-",
    *map(str, [*SMALL, *LARGE, -1, 2**32, 2**64]),
    *["1e999", "nan", "-inf", "0x10", "010", "1.5", "1f", "9" * 5000, "true", "\u0663", "\n"],
    *['""', r'"\0"', r'"\377"', r'"\777"', r'"\x"', r'"\ud800"', r'"\N{x}"', "[a.b]"],
]


def some(random):
    """How many changes to make. Each further one makes an early refusal more likely."""
    return range(random.choice([1, 1, 1, 2, 2, 3]))


def edit_bytes(content, random):
    content = bytearray(content)
    # HDF5 and LMDB files are mostly padding.
    used = np.flatnonzero(np.frombuffer(bytes(content), np.uint8)) if any(content) else [0]
    for _ in some(random):
        at = max(0, int(used[random.randrange(len(used))]) + random.choice([-1, 0, 0, 0, 1, 3]))
        size = random.choice([1, 1, 2, 4, 8])
        old = content[at : at + size]
        match random.randrange(10):
            case 0:
                del content[at : random.choice([at + size, None])]
            case 1:
                content[at:at] = random.choice([old, random.randbytes(size)])
            case 2 | 3:
                content[at : at + size] = random.choice([b"\0", b"\x7f", b"\x80", b"\xff"]) * size
            case 4:
                content[at : at + size] = random.randbytes(size)
            case _ if old:
                content[at] ^= 1 << random.randrange(8)
    return bytes(content)


def edit_tokens(content, random):
    tokens = re.findall(rb'(?:"[^"]*"|[\w.+-]+|\S)\s*', content)
    for _ in some(random):
        at = random.randrange(len(tokens))
        alike = [token for token in tokens if _kind(token) == _kind(tokens[at])]
        odd = random.choice(TOKENS).encode() + b" "
        like = random.choice(alike)
        tokens[at] = random.choice([b"", tokens[at] * 2, odd, odd + tokens[at], like, like, like])
    return b"".join(tokens)


def _kind(token):
    return re.sub(rb"\d", b"0", re.sub(rb"[a-z]", b"a", re.sub(rb"[A-Z]", b"A", token[:1])))


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from messages_in(inner)


def edit_fields(message, random, words=()):
    """A changed copy. `words` are further values for its strings."""
    changed = type(message)()
    changed.CopyFrom(message)
    for _ in some(random):
        part = random.choice(list(messages_in(changed)))
        present = [field for field, _ in part.ListFields()]
        plain = [field for field in part.DESCRIPTOR.fields if not field.message_type]
        fields = random.choice([present, present, plain, plain, part.DESCRIPTOR.fields])
        field = random.choice(fields or part.DESCRIPTOR.fields)
        edit_field(part, field, random, [*words, *_strings_in(changed)])
    return changed


def _strings_in(message):
    for part in messages_in(message):
        for field, value in part.ListFields():
            if field.type == Field.TYPE_STRING:
                yield from [value] if isinstance(value, str) else value


def edit_field(message, field, random, words=()):
    old = getattr(message, field.name)
    if not hasattr(old, "extend"):
        if message.HasField(field.name) and random.random() < 0.15:
            message.ClearField(field.name)
        elif field.message_type:
            old.SetInParent()
            edit_field(old, random.choice(field.message_type.fields), random, words)
        else:
            setattr(message, field.name, _value(field, old, random, words))
        return
    at, choice = random.randrange(len(old) or 1), random.random()
    if old and choice < 0.25:
        del old[at : random.choice([at + 1, None])]
    elif old and choice < 0.4:
        old.append(old[at])
    elif field.message_type:
        edit_field(old.add(), random.choice(field.message_type.fields), random, words)
    elif old and choice < 0.85:
        old[at] = _value(field, old[at], random, words)
    else:
        old.extend(_value(field, None, random, words) for _ in some(random))


def _value(field, old, random, words):
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    if field.type == Field.TYPE_BOOL:
        return not old
    if field.type == Field.TYPE_BYTES:
        return random.choice([b"", b"\xff" * 600, *[edit_bytes(old or b"", random)] * 4])
    if field.type == Field.TYPE_STRING:
        return random.choice(random.choice([STRINGS, words or STRINGS, words or STRINGS]))
    if field.cpp_type in INTEGERS:
        return random.choice(random.choice([SMALL, INTEGERS[field.cpp_type]]))
    return random.choice(REALS)


def serialized(message):
    return message.SerializePartialToString().replace(NOT_UTF8.encode(), b"\xe9" * len(NOT_UTF8))


def edit_binary(message, random, words=()):
    if random.random() < 0.4:
        return edit_bytes(serialized(message), random)
    return serialized(edit_fields(message, random, words))


def edit_hdf5(content, random):
    if random.random() < 0.4:
        return edit_bytes(content, random)
    stream = io.BytesIO(content)
    with h5py.File(stream, "r+") as file:
        names = []
        file.visit(names.append)
        name = random.choice(names)
        match random.randrange(8):
            case 0:
                del file[name]
            case 1:
                file.move(name, name.encode() + random.choice([b"0", b" ", b"\xe9", b"%2F"]))
            case 2:
                file[name.encode() + random.choice([b"1", b"\xe9"])] = _member(file, name, random)
            case _:
                member = _member(file, name, random)
                del file[name]
                file[name] = member
    return stream.getvalue()


def _member(file, name, random):
    """Something to stand where `name` does."""
    old = file[name][()] if isinstance(file[name], h5py.Dataset) else None
    old = old if isinstance(old, np.ndarray) else np.ones(2)
    match random.randrange(7):
        case 0:
            links = [h5py.SoftLink(f"/{name}"), h5py.SoftLink("/nothing"), h5py.SoftLink("/")]
            return random.choice([*links, h5py.ExternalLink("nothing.h5", "/"), file["/"]])
        case 1:
            others = [file.create_group(None), np.dtype("f4"), h5py.Empty("f4")]
            return random.choice([*others, "text", np.bytes_(b"\xe9"), np.bytes_(b"a\0b"), 1, nan])
        case 2:  # No value is stored, so the file stays small.
            shape = random.choice([(2**31,), (2**20, 2**20), (2**62, 4), (2**28, *old.shape[1:])])
            return file.create_dataset(None, shape, "f4", chunks=(1,) * len(shape))
        case 3:
            shapes = [(), (0,), (*old.shape, 1), (1, *old.shape), old.shape[::-1], (1,) * 32]
            return np.resize(old, random.choice([*shapes, (len(old), 0), (old.size + 1,)]))
        case 4:
            return np.full(old.shape, random.choice([*REALS, 1e300]))
    return old.astype(random.choice(["f2", ">f8", "g", "i1", "u8", "?", "c8", "S4", "f4,i4"]))
