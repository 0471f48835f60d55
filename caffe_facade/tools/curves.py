"""Training curves as a picture or a table."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from caffe_facade.errors import UsageError
from caffe_facade.formats.files import write_bytes
from caffe_facade.formats.names import printable
from caffe_facade.tools.logs import LOSS, RATE, Quantity, Run, as_csv, read_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HEIGHTS = {"Loss": 3.2, "Accuracy": 2.8, "Other outputs": 2.4, "Learning rate": 1.4}  # Inches.
_MAX_ELEMENTS = 10  # An output with more is a feature map or the like, and not a score.
_MAX_MARKERS = 60
_WIDEST_LINEAR_RATIO = 30


@dataclass(frozen=True)
class _Line:
    panel: str
    label: str
    group: str  # Lines of one group have one colour in every panel.
    is_test: bool
    points: dict[int, float]


def plot_logs(logs: Sequence[str], outputs: Sequence[str]) -> None:
    """Write each output, as CSV or as a picture according to its extension."""
    runs = read_runs(logs)
    for output in outputs:
        kind = Path(output).suffix[1:].lower()
        write_bytes(output, as_csv(runs).encode() if kind == "csv" else _picture(runs, kind))


def _picture(runs: Sequence[Run], kind: str) -> bytes:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError(
            "A picture needs matplotlib: pip install 'caffe_facade[plot]'. A .csv file does not."
        ) from None
    lines = [line for run in runs for line in _lines(run, named=len(runs) > 1)]
    panels = [panel for panel in _HEIGHTS if any(line.panel == panel for line in lines)] or ["Loss"]
    heights = [_HEIGHTS[panel] for panel in panels]
    figure = Figure(figsize=(10, sum(heights) + 0.6), dpi=120, layout="constrained")
    if kind not in (kinds := figure.canvas.get_supported_filetypes()):
        raise UsageError(f"An output ends in one of csv, {', '.join(kinds)}, but not in {kind!r}.")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    groups = list(dict.fromkeys(line.group for line in lines))
    for panel, axes in zip(panels, grid[:, 0], strict=True):
        _draw_panel(axes, panel, [line for line in lines if line.panel == panel], groups)
    grid[-1, 0].set_xlabel("Iteration")
    grid[-1, 0].xaxis.get_major_locator().set_params(integer=True)
    grid[-1, 0].xaxis.set_major_formatter("{x:,.0f}")
    picture = io.BytesIO()
    figure.savefig(picture, format=kind)
    return picture.getvalue()


def _lines(run: Run, named: bool) -> Iterator[_Line]:
    too_long = {key[:2] for key in run.curves if key.element >= _MAX_ELEMENTS}
    train_losses = [key for key in run.curves if key.is_loss and key.net == "train"]
    one_test_net = all(key.net in ("", "train", "test0") for key in run.curves)
    # The solver's loss, which is smoothed, already shows a net's only loss.
    repeated = train_losses if len(train_losses) == 1 and LOSS in run.curves else []
    for key in sorted(run.curves, key=lambda key: key.net.replace("train", "_")):
        if key[:2] in too_long or key in repeated:
            continue
        net = "test" if key.net == "test0" and one_test_net else key.net or "train"
        group = f"{run.name}, {net}" if named else net
        label = f"{group} {key._replace(net='').heading()}"
        yield _Line(_panel(key, run.curves[key]), label, group, "test" in net, run.curves[key])


def _panel(quantity: Quantity, curve: dict[int, float]) -> str:
    if quantity.is_loss or quantity == RATE:
        return "Loss" if quantity.is_loss else "Learning rate"
    is_share = not any(value < 0 or value > 1 for value in curve.values())
    return "Accuracy" if is_share and "err" not in quantity.name.lower() else "Other outputs"


def _draw_panel(axes: Axes, title: str, lines: Sequence[_Line], groups: Sequence[str]) -> None:
    free = iter(range(len(groups), len(groups) + len(lines)))
    coloured: set[str] = set()
    handles = []
    for line in lines:
        colour = f"C{next(free) if line.group in coloured else groups.index(line.group)}"
        coloured.add(line.group)
        marked = (line.is_test and len(line.points) <= _MAX_MARKERS) or len(line.points) == 1
        handles += axes.plot(
            list(line.points),
            list(line.points.values()),
            color=colour,
            linewidth=1.8 if line.is_test else 1.1,
            marker="o" if marked else "",
            markersize=4,
        )
        if broken := [at for at, value in line.points.items() if not math.isfinite(value)]:
            axes.axvline(broken[0], color=colour, linestyle=":")
    values = [value for line in lines for value in line.points.values() if math.isfinite(value)]
    is_wide = bool(values) and 0 < min(values) * _WIDEST_LINEAR_RATIO < max(values)
    if is_wide and title != "Accuracy":
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylabel(title)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if lines and title != "Learning rate":
        # The labels go in afterwards: a leading _ would hide one, and $ would start a formula.
        blanks = [""] * len(lines)
        legend = axes.legend(
            handles, blanks, loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set(text=_legend(line), parse_math=False, usetex=False)


def _legend(line: _Line) -> str:
    return f"{printable(line.label)}: {line.points[max(line.points)]:.4g}"
