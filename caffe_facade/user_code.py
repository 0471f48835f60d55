"""Imports plug-ins, which are modules that register layer types, and keeps the ban on such code."""

import importlib
import os
import re
import sys
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from caffe_facade.backends.cuda.options import is_on
from caffe_facade.errors import UsageError
from caffe_facade.util import glog

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BAN_VARIABLE = "CAFFE_FACADE_PYTHON_LAYERS"
PLUGINS_VARIABLE = "CAFFE_FACADE_PLUGINS"
_ENTRY_POINTS = "caffe_facade.plugins"

registered_types: set[str] = set()  # By `register_layer`, in a plug-in or in the program itself.
plugin_being_imported: ContextVar[str] = ContextVar("plugin", default="")
_is_forbidden = False


def forbid_python_layers(forbidden: bool = True) -> None:
    """Refuse, from now on, any net with a `Python` layer or a plug-in's, and import neither.

    False lifts that, unless CAFFE_FACADE_PYTHON_LAYERS is 0. Types that the program itself adds
    with `register_layer` are its own choice, and stay allowed.
    """
    global _is_forbidden
    _is_forbidden = bool(forbidden)


def ban() -> str | None:
    """The switch that forbids Python layers, if one does."""
    if _is_forbidden:
        return "forbid_python_layers()"
    return None if is_on(BAN_VARIABLE) else f"{BAN_VARIABLE}=0 or -forbid_python_layers"


def load_plugins() -> None:
    """Import those that the variable names, and those that are installed. Repeating it is cheap."""
    listed = re.split(f"[,{os.pathsep}]", os.environ.get(PLUGINS_VARIABLE, ""))
    named = [name for part in listed if (name := part.strip())]
    if plugin_being_imported.get() or not (named or _installed()):
        return
    if switch := ban():
        names = ", ".join([*named, *(entry.module for entry in _installed())])
        glog.warn_once(names, f"Not loading the plug-ins {names}, as {switch} forbids them.")
        return
    for entry in _installed():
        try:
            _import(entry.module, folder=None)
        except Exception as error:  # Nobody asked for it in this run, so it must not end the run.
            message = f"The installed plug-in {entry.module} cannot be loaded: {error!r}"
            glog.warn_once(message, message)
    for name in named:
        _load_named(name)


@cache
def _installed() -> "list[EntryPoint]":
    from importlib.metadata import entry_points

    return list(entry_points(group=_ENTRY_POINTS))


def _load_named(name: str) -> None:
    """It is a module, perhaps in the working folder, or the path of a Python file."""
    file = Path(name).absolute() if name.endswith(".py") else None
    module = file.stem if file else name
    missing = UsageError(
        f"Cannot find the plug-in {name!r}. Give a module that is on PYTHONPATH or in the working "
        "folder, or the path of a .py file."
    )
    if module.startswith(".") or (file and not file.is_file()):
        raise missing
    try:
        found = _import(module, file.parent if file else Path.cwd())
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise missing from None
        raise  # The module is there, and this is its own failure.
    if file and not (found and os.path.exists(found) and file.samefile(found)):
        raise UsageError(
            f"The plug-in {name} has the name of another module, {found or module}. Rename it."
        )


def _import(module: str, folder: Path | None) -> str | None:
    """Returns the module's file. `folder` is searched last, and only meanwhile."""
    added = [str(folder)] if folder and str(folder) not in sys.path else []
    token = plugin_being_imported.set(module)
    sys.path += added
    try:
        return getattr(importlib.import_module(module), "__file__", None)
    finally:
        plugin_being_imported.reset(token)
        for entry in set(added) & set(sys.path):
            sys.path.remove(entry)
