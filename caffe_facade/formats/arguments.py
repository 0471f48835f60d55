"""A definition as a script gives it: the name of a file, or a protobuf message."""

import os
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message

from caffe_facade.errors import DefinitionError, UsageError, located
from caffe_facade.formats.definitions import read_net, read_solver, upgrade_net, upgrade_solver
from caffe_facade.formats.files import AnyPath
from caffe_facade.proto.caffe_pb2 import NetParameter, SolverParameter

Definition = TypeVar("Definition", NetParameter, SolverParameter)


def given_net(argument: AnyPath | Message) -> tuple[NetParameter, str]:
    """A definition that is ours to change, and what errors should call it."""
    if not isinstance(argument, Message):
        return read_net(argument), os.fsdecode(argument)
    with located(source := "NetParameter"):
        upgrade_net(net := _copied(argument, NetParameter()))
    return net, source


def given_solver(argument: AnyPath | Message) -> tuple[SolverParameter, str]:
    """As `given_net`."""
    if not isinstance(argument, Message):
        return read_solver(argument), os.fsdecode(argument)
    with located(source := "SolverParameter"):
        upgrade_solver(solver := _copied(argument, SolverParameter()))
    return solver, source


def _copied(given: Message, copy: Definition) -> Definition:
    if isinstance(given, type(copy)):
        copy.CopyFrom(given)
    elif given.DESCRIPTOR.name != copy.DESCRIPTOR.name:
        raise UsageError(f"it needs one of those, or a file, but got a {given.DESCRIPTOR.name}.")
    else:
        # From a script's own caffe_pb2, whose fork may number its fields otherwise.
        try:
            text_format.Parse(text_format.MessageToString(given), copy)
        except text_format.ParseError as error:
            raise DefinitionError(f"it is from another fork's schema. {error}") from None
    return copy
