"""What an export wrote, and how well it agrees with the net."""

from dataclasses import dataclass
from pathlib import Path

from caffe_facade.deploy.comparison import Difference, Dimensions, greatest, spelled
from caffe_facade.formats.names import printable


@dataclass(frozen=True)
class Report:
    """`differences` is empty if there was no comparison."""

    files: list[Path]
    inputs: dict[str, Dimensions]
    outputs: dict[str, Dimensions]
    differences: list[Difference]

    @property
    def difference(self) -> float | None:
        """The greatest relative difference, which is NaN if any is."""
        return greatest(self.differences)

    def __str__(self) -> str:
        lines = [f"Wrote {' and '.join(map(str, self.files))}"]
        for role, blobs in ("input ", self.inputs), ("output", self.outputs):
            lines += [
                f"  {role} {printable(name)}: {spelled(sizes)}" for name, sizes in blobs.items()
            ]
        if self.differences:
            lines.append(
                "ONNX Runtime's differences on random input, relative to the largest value:"
            )
            lines += [f"  {difference}" for difference in self.differences]
        return "\n".join(lines)
