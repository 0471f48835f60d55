"""Finds the helpers and the imports that a piece of code needs, without importing either."""

import ast
import functools
from importlib import resources

# The statement that binds each name, in the order in which they are written.
IMPORTS = {
    "math": "import math",
    "Iterator": "from collections.abc import",
    "Sequence": "from collections.abc import",
    "Path": "from pathlib import",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "load_file": "from safetensors.torch import",
    "Tensor": "from torch import",
    "nn": "from torch import",
    "parametrize": "from torch.nn.utils import",
}


@functools.cache
def helpers() -> dict[str, str]:
    """The source of each, by name. One comes after those that it derives from."""
    folder = resources.files("caffe_facade.torch_export") / "helpers"
    sources = {}
    for file in sorted(folder.iterdir(), key=lambda file: file.name):
        if file.name.endswith(".py"):
            text = file.read_text("utf-8")
            lines = text.split("\n")
            for node in ast.parse(text).body:
                if isinstance(node, ast.ClassDef | ast.FunctionDef):
                    sources[node.name] = "\n".join(lines[node.lineno - 1 : node.end_lineno])
    return sources


def needs_of(source: str) -> tuple[str, list[str]]:
    """The block of imports, and the helpers' sources, with all that those need in turn."""
    used, waiting = set[str](), [source]
    while waiting:
        tree = ast.parse(waiting.pop())
        new = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - used
        used |= new
        waiting += [helpers()[name] for name in new & helpers().keys()]
    return _imports(used), [text for name, text in helpers().items() if name in used]


def _imports(used: set[str]) -> str:
    names: dict[str, list[str]] = {}
    for name, statement in IMPORTS.items():
        if name in used:
            names.setdefault(statement, []).append(name)
    lines = [f"{s} {', '.join(n)}" if s.startswith("from") else s for s, n in names.items()]
    standard = [line for line in lines if "torch" not in line]
    return "\n".join([*standard, "", *lines[len(standard) :]])
