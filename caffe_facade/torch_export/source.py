"""Lays out the text of model.py."""

import textwrap
from collections.abc import Iterable, Iterator

from caffe_facade.deploy.comparison import spelled
from caffe_facade.torch_export import library
from caffe_facade.torch_export.folder import WEIGHTS
from caffe_facade.torch_export.syntax import INDENT, WIDTH, escaped, quoted, wrapped
from caffe_facade.torch_export.translation import Translation

_LOAD = '''\
def load(weights: str | Path = WEIGHTS) -> Net:
    """The net with its weights, on the CPU and in eval mode."""
    net = Net()
    net.load_state_dict(load_file(weights))
    return net.eval()'''
_PLACE = f'WEIGHTS = Path(__file__).absolute().with_name("{WEIGHTS}")'


def model_source(translation: Translation, origins: Iterable[str]) -> str:
    """`origins` are the names of the files that the net came from."""
    net = "\n".join(_net(translation))
    imports, helpers = library.needs_of("\n".join([_PLACE, net, _LOAD]))
    title = f"{translation.name or 'A Caffe net'} in PyTorch, from {' and '.join(origins)}."
    usage = "`load()` gives the net with its weights. Call it to get a dictionary of its outputs."
    # The lines are broken first, so that no break falls within an escape.
    opening = "\n".join(map(escaped, _broken(title)))
    head = f'"""{opening}\n\n{usage}\n"""\n\n{imports}\n\n{_PLACE}'
    return "\n\n\n".join([head, *helpers, net, _LOAD]) + "\n"


def _broken(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH - 3, expand_tabs=False, replace_whitespace=False)


def _net(translation: Translation) -> Iterator[str]:
    variables = translation.variables
    yield "class Net(nn.Module):"
    yield f"{INDENT}def __init__(self) -> None:"
    yield from _body(["super().__init__()", *translation.attributes.statements])
    yield ""
    arguments = "".join(f", {variables[name]}: Tensor" for name in translation.inputs)
    yield from wrapped(f"def forward(self{arguments}) -> dict[str, Tensor]:", 1)
    shapes = translation.inputs.items()
    notes = [f"# In Caffe, {variables[name]} was {spelled(shape)}." for name, shape in shapes]
    outputs = ", ".join(f"{quoted(name)}: {variables[name]}" for name in translation.outputs)
    yield from _body([*notes, *translation.statements, f"return {{{outputs}}}"])


def _body(statements: Iterable[str]) -> Iterator[str]:
    for statement in statements:
        yield from [INDENT * 2 + statement] if statement[0] == "#" else wrapped(statement, 2)
