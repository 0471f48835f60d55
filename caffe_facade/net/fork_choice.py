"""Decides what a type's name means, where forks of Caffe gave one name to different layers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from caffe_facade.errors import UsageError
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.names import printable, suggestion
from caffe_facade.layer_types import registry
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.proto.caffe_pb2 import NetParameter
from caffe_facade.util import glog

VARIABLE = "CAFFE_FACADE_FORK"
# Each name has its usual meaning in these, so stating one only turns the guessing off.
USUAL_FORKS = "bvlc", "ssd"
_argument: ContextVar[str | None] = ContextVar("fork", default=None)


def fork_names() -> list[str]:
    return sorted({*USUAL_FORKS, *(fork for kind in registry.built_in() for fork in kind.forks)})


def checked_fork(name: object, source: str) -> str:
    names = fork_names()
    if not isinstance(name, str) or name.strip().lower() not in names:
        hint = suggestion(str(name), names)
        raise UsageError(f"{source} is {name!r}. {hint}It must be one of: {', '.join(names)}.")
    return name.strip().lower()


@contextmanager
def fork_stated(name: str | None) -> Iterator[None]:
    """For the nets that the block builds. It overrides the variable."""
    token = _argument.set(_argument.get() if name is None else checked_fork(name, "fork"))
    try:
        yield
    finally:
        _argument.reset(token)


def stated_fork() -> str | None:
    variable = os.environ.get(VARIABLE)
    return _argument.get() or (checked_fork(variable, VARIABLE) if variable else None)


def choose_forks(definition: NetParameter, weights: Sequence[AnyPath] = ()) -> list[str]:
    """Set `fork` in each layer that has a fork's meaning. Returns the lines that it has logged."""
    stated, evidence = stated_fork(), Evidence(definition.layer, weights)
    chosen: dict[tuple[str, Guess], list[str]] = {}
    for spec in definition.layer:
        if spec.fork:
            spec.fork = checked_fork(spec.fork, f"The fork of layer {spec.name!r}")
            continue
        kind, guess = registry.layer_class(spec.type), None
        if kind and stated in kind.forks:
            guess = Guess(stated, "that fork was asked for")
        elif kind and kind.forks and stated in USUAL_FORKS:
            spec.fork = stated  # So that the layer need not warn of a doubt.
        elif kind and kind.forks:
            guess = kind.guess_fork(spec, evidence)
        if guess:
            spec.fork = guess.fork
            chosen.setdefault((spec.type, guess), []).append(spec.name)
    lines = [
        f"{type_name} ({printable(', '.join(dict.fromkeys(names)))}) has its meaning in the fork "
        f"{guess.fork!r}, as {guess.reason}."
        for (type_name, guess), names in chosen.items()
    ]
    for line in lines:
        glog.info(line)
    return lines
