"""Check the GPU path on real hardware, in four stages, and write gpu-report.md."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests import gpusim
from tests.gpu.check.environment import environment_for
from tests.gpu.check.installation import install_missing
from tests.gpu.check.packages import ROOT, WHEELHOUSE
from tests.gpu.check.report import PASSED, STAGES, Report, Section
from tests.gpu.check.stage import Stage, program
from tests.gpu.check.stages import sanitizer, smoke, speed, tests

RUNNERS = dict(zip(STAGES, (smoke.run, tests.run, speed.run, sanitizer.run), strict=True))
STAGE_SECONDS = 510  # With the time to stop what is running, that is within nine minutes.
TEST_SECONDS = 240  # From cold caches, a test of several ranks compiles for minutes.
HOST_SECONDS = 240  # To install and to open the GPU. That counts towards the first stage.


def names_among(kind: str, known: tuple[str, ...]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.replace(",", " ").split() or known
        if unknown := [name for name in names if name not in known]:
            message = f"there is no {kind} {unknown[0]!r}. The {kind}s are {', '.join(known)}."
            raise argparse.ArgumentTypeError(message)
        return [name for name in known if name in names]

    return parse


def absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.check", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="*", help="only these tests, in the stages tests and sanitizer")
    add("--stage", type=names_among("stage", STAGES), help=f"some of {','.join(STAGES)}")
    add("--out", type=absolute, default=ROOT / "build/gpu-check", help="the report's folder")
    add("--report", type=absolute, help="the report's own path, in place of --out")
    add("--rehearsal", action="store_true", help="run at a tiny size on the simulator")
    add("--conformance", type=absolute, help="a folder with check.py and its cases")
    add("--nets", type=names_among("net", speed.NETS), default="", help="the nets to time")
    add("--sanitizer", help="the path of compute-sanitizer")
    add("--wheelhouse", type=absolute, default=WHEELHOUSE, help="where missing packages come from")
    add("--seconds", type=float, default=STAGE_SECONDS, help="when to stop each stage")
    add("--test-seconds", type=float, default=TEST_SECONDS, help="when to stop each test")
    options = parser.parse_args()
    options.stage = options.stage or (["tests"] if options.paths else list(STAGES))
    options.report = options.report or options.out / "gpu-report.md"
    if options.conformance and not (options.conformance / "check.py").exists():
        parser.error(f"{options.conformance} has no check.py, so it is not the conformance folder.")
    if options.sanitizer:
        if not (found := shutil.which(options.sanitizer)):
            parser.error(f"{options.sanitizer} is not a program.")
        options.sanitizer = os.path.abspath(found)
    return options


def on_simulator() -> bool:
    maps = Path("/proc/self/maps")
    return gpusim.active() or (maps.exists() and "libgpusim" in maps.read_text())


@contextmanager
def guarded(stage: Stage) -> Iterator[None]:
    """Whatever goes wrong, the report says so, and no child process is left."""
    try:
        yield
    except Exception:
        stage.section.fail("the check itself", traceback.format_exc())
    finally:
        for job in stage.jobs:
            job.kill()
    stage.section.close()
    print(f"\n{stage.section.brief()}\n", flush=True)


def prepare(stage: Stage) -> None:
    """Fill in the environment and the facts about the host, which all stages share."""
    installation = install_missing(stage.options.wheelhouse, stage.deadline)
    added = ", ".join(installation.added) or "nothing"
    stage.section.note("From the wheelhouse", added + " (installed earlier)" * installation.reused)
    for problem in installation.problems:
        stage.section.fail("installing from the wheelhouse", problem)
    stage.environment.update(environment_for(installation.site))
    job = stage.wait(stage.start("opening the GPU", program("host")))
    for record in job.records:
        if "fact" in record:
            stage.section.note(record["fact"], record["value"])
    stage.require(job)
    stage.host.update(job.results)


def check(options: argparse.Namespace, report: Report, scratch: Path) -> bool:
    """Returns whether all that this command ran has passed."""
    began, sections = time.monotonic(), []
    environment, host = {}, {}

    def new_stage(name: str, seconds: float) -> Stage:
        print(f"{name}: running", flush=True)
        sections.append(section := Section(report, name, simulated=options.rehearsal))
        return Stage(options, section, environment, host, scratch / name, began + seconds)

    with guarded(stage := new_stage("host", HOST_SECONDS)):
        prepare(stage)
    for name in options.stage:
        with guarded(stage := new_stage(name, options.seconds)):
            if "free_mib" in host:
                stage.scratch.mkdir()
                RUNNERS[name](stage)
            else:
                stage.section.fail(name, "The GPU could not be opened: see the host's section.")
        began = time.monotonic()
    return all(section.result == PASSED for section in sections)


def main() -> None:
    options = parse_options()
    if options.rehearsal and not gpusim.active():
        run = ROOT / "tests/gpusim/run"
        os.execv(run, [run, sys.executable, "-m", __package__, *sys.argv[1:]])
    if on_simulator() and not options.rehearsal:
        sys.exit("This is the simulated GPU. To rehearse on it, run `make gpu-check REHEARSAL=1`.")
    try:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        report = Report(options.report)
    except OSError as error:
        sys.exit(f"The report cannot be written: {error}")
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(f"Stopped. See {report.path} for what finished."))
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        passed = check(options, report, Path(scratch))
    print(f"{report.summary()}\n\nWritten to {report.path}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
