"""Lists the public names and flags, and tells whether a later listing still serves their users."""

import argparse
import ast
import importlib
import inspect
import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

import caffe_facade as caffe
from caffe_facade import cli
from tests.support import lenet_solver

LISTING = Path(__file__).with_name("interface.json")
_MODULES = (
    *("_caffe", "classifier", "coord_map", "detector", "distributed", "draw", "errors", "io"),
    *("net_spec", "onnx_export", "pycuda_util"),
)
_INTERNAL = {
    "caffe.Blob.grads",
    "caffe.Blob.values",
    "caffe.coord_map.CoordMap",
    "caffe.errors.located",
}
# pycaffe's scripts reach for these, despite the underscore.
_BORROWED = {"_backward", "_blob_names", "_forward", "_layer_names"}
_LITERALS = bool, int, float, str, tuple, type(None)
_BUILT_BY_US = {"caffe._caffe.BlobVec", "caffe.distributed.Communicator"}


def listing():
    """Writes a small solver into the working folder, to see the attributes of live objects."""
    solver = lenet_solver()
    blob = solver.net.blobs["data"]
    live = {"Solver": solver, "Net": solver.net, "Blob": blob, "Blob.data_view": blob.data_view}
    names = dict(_module_entries("caffe", caffe))
    for name in _MODULES:
        names |= _module_entries(f"caffe.{name}", importlib.import_module(f"caffe_facade.{name}"))
    for name, instance in live.items():
        names |= _member_entries(f"caffe.{name}", instance)
    names = {name: signature for name, signature in names.items() if name not in _INTERNAL}
    classes = {name: getattr(caffe, name) for name in caffe.__all__} | vars(caffe.errors)
    public = {*classes, "OSError", "RuntimeError", "ValueError"}
    bases = {
        name: [base.__name__ for base in kind.__mro__[1:] if base.__name__ in public]
        for name, kind in classes.items()
        if inspect.isclass(kind) and kind.__module__.startswith("caffe_facade")
    }
    layers = {name: [] for name in caffe.layer_type_list()}
    return {"names": names, "bases": bases, "flags": dict(_flag_entries()), "layers": layers}


def breaks(old, new):
    """What a program written against the listing `old` would miss in `new`."""
    found = []
    for section, entries in old.items():
        for name, was in entries.items():
            if name not in new[section]:
                found.append(f"{name} is gone")
            elif not _STILL_SERVES[section](was, now := new[section][name]):
                found.append(f"{name} was {was} and is {now}")
    commands = {name.split()[0] for name in old.get("flags", ())}
    for name, flag in new.get("flags", {}).items():
        if flag.get("required") and name not in old["flags"] and name.split()[0] in commands:
            found.append(f"{name} is new and required")
    return found


def as_text(listed):
    """JSON with an entry on each line, so that a diff shows what a release added."""
    sections = []
    for section, entries in listed.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
        sections.append(f'"{section}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(sections) + "\n}\n"


def _module_entries(path, module):
    for name in getattr(module, "__all__", None) or _defined_names(module):
        value, full_name = getattr(module, name), f"{path}.{name}"
        yield full_name, None if full_name in _BUILT_BY_US else _signature(value)
        # A class is listed once, under its shortest name.
        if inspect.isclass(value) and (module is caffe or name not in caffe.__all__):
            yield from _member_entries(full_name, value, own=True)


def _defined_names(module):
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        else:
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            names = [target.id for target in targets if isinstance(target, ast.Name)]
        yield from (name for name in names if not name.startswith("_"))


def _member_entries(path, owner, own=False):
    """With `own`, those that a class has from Python's own or another public one are left out."""
    bases = owner.__mro__[1:] if own else ()
    listed = [b for b in bases if b.__module__ == "builtins" or b.__name__ in caffe.__all__]
    for name in dir(owner):
        is_public = name in _BORROWED or not name.startswith("_")
        if is_public and not any(hasattr(base, name) for base in listed):
            member = inspect.getattr_static(owner, name)
            if inspect.isfunction(member):
                member = member.__get__(object())  # Binding drops `self`.
            yield f"{path}.{name}", _signature(member)


def _signature(value):
    """As source, without types, and with `...` for a default that is not a literal."""
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # An exception has none, nor has a descriptor.
        return None
    plain = []
    for parameter in parameters:
        default = parameter.default
        if default is not parameter.empty and type(default) not in _LITERALS:
            default = ...
        plain.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=...")


def _parameters(signature):
    """Each parameter's kind, place if it has one, and default."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    placed = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(placed) - len(arguments.defaults)) + arguments.defaults
    found = {}
    for place, (argument, default) in enumerate(zip(placed, defaults, strict=True)):
        name = argument.arg if argument in arguments.args else place
        found[name] = place, default and ast.unparse(default)
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[argument.arg] = None, default and ast.unparse(default)
    if arguments.vararg:
        found["*"] = len(placed), "()"
    if arguments.kwarg:
        found["**"] = None, "{}"
    return found


def _takes_the_same_calls(old, new):
    if old is None or new is None:
        return old is None
    was, now = _parameters(old), _parameters(new)
    for name, (place, default) in was.items():
        new_place, new_default = now.get(name, (None, None))
        if name not in now or place not in (None, new_place) or default not in (None, new_default):
            return False
    return all(default for name, (_, default) in now.items() if name not in was)


def _flag_entries():
    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with parse as call, suppress(SystemExit):
        cli.main([])
    (commands,) = call.call_args.args[0]._subparsers._group_actions
    for command, parser in commands.choices.items():
        yield command, {}
        places = (f"#{place}" for place in range(1, 100))
        for action in parser._actions:
            # A switch has a spelling for each way to write true and false. One stands for all.
            names = [n for n in action.option_strings if n[1] != "-" and "=" not in n]
            for name in names if action.option_strings else [next(places)]:
                if name != "-h":
                    yield f"{command} {name}", _describe_flag(action)


def _describe_flag(action):
    is_shown = action.help != argparse.SUPPRESS
    facts = {
        "required": (action.required and action.nargs not in ("*", argparse.REMAINDER)) or None,
        "nargs": action.nargs,
        "default": action.default if is_shown and not action.required else None,
        "choices": action.choices and list(action.choices),
    }
    kept = {key: value for key, value in facts.items() if value is not None}
    return json.loads(json.dumps(kept, default=str))


def _takes_the_same_words(old, new):
    return (
        new.get("required", False) <= old.get("required", False)
        and new.get("nargs") == old.get("nargs")
        and ("default" not in old or new.get("default") == old["default"])
        and ("choices" not in new or set(old.get("choices", [None])) <= set(new["choices"]))
    )


def _keeps_all(old, new):
    return set(old) <= set(new)


_STILL_SERVES = {
    "names": _takes_the_same_calls,
    "bases": _keeps_all,
    "flags": _takes_the_same_words,
    "layers": _keeps_all,
}
