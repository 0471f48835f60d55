"""Reads what compute-sanitizer prints. A finding is a headline and its indented lines:

========= Invalid __global__ write of size 4 bytes
=========     at scale+0x70 in kernel.cu:12
=========     by thread (0,0,0) in block (0,0,0)
"""

import re
from pathlib import Path
from typing import NamedTuple

PREFIX = "========= "
PRINT_LIMIT = 500  # The findings that one process may print.
_LINE = re.compile(rf"(?<!=){PREFIX}(.*\S)")  # The program's own output may come before it.
_SUMMARY = re.compile(rf"{PREFIX}ERROR SUMMARY: ([\d,]+) errors?$", re.M)
_NO_FINDING = ("COMPUTE-SANITIZER", "ERROR SUMMARY", "Variable environment")
_PLACE = re.compile(r" in (\S+):(\d+)")


class Finding(NamedTuple):
    headline: str
    details: list[str]

    @property
    def cause(self) -> str:
        """What happened and where. That is the same for every thread and address."""
        frames = [line for line in self.details if line.startswith(("at ", "Device Frame"))]
        headline = self.headline if frames else re.sub(r" of size \d+ bytes", "", self.headline)
        return re.sub(r"[+:]?0x[0-9a-f]+", "", "\n    ".join([headline, *frames]))

    @property
    def places(self) -> list[tuple[Path, int]]:
        return [(Path(file), int(line)) for file, line in _PLACE.findall(self.cause)]


def findings_in(output: str) -> list[Finding]:
    findings: list[Finding] = []
    for line in _LINE.findall(output):
        if not line.startswith(" "):
            findings.append(Finding(line, []))
        elif findings:
            findings[-1].details.append(line.strip())
    return [finding for finding in findings if not finding.headline.startswith(_NO_FINDING)]


def error_count(output: str) -> int | None:
    """From the summary, which is missing if the sanitizer did not see the program to its end."""
    summary = _SUMMARY.search(output)
    return int(summary[1].replace(",", "")) if summary else None
