"""gpu-report.md and the files beside it. Each is brought up to date whenever there is news."""

import re
import time
from collections.abc import Iterable
from pathlib import Path

from tests.gpu.check.causes import excerpt, key_of

STAGES = ("smoke", "tests", "speed", "sanitizer")
PASSED, FAILED, UNAVAILABLE, UNFINISHED = "PASSED", "FAILED", "UNAVAILABLE", "UNFINISHED"
_SIMULATED = " (SIMULATED)"
_REHEARSAL = (
    "What says SIMULATED was a rehearsal on the simulator, and says nothing about hardware."
)
_MAX_CAUSES, _MAX_NAMES = 60, 25
_LOG_BYTES, _ENTRY_CHARACTERS = 8 * 2**20, 2**17


def fenced(text: str) -> str:
    return f"````text\n{text}\n````"


def table(headings: list[str], rows: Iterable[Iterable[object]]) -> str:
    """The first column is set to the left, and the others to the right."""
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


class Report:
    """A section for the host and one for each stage. Those of earlier commands are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        earlier = path.read_text("utf-8", "replace") if path.exists() else ""
        _, *parts = re.split(r"^<!-- section: (\w+) -->\n", earlier, flags=re.M)
        self._sections = dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))

    def update(self, name: str, text: str) -> None:
        self._sections[name] = text
        sections = [
            f"<!-- section: {name} -->\n{self._sections[name]}"
            for name in ("host", *STAGES)
            if name in self._sections
        ]
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text("\n\n".join([self.summary(), *sections]) + "\n", "utf-8", "replace")
        partial.replace(self.path)  # A kill leaves either version whole.

    def summary(self) -> str:
        # A section starts with a heading such as "## smoke: PASSED (SIMULATED)".
        results = {
            name: text.partition("\n")[0].partition(": ")[2]
            for name, text in self._sections.items()
        }
        words = {result.removesuffix(_SIMULATED) for result in results.values()}
        verdict = FAILED if FAILED in words else PASSED if words == {PASSED} else "INCOMPLETE"
        simulated = any(result.endswith(_SIMULATED) for result in results.values())
        rows = [(name, results.get(name, "not run")) for name in STAGES]
        parts = [f"# GPU check: {verdict}{_SIMULATED * simulated}", *[_REHEARSAL] * simulated]
        return "\n\n".join([*parts, table(["Stage", "Result"], rows)])


class Section:
    """One stage's part of the report. Until `close`, it says that the stage is unfinished."""

    def __init__(self, report: Report, name: str, simulated: bool) -> None:
        self._report, self.name, self._simulated = report, name, simulated
        self._facts = {"Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())}
        self._failures: dict[str, tuple[str, list[str]]] = {}  # A cause, and all that it failed.
        self._blocks: dict[str, str] = {}
        self._began, self._ending = time.monotonic(), UNFINISHED
        self._log = self.file(f"{name}.log")
        self._log.write_text(f"{name}{_SIMULATED * simulated}, {self._facts['Date']}\n")
        self._save()

    @property
    def result(self) -> str:
        return FAILED if self._failures else self._ending

    def file(self, name: str) -> Path:
        return self._report.path.with_name(f"gpu-{name}")

    def note(self, name: str, value: object) -> None:
        """Add a line, or replace the one of that name."""
        self._facts[name] = str(value)
        self._save()

    def show(self, title: str, markdown: str) -> None:
        self._blocks[title] = markdown
        self._save()

    def fail(self, what: str, cause: str, output: str = "") -> None:
        """`output` is shown with the cause, but does not tell one cause from another."""
        printed = excerpt(output, 20)
        text = excerpt(cause) + (f"\n\nIt printed:\n{printed}" if printed else "")
        _, names = self._failures.setdefault(key_of(cause), (text, []))
        if what not in names:
            names.append(what)
            print(f"{self.name}: FAILED {what}", flush=True)
            self.log(f"FAILED {what}", f"{cause}\n{output}")
            self._save()

    def log(self, title: str, text: str) -> None:
        if len(text) > _ENTRY_CHARACTERS:
            half = _ENTRY_CHARACTERS // 2
            text = f"{text[:half]}\n[...]\n{text[-half:]}"
        if self._log.stat().st_size < _LOG_BYTES:
            with self._log.open("a", encoding="utf-8", errors="replace") as log:
                log.write(f"\n##### {title}\n{text.rstrip()}\n")
                if log.tell() >= _LOG_BYTES:
                    log.write("\nThe log is full.\n")

    def close(self, ending: str = PASSED) -> None:
        """The first ending stands. Any failure makes the result FAILED all the same."""
        if self._ending == UNFINISHED:
            self._ending = ending
        self._save()

    def brief(self) -> str:
        """The section without its tables and lists."""
        facts = self._facts | {"Time": f"{time.monotonic() - self._began:.0f} s"}
        if self._ending == UNFINISHED:
            facts["Unfinished"] = "the stage was killed or is still running. This is what it had"
        parts = [f"## {self.name}: {self.result}{_SIMULATED * self._simulated}"]
        parts.append("\n".join(f"- {name}: {value}" for name, value in facts.items()))
        groups = sorted(self._failures.values(), key=lambda group: -len(group[1]))
        for number, (cause, names) in enumerate(groups[:_MAX_CAUSES], 1):
            listed = [f"- `{name}`" for name in names[:_MAX_NAMES]]
            listed += [f"- and {len(names) - _MAX_NAMES} more"] * (len(names) > _MAX_NAMES)
            parts += [f"### Cause {number}: {len(names)} failed", "\n".join(listed), fenced(cause)]
        if others := groups[_MAX_CAUSES:]:
            parts.append(f"### {len(others)} more causes, in {self._log.name}")
            parts.append("\n".join(f"- `{names[0]}`" for _, names in others))
        return "\n\n".join(parts)

    def _save(self) -> None:
        blocks = [f"### {title}\n\n{markdown}" for title, markdown in self._blocks.items()]
        self._report.update(self.name, "\n\n".join([self.brief(), *blocks]))
