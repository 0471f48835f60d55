"""Finds what matters in the text of a failure, and tells when two failures have one cause."""

import re

_EXCEPTION = re.compile(r"^(?:E +)?(?:AssertionError: )?([\w.]*(?:Error|Exception): .+)", re.M)
_INCIDENTAL = re.compile(r"0x[0-9a-f]+|/\S*/gpu-check-\S+")  # Addresses and temporary files.
# The log's routine lines, and the fault handler's list of all extension modules.
_NOISE = re.compile(r"^(?:I\d{4} \d\d:\d\d:\d\d|Extension modules: ).*\n?", re.M)
_WIDTH = 400


def key_of(cause: str) -> str:
    """Equal for failures with one cause.

    That is the last exception named, which may be a child process's. A bare assertion says too
    little, so then the whole text counts.
    """
    named = [line for line in _EXCEPTION.findall(cause) if not line.startswith("AssertionError")]
    return _INCIDENTAL.sub("", named[-1] if named else _NOISE.sub("", cause))


def excerpt(text: str, most_lines: int = 50) -> str:
    """Both ends: a traceback ends with the cause, and a crash's stacks begin with it."""
    lines = _NOISE.sub("", text).strip().splitlines()
    if (surplus := len(lines) - most_lines) > 0:
        half = most_lines // 2
        lines[half : half + surplus] = [f"[{surplus} more lines]"]
    return "\n".join(line if len(line) <= _WIDTH else f"{line[:_WIDTH]}..." for line in lines)
