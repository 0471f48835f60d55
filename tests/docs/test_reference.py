"""The pages name all that the product has, and their command lines fit it."""

import configparser
import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import pytest

import caffe_facade as caffe
from caffe_facade import cli
from caffe_facade.distributed.comm.mpi import LAUNCHER_PIPE
from tests.docs.pages import PAGES, blocks, text_of
from tests.support import ROOT

_MODULES = {
    name: importlib.import_module(f"{cli.__name__}.{name}")
    for _, name, _ in pkgutil.iter_modules(cli.__path__)
}
COMMANDS = {name: module for name, module in _MODULES.items() if hasattr(module, "add_flags")}
COMMON_FLAGS = "fork", "plugin", "forbid_python_layers"
MANUAL = "\n".join(map(text_of, PAGES))


def command_lines():
    """The words of each line in a `sh` block, and after each prompt in a `console` block."""
    typed = [line for block in blocks("console") for line in re.findall(r"^\$ (.*)", block.text)]
    for block in blocks("sh"):
        typed += block.text.replace("\\\n", " ").splitlines()
    return [shlex.split(re.sub(r" \d?> \S+", "", line), comments=True) for line in typed]


def arguments_of(*programs):
    found = [
        words[index + 1 :]
        for words in command_lines()
        for index, word in enumerate(words)
        if word in programs
    ]
    assert found
    return found


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?([a-z]\w+)", text))


@pytest.mark.parametrize("arguments", arguments_of("caffe-facade", "caffe"), ids=" ".join)
def test_the_command_takes_each_line_that_the_pages_show(arguments, monkeypatch):
    reached = []
    monkeypatch.setattr(COMMANDS[arguments[0]], "run", reached.append)
    assert cli.main(arguments) == 0
    assert len(reached) == 1


def test_the_scripts_that_command_lines_name_exist():
    words = {word for line in command_lines() for word in line}
    paths = {word for word in words if word.startswith(("benchmarks/", "models/", "tests/"))}
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_make_targets_that_the_pages_name_exist():
    named = {word for line in re.findall(r"`make ([a-z -]+)", MANUAL) for word in line.split()}
    named |= {arguments[0] for arguments in arguments_of("make")}
    assert named - set(re.findall(r"[\w-]+(?=[\w -]*:)", text_of("Makefile"))) == set()


def test_the_extras_that_the_pages_name_exist():
    setup = configparser.ConfigParser()
    setup.read_string(text_of("setup.cfg"))
    named = ",".join(re.findall(r"""(?:caffe_facade|["']\.)\[([\w,]+)\]""", MANUAL)).split(",")
    assert set(named) - set(setup["options.extras_require"]) == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_flags_are_in_its_row_or_on_a_page_that_the_row_leads_to(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    flags = set(re.findall(r"^  -(\w+)", capsys.readouterr().out, re.MULTILINE))
    rows = [line.split("|")[1:-1] for line in text_of("docs/cli.md").splitlines()]
    ((_, purpose, listed),) = [
        row for row in rows if len(row) == 3 and re.search(rf"`{command}\b", row[0])
    ]
    pages = [text_of(Path("docs", name)) for name in re.findall(r"\((\S+\.md)", purpose + listed)]
    assert flags_in(listed) <= flags | {f"no{flag}" for flag in flags}
    named = flags_in(" ".join([listed, *pages])) | {"h", "version", *COMMON_FLAGS}
    assert [flag for flag in flags if not {flag, f"no{flag}"} & named] == []


def test_the_command_lines_page_has_every_variable_and_no_page_has_another():
    def variables(text):
        return set(re.findall(r"\bCAFFE_FACADE_[A-Z_]*[A-Z]\b", text))

    source = "".join(path.read_text("utf-8") for path in (ROOT / "caffe_facade").rglob("*.py"))
    read = variables(source) - {LAUNCHER_PIPE} | {
        "CAFFE_FACADE_CACHE_CPU",
        "CAFFE_FACADE_CACHE_CUDA",
    }
    assert variables(text_of("docs/cli.md")) == read == variables(MANUAL)


def test_the_pages_have_one_row_for_each_registered_type():
    page = re.sub(r"## Limits and bad indices.*?\n## ", "", text_of("docs/layers.md"), flags=re.S)
    for topic in "ssd", "detection", "segmentation", "faces", "text", "video":
        page += text_of(f"docs/{topic}.md").split("\n## Layers\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| `([A-Z]\w+)` \|", page, re.MULTILINE)
    assert sorted(rows) == caffe.layer_type_list()


def test_the_python_page_has_one_row_for_each_error():
    rows = re.findall(r"^\| `(\w+Error)` \| `(\w+)` \|", text_of("docs/python.md"), re.MULTILINE)
    public = [getattr(caffe.errors, name) for name in dir(caffe.errors) if name.endswith("Error")]
    errors = [kind for kind in public if caffe.CaffeError in kind.__bases__]
    assert sorted(rows) == [(kind.__name__, kind.__bases__[1].__name__) for kind in errors]
