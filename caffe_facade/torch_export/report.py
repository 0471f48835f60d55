"""What an export wrote, and how well it agrees with the net."""

from dataclasses import dataclass
from pathlib import Path

from caffe_facade.deploy.comparison import Difference, greatest, spelled
from caffe_facade.formats.names import printable


@dataclass(frozen=True)
class Report:
    """`inputs` has the stated shapes, in the order of forward's arguments.

    `differences` is empty if there was no comparison.
    """

    files: list[Path]
    inputs: dict[str, tuple[int, ...]]
    outputs: list[str]
    differences: list[Difference]

    @property
    def difference(self) -> float | None:
        """The greatest relative difference, which is NaN if any is."""
        return greatest(self.differences)

    def __str__(self) -> str:
        lines = [f"Wrote {' and '.join(map(str, self.files))}"]
        lines += [f"  input  {name}: {spelled(shape)}" for name, shape in self.inputs.items()]
        lines += [f"  output {name}" for name in self.outputs]
        if self.differences:
            lines.append("PyTorch's differences on random input, relative to the largest value:")
            lines += [f"  {difference}" for difference in self.differences]
        return "\n".join(map(printable, lines))
