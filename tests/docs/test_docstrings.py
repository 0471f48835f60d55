import functools
import importlib
import inspect

import pytest

import caffe_facade as caffe
from caffe_facade.blob.lists import ByName
from caffe_facade.blob.view import ArrayView
from caffe_facade.layer_types.base import Layer

MODULES = [caffe, *(importlib.import_module(f"caffe_facade.{name}") for name in (
    "_caffe", "errors", "pycuda_util", *caffe._LAZY_MODULES
))]  # fmt: skip
# No module offers these classes, but users are handed their objects.
HANDED_OUT = [ArrayView, ByName, Layer]


def is_ours(value):
    home = inspect.getmodule(value)
    return home is not None and home.__name__.split(".")[0] == "caffe_facade"


def public_names(module):
    own = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
    return [name for name in getattr(module, "__all__", own) if not name.startswith("_")]


def undocumented(name, value):
    """A method may rely on the docstring of the one that it overrides, but a class may not."""
    # A dataclass or a named tuple that has no docstring is given its signature as one.
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):
        yield name
    for member, found in inspect.getmembers_static(value) if inspect.isclass(value) else ():
        is_code = isinstance(found, property | functools.cached_property) or (
            inspect.isroutine(found) and is_ours(found)
        )
        if is_code and not member.startswith("_") and not inspect.getdoc(getattr(value, member)):
            yield f"{name}.{member}"


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_public_module_and_all_that_it_offers_have_docstrings(module):
    offered = {name: getattr(module, name) for name in public_names(module)}
    ours = [(name, value) for name, value in offered.items() if is_ours(value)]
    assert module.__doc__
    assert [name for pair in ours for name in undocumented(*pair)] == []


@pytest.mark.parametrize("kind", HANDED_OUT)
def test_objects_that_users_are_handed_have_docstrings(kind):
    assert list(undocumented(kind.__name__, kind)) == []
