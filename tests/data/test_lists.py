import os
from pathlib import Path

import pytest

from caffe_facade.data.lists import read_file_list, read_image_list
from caffe_facade.data.windows import read_window_file
from caffe_facade.errors import DataError
from tests.support import run_python, write


def labelled(path):
    return [(entry.name, entry.label) for entry in read_image_list(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\n\n"])
def test_lists_survive_any_editor(encoding, end):
    Path("list").write_bytes(f"café 2.png 3{end}b.png\t-1{end}c.png  4.0{end}".encode(encoding))
    assert labelled("list") == [("café 2.png", 3), ("b.png", -1), ("c.png", 4)]


def test_a_label_in_exponent_form_is_taken_where_caffe_reads_it_rightly():
    assert labelled(write(f"a.png {3:.18e}")) == [("a.png", 3)]
    with pytest.raises(DataError, match="integer label"):
        read_image_list(write(f"a.png {12:.18e}"))


def test_a_missing_or_fractional_label_is_taken_with_a_warning(capsys):
    assert labelled(write("a.png 2.7\nb.png", "list")) == [("a.png", 2), ("b.png", 0)]
    assert "list:1: 'a.png 2.7' gets the label 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [("a 1\n\nb cat", "list:3: .*'cat'"), ("a 4294967296", "list:1"), (" \n", "list is empty")],
)
def test_a_bad_list_is_refused_with_its_line(text, message):
    with pytest.raises(DataError, match=message):
        read_image_list(write(text, "list"))


def test_entries_know_their_lines():
    assert [entry.line for entry in read_image_list(write("\na 1\n\n\nb 2"))] == [2, 5]
    assert read_window_file(write("\n# 0\na\n3 8 9 0\n\n# 1 b 3 8 9 0\n# 2 c 3 8 9 0")).lines == [
        2,
        6,
        7,
    ]


def test_a_line_of_hdf5_files_is_one_name_or_several():
    for name in "a", "b", "a c":
        Path(name).touch()
    assert read_file_list(write("a b\na c\nd e")) == ["a", "b", "a c", "d e"]


@pytest.mark.parametrize("gap", ["\n", " "])
def test_a_window_files_fields_may_share_lines(gap):
    fields = ["# 0", "take 2.png", "3", "8", "9", "0", "# 1", "b", "3 8 9", "1", "2 .5 -1 2 3 4"]
    found = read_window_file(write(gap.join(fields)))
    assert (found.paths, found.overlaps.tolist()) == (["take 2.png", "b"], [0.5])
    assert found.windows.tolist() == [[1, 2, -1, 2, 3, 4]]


def test_names_find_their_files_in_an_ascii_locale():
    write("", "café.png")
    Path("list").write_bytes("café.png 1".encode("utf-8-sig"))
    script = "from caffe_facade.data.lists import *; open(read_image_list('list')[0].name)"
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run_python("-c", script, env=ascii_only).returncode == 0


@pytest.mark.parametrize("name", ["input 1.png", "type A/x.png", "weights 1.png"])
def test_a_name_may_begin_as_a_prototxt_does(name):
    assert read_image_list(write(f"{name} 3")) == [(name, 3, 1)]


def test_a_missing_file_is_not_split_at_a_folder_that_exists():
    Path("my").mkdir()
    assert read_file_list(write("my data/d.h5")) == ["my data/d.h5"]
