"""The text of gpu-report.md."""

from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

_MOST_FAILURES = 30


@dataclass
class Report:
    simulated: bool
    facts: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    passes: int = 0

    @property
    def succeeded(self) -> bool:
        return self.passes > 0 and not (self.problems or self.failures)

    def add_results(self, junit_file: Path) -> None:
        for case in ElementTree.parse(junit_file).iter("testcase"):
            faults = [child for child in case if child.tag in ("failure", "error", "skipped")]
            if faults:
                reason = faults[0].get("message", "").partition("\n")[0][:200]
                self.failures.append(f"- `{case.get('classname')}.{case.get('name')}`: {reason}")
            elif case.get("name"):  # An interrupted test leaves an entry with no name.
                self.passes += 1

    def text(self, seconds: float) -> str:
        verdict = "PASSED" if self.succeeded else "FAILED"
        lines = [f"# GPU check: {verdict}{' (SIMULATED)' if self.simulated else ''}", ""]
        if self.simulated:
            lines += ["This was a rehearsal on the simulator. It says nothing about hardware.", ""]
        lines += [*self.facts, f"- Tests: {self.passes} passed, {len(self.failures)} failed"]
        lines += [f"- Time: {seconds:.0f} s"]
        if self.problems or self.failures:
            lines += ["", "## Failures", "", *self.problems, *self.failures[:_MOST_FAILURES]]
        if len(self.failures) > _MOST_FAILURES:
            lines += [f"- and {len(self.failures) - _MOST_FAILURES} more"]
        return "\n".join(lines) + "\n"
