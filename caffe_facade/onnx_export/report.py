"""What an export wrote, and how well it agrees with the net."""

import math
from dataclasses import dataclass
from pathlib import Path

Dimensions = tuple[int | str, ...]  # A name, or "?", for each axis that varies.


@dataclass(frozen=True)
class Difference:
    """The greatest difference in one blob, also as a share of the blob's largest magnitude.

    Both are NaN if neither side has a finite value to compare.
    """

    blob: str
    input_shapes: tuple[tuple[int, ...], ...]
    absolute: float
    relative: float

    def __str__(self) -> str:
        shapes = ", ".join(map(_spelled, self.input_shapes)) or "nothing"
        if math.isnan(self.relative):
            return f"{self.blob} from {shapes}: not compared, as neither side has a finite value"
        return f"{self.blob} from {shapes}: {self.relative:.1e} ({self.absolute:.1e} absolute)"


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
        shares = [difference.relative for difference in self.differences]
        return math.nan if any(map(math.isnan, shares)) else max(shares, default=None)

    def __str__(self) -> str:
        lines = [f"Wrote {' and '.join(map(str, self.files))}"]
        for role, blobs in ("input ", self.inputs), ("output", self.outputs):
            lines += [f"  {role} {name}: {_spelled(sizes)}" for name, sizes in blobs.items()]
        if self.differences:
            lines.append(
                "ONNX Runtime's differences on random input, relative to the largest value:"
            )
            lines += [f"  {difference}" for difference in self.differences]
        return "\n".join(lines)


def _spelled(sizes: Dimensions) -> str:
    return " x ".join(map(str, sizes)) or "scalar"
