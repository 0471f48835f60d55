"""Reads the numbers in training logs, ours and BVLC Caffe's."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from caffe_facade.errors import DataError
from caffe_facade.formats.names import printable
from caffe_facade.formats.sniff import Kind, read_text_as, with_replacements

# Each C library has its own words. Microsoft's are 1.#QNAN, -1.#IND and 1.#INF, which a precision
# pads or rounds as if they were digits, and later -nan(ind).
_NOT_FINITE = r"1\.(?:#[A-Z]*\d*(?:e[-+]\d+)?|\$)|(?i:[qs]?nan[qs]?(?:\(\w*\))?|inf(?:inity)?)|∞"
_NUMBER = rf"([-+]?(?:{_NOT_FINITE}|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))"
_INFINITY = re.compile(r"[-+]?(?:inf|∞|1\.#I(?:NF|O))|\+?1\.#J", re.IGNORECASE)
_ITERATION = re.compile(
    rf"Iteration (\d+)(?: \(.*\))?, (?:(loss|lr) = {_NUMBER}|Testing net(?: \(#(\d+)\))?)"
)
# A logger may put anything before a message, but a sentence only quotes one.
_SENTENCE = re.compile(r"(?:^|\] )[A-Z][a-z]+(?: [a-z]+)+[:,]? \Z|net output #\d+: ")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_OUTPUT = r"(Train|Test) net output #(\d+): (.+?) = " + _NUMBER
# A name may hold " = 1" itself. The looser form is for a line that was cut short or run together.
_WHOLE_OUTPUT = re.compile(_OUTPUT + r"( \(\* \S+ = \S+ loss\))?\s*$")
_LOOSE_OUTPUT = re.compile(_OUTPUT + r"( \(\* )?")
_INDEXED = re.compile(r"\[\d+\]\Z")
_UNNAMED_SCORE = re.compile(rf"Test score #(\d+): {_NUMBER}")  # As logs had them until 2014.


class Quantity(NamedTuple):
    net: str  # "train", "test0", "test1"..., or "" for the solver's own numbers.
    name: str
    element: int = 0
    is_loss: bool = False

    def heading(self) -> str:
        place = f"{self.net}/" if self.net else ""
        is_numbered = self.element or _INDEXED.search(self.name)  # Or it could pass for another's.
        return place + self.name + (f"[{self.element}]" if is_numbered else "")


LOSS = Quantity("", "loss", is_loss=True)
RATE = Quantity("", "learning_rate")


@dataclass
class Run:
    """One training, with all its resumptions. Each curve maps iterations to values."""

    name: str
    curves: dict[Quantity, dict[int, float]] = field(default_factory=dict)

    def forget_after(self, iteration: int) -> None:
        for quantity, curve in list(self.curves.items()):
            self.curves[quantity] = {at: value for at, value in curve.items() if at <= iteration}
            if not self.curves[quantity]:
                del self.curves[quantity]


def read_runs(paths: Sequence[str]) -> list[Run]:
    """A run starts at iteration 0. One that starts later resumes the run before it."""
    runs: list[Run] = []
    started: Counter[str] = Counter()
    for path in paths:
        latest = None
        for iteration, quantity, value in _measurements(path):
            if not runs or (iteration == 0 and latest != 0):
                started[path] += 1
                runs.append(Run(path if started[path] == 1 else f"{path} #{started[path]}"))
            elif latest is None or iteration < latest:
                runs[-1].forget_after(iteration)  # Work since the snapshot was lost, and is redone.
            runs[-1].curves.setdefault(quantity, {})[iteration] = value
            latest = iteration
        if latest is None:
            raise DataError(
                f"{path} has no losses or test results. Training logs them to standard error, "
                "which `2> train.log` saves, when the solver sets display or test_interval."
            )
    return runs


def _measurements(path: str) -> Iterator[tuple[int, Quantity, float]]:
    text = with_replacements(read_text_as(path, Kind.LOG, DataError))
    iteration, test_net = None, "test0"
    elements: Counter[str] = Counter()
    lines = _COLOUR.sub("", text).replace("\xa0", " ").splitlines()  # As copied from a web page.
    # If every line seems to be a quotation, the words are the logger's prefix.
    search = _unquoted_iteration if any(map(_unquoted_iteration, lines)) else _ITERATION.search
    for line in lines:
        if found := search(line):
            iteration = int(found[1])
            if found[2]:
                yield iteration, LOSS if found[2] == "loss" else RATE, _number(found[3])
            else:
                test_net = f"test{found[4] or 0}"
        elif iteration is None:
            continue
        elif found := _WHOLE_OUTPUT.search(line) or _LOOSE_OUTPUT.search(line):
            phase, number, name, value, weight = found.groups()
            if number == "0":
                elements.clear()
            net = "train" if phase == "Train" else test_net
            yield iteration, Quantity(net, name, elements[name], bool(weight)), _number(value)
            elements[name] += 1
        elif found := _UNNAMED_SCORE.search(line):
            yield iteration, Quantity(test_net, f"score{found[1]}"), _number(found[2])


def _unquoted_iteration(line: str) -> re.Match[str] | None:
    found = _ITERATION.search(line)
    return found if found and not _SENTENCE.search(line[: found.start()]) else None


def _number(text: str) -> float:
    if _INFINITY.match(text):
        return -math.inf if text.startswith("-") else math.inf
    try:
        return float(text)
    except ValueError:
        return math.nan


def as_csv(runs: Sequence[Run]) -> str:
    """A row for each logged iteration of each run, with a column for each quantity."""
    quantities = [quantity for run in runs for quantity in run.curves]
    quantities.sort(key=lambda quantity: quantity.net.startswith("test") - (not quantity.net))
    text = io.StringIO()
    columns = ["run", "iteration", *dict.fromkeys(map(Quantity.heading, quantities))]
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for run in runs:
        for at in sorted({at for curve in run.curves.values() for at in curve}):
            values = {key.heading(): curve[at] for key, curve in run.curves.items() if at in curve}
            writer.writerow({"run": _as_cell(run.name), "iteration": at, **values})
    return text.getvalue()


def _as_cell(path: str) -> str:
    """A spreadsheet would take some names for formulas. Headings start with their net's."""
    return printable(f"./{path}" if path.lstrip().startswith(tuple("=+-@")) else path)
