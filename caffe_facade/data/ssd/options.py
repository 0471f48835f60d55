"""Checks the numbers that bound the augmentation's random draws."""

import math

from google.protobuf.message import Message

from caffe_facade.errors import DefinitionError


def require_rising(options: Message, *terms: str | float) -> None:
    """Each term, a field's name or a number, must be finite and no less than the one before."""
    values = [getattr(options, term) if isinstance(term, str) else term for term in terms]
    if not all(map(math.isfinite, values)) or values != sorted(values):
        pairs = zip(terms, values, strict=True)
        found = " and ".join(f"{term} is {value:g}" for term, value in pairs if term != value)
        raise DefinitionError(f"{found}, but it needs finite {' <= '.join(map(str, terms))}.")
