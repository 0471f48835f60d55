"""What a fold wrote, and how well it agrees with the original."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from caffe_facade.deploy.comparison import Difference, greatest


@dataclass(frozen=True)
class Report:
    """`removed` names the layers that are gone, and `remarks` says what became of the unfolded.

    A remark is a layer's name and a sentence. `differences` is empty if there was no comparison.
    """

    files: list[Path]
    removed: list[str]
    remarks: list[tuple[str, str]]
    differences: list[Difference]

    @property
    def difference(self) -> float | None:
        """The greatest relative difference, which is NaN if any is."""
        return greatest(self.differences)

    def __str__(self) -> str:
        lines = [f"Wrote {' and '.join(map(str, self.files))}"]
        lines.append(f"Layers folded or removed: {len(self.removed)}")
        alike = defaultdict(list)
        for name, remark in self.remarks:
            alike[remark].append(repr(name))
        lines += [f"  {', '.join(names)}: {remark}." for remark, names in alike.items()]
        if self.differences:
            lines.append("Differences on random input, relative to the largest value:")
            lines += [f"  {difference}" for difference in self.differences]
        return "\n".join(lines)
