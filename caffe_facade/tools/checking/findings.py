"""What a check has found, in the form that compilers use and editors read."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from caffe_facade.formats.outline import Entry
from caffe_facade.formats.unknown_fields import OWN_LAYER
from caffe_facade.proto.caffe_pb2 import LayerParameter

# It cannot run; it runs, perhaps not as meant; something could not be checked.
Severity = Literal["error", "warning", "note"]
_LAST = float("inf")
_REMEDY = OWN_LAYER.partition("{")[0]  # It is long, and once is enough.


class Findings:
    def __init__(self, model: str, outline: Entry) -> None:
        self.model, self.outline = model, outline
        # Each finding's file and line, for sorting. Both phases may find the same.
        self._places: dict[tuple[Severity, str], tuple[int, float]] = {}
        self._files = [model]

    def of_other_file(self, model: str, outline: Entry) -> "Findings":
        """For a file that this one names. What is added there is listed here too."""
        other = copy.copy(self)
        other.model, other.outline = model, outline
        self._files.append(model)
        return other

    def add(self, severity: Severity, message: str, line: int | None = None) -> None:
        place = f"{self.model}:{line}" if line else self.model
        self._places[severity, f"{place}: {message}"] = self._files.index(self.model), line or _LAST

    def add_located(self, severity: Severity, message: str) -> None:
        """For a message that names its own file."""
        self._places[severity, message] = self._files.index(self.model), _LAST

    def add_at(
        self, severity: Severity, message: str, layer: LayerParameter, path: Sequence[str] = ()
    ) -> None:
        entry = self.outline.entry_of(layer, path)
        self.add(severity, message, entry.line if entry else None)

    def count(self, severity: Severity) -> int:
        return sum(found == severity for found, _ in self._places)

    def __str__(self) -> str:
        found = sorted(self._places, key=self._places.__getitem__)
        counts = Counter(severity for severity, _ in sorted(found))
        tally = ", ".join(f"{n} {severity}{'s' * (n > 1)}" for severity, n in counts.items())
        if counts["error"]:
            verdict = "cannot run"
        else:
            verdict = "can run, as far as it could be checked" if counts["note"] else "can run"
        lines = [f"{severity}: {message}" for severity, message in found]
        for index in [index for index, line in enumerate(lines) if _REMEDY in line][1:]:
            lines[index] = lines[index].partition(_REMEDY)[0].rstrip()
        return "\n".join([*lines, f"{self.model} {verdict}{f': {tally}' if tally else ''}."])
