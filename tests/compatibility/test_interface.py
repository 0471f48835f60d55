import json

import pytest

from caffe_facade.cli import main
from tests.compatibility.interface import LISTING, breaks, listing


def test_every_released_name_and_flag_still_serves():
    assert breaks(json.loads(LISTING.read_text()), listing()) == []


@pytest.mark.parametrize(
    ("signature", "is_kept"),
    [
        ("(a, b=1, *, c=None)", True),
        ("(a=0, b=1, c=None, d=2, **more)", True),
        ("(a, b=2, *, c=None)", False),
        ("(a, b, *, c=None)", False),
        ("(a, d=0, b=1, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, /, b=1, *, c=None)", False),
        ("(x, b=1, *, c=None)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=None, d)", False),
        (None, False),
    ],
)
def test_a_signature_may_only_grow(signature, is_kept):
    found = breaks({"names": {"f": "(a, b=1, *, c=None)"}}, {"names": {"f": signature}})
    assert (found == []) == is_kept


@pytest.mark.parametrize(
    ("flags", "is_kept"),
    [
        ({"c -f": {"default": "x", "choices": ["x", "y", "z"]}, "c -g": {}}, True),
        ({"c -f": {"default": "x"}, "d -g": {"required": True}}, True),
        ({"c -f": {"default": "x"}, "c -g": {"required": True}}, False),
        ({"c -f": {"default": "x", "choices": ["x"]}}, False),
        ({"c -f": {"default": "y"}}, False),
        ({"c -f": {"default": "x", "nargs": 0}}, False),
        ({}, False),
    ],
)
def test_a_command_may_only_grow(flags, is_kept):
    old = {"flags": {"c -f": {"default": "x", "choices": ["x", "y"]}}}
    assert (breaks(old, {"flags": flags}) == []) == is_kept


def test_a_failure_exits_with_1_and_a_bad_flag_with_2():
    assert main(["train", "-solver", "missing.prototxt"]) == 1
    with pytest.raises(SystemExit) as stop:
        main(["train", "-solver", "missing.prototxt", "-unheard_of"])
    assert stop.value.code == 2
