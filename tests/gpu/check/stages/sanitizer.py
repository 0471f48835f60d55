"""compute-sanitizer's memcheck and initcheck over the tests of ops and layers."""

import linecache
import re
import shutil
from pathlib import Path

from tests.gpu.check.causes import excerpt
from tests.gpu.check.environment import joined
from tests.gpu.check.findings import PRINT_LIMIT, Finding, error_count, findings_in
from tests.gpu.check.jobs import Job
from tests.gpu.check.pool import Pool, run_pools
from tests.gpu.check.report import UNAVAILABLE, fenced
from tests.gpu.check.stage import Stage, program

TOOLS = ("memcheck", "initcheck")
OPS = "tests/backends", "tests/gpu/test_sweeps.py", "tests/gpu/test_channels_last.py"
LAYERS = "tests/layers"  # These get what time is left.
_PLANTED_SECONDS = 90
_FLAGS = [
    "--report-api-errors=no",  # cuda-bindings and the runtime try calls that may fail.
    "--check-exit-code=no",
    "--show-backtrace=device",
    "--strip-paths=no",
    f"--print-limit={PRINT_LIMIT}",
    "--launch-timeout=0",  # Collecting the tests may take long, and we have a time-out.
    "--max-connections=1000",  # All workers take their ports from one range.
]
_PADDING = "--padding=256"  # Or an overrun into the next allocation would pass.


def run(stage: Stage) -> None:
    section = stage.section
    sanitizer = stage.options.sanitizer
    if stage.options.rehearsal and not sanitizer:
        section.note("Sanitizer", "none. The simulator's own guards stand in for compute-sanitizer")
    elif sanitizer := sanitizer or find_sanitizer(stage.environment):
        section.note("Sanitizer", sanitizer)
    else:
        section.note("Sanitizer", "compute-sanitizer is missing, so nothing was checked")
        section.close(UNAVAILABLE)
        return
    wrappers = {tool: wrapper_for(sanitizer, tool) if sanitizer else [] for tool in TOOLS}
    trials = (
        stage.start(tool, [*wrapper, *program("planted", tool)], seconds=_PLANTED_SECONDS)
        for tool, wrapper in wrappers.items()
    )
    working = [job.name for job in stage.finished(trials) if caught(stage, job, bool(sanitizer))]
    pools = [pool_for(stage, tool, wrappers[tool]) for tool in TOOLS if tool in working]
    if pools:
        run_pools(stage, pools)
    for pool in pools if sanitizer else ():
        require_summaries(stage, pool)
    if len(working) < len(TOOLS):
        section.close(UNAVAILABLE)


def find_sanitizer(environment: dict[str, str]) -> str | None:
    nvcc = shutil.which("nvcc", path=environment["PATH"])
    toolkits = [environment.get("CUDA_HOME"), environment.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [nvcc and Path(nvcc).resolve().parent, *(t and Path(t, "bin") for t in toolkits)]
    return shutil.which("compute-sanitizer", path=joined(environment["PATH"], *folders))


def wrapper_for(sanitizer: str, tool: str) -> list[str]:
    return [sanitizer, f"--tool={tool}", *_FLAGS, *[_PADDING] * (tool == "memcheck")]


def caught(stage: Stage, trial: Job, is_sanitized: bool) -> bool:
    """Whether a tool found the planted fault. If not, its silence would mean nothing."""
    causes = (finding.cause for finding in findings_in(trial.output()))
    found = [cause for cause in causes if re.match(r"(?s)(Invalid|Uninitialized).*planted", cause)]
    title = f"{trial.name}, on a planted fault"
    if found or (not is_sanitized and trial.results.get("showed")):
        stage.section.note(title, " ".join(found[0].split()) if found else "caught")
        return True
    stage.section.note(title, "not caught, so this tool does not work here and checked nothing")
    stage.section.show(title, fenced(excerpt(trial.cause())))
    return False


def pool_for(stage: Stage, tool: str, wrapper: list[str]) -> Pool:
    def report_findings(test: str, output: str) -> None:
        for finding in {finding.cause: finding for finding in findings_in(output)}.values():
            stage.section.fail(test, with_source(finding), "\n".join(finding.details))

    options = stage.options
    tiny = [OPS[0], "--sample=3"] if options.rehearsal else None
    return Pool(
        stage,
        tool,
        options.paths or tiny or [*OPS, LAYERS],
        settings={"CAFFE_FACADE_CUDA_DEBUG": "1"},
        wrapper=wrapper,
        read_output=report_findings,
        is_optional=lambda test: not options.paths and test.startswith(LAYERS),
    )


def with_source(finding: Finding) -> str:
    """Many kernels are generated, so their line numbers mean little away from the host."""
    lines = [finding.cause]
    for path, number in dict.fromkeys(finding.places):
        if text := linecache.getline(str(path), number).strip():
            lines.append(f"{path.name}:{number}: {text}")
    return "\n".join(lines)


def require_summaries(stage: Stage, pool: Pool) -> None:
    """No finding may slip through unread, and no worker may have run unwatched."""
    for job in pool.ended:
        count = error_count(output := job.output())
        if job.succeeded and count is None:
            stage.section.fail(job.name, "The sanitizer printed no summary.", output)
        elif count and not findings_in(output):
            stage.section.fail(job.name, f"The sanitizer counted {count} errors.", output)
