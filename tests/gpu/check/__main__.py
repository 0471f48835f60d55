"""Run the GPU tests on real hardware, and write gpu-report.md."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests import gpusim
from tests.gpu.check.packages import ROOT, CheckError, install_missing
from tests.gpu.check.report import Report

MPI_SECONDS = 30
GRACE_SECONDS = 20  # For an interrupted pytest to write its results.


def on_simulator() -> bool:
    maps = Path("/proc/self/maps")
    return gpusim.active() or (maps.exists() and "libgpusim" in maps.read_text())


def environment_for(site: Path) -> dict[str, str]:
    def joined(*entries: object) -> str:
        return os.pathsep.join(str(entry) for entry in entries if entry)

    # PyCUDA needs an nvcc. One from NVIDIA's wheels serves if the host has no other.
    wheel_tools = [Path(entry, "nvidia", "cu13", "bin") for entry in (site, *sys.path)]
    launchers = (program.parent for program in site.glob("mpi/**/bin/mpiexec"))
    environment = os.environ | {
        "PYTHONPATH": joined(ROOT, site, os.environ.get("PYTHONPATH")),
        "PATH": joined(*launchers, os.environ.get("PATH"), *filter(Path.is_dir, wheel_tools)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CI": "1",  # Makes a skip a failure.
    }
    # Neither cuda-pathfinder nor mpi4py looks for libraries on PYTHONPATH.
    if libraries := list(site.glob("nvidia/*/lib")):
        environment["LD_LIBRARY_PATH"] = joined(os.environ.get("LD_LIBRARY_PATH"), *libraries)
    if mpi := next(site.glob("mpi/**/libmpi.so.*"), None):
        environment["MPI4PY_LIBMPI"] = str(mpi)
    return environment


def run_until(deadline: float, command: list[str], environment: dict[str, str]) -> int | None:
    """The exit status, or None if the command had to be stopped."""
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def can_start_ranks(deadline: float, environment: dict[str, str]) -> bool:
    deadline = min(deadline, time.monotonic() + MPI_SECONDS)
    return run_until(deadline, [sys.executable, "-m", "tests.gpu.check.ranks"], environment) == 0


def check(report: Report, paths: list[str], deadline: float, scratch: Path) -> None:
    added = install_missing(scratch / "site")
    environment = environment_for(scratch / "site")
    describe = [sys.executable, "-m", "tests.gpu.check.host"]
    host = subprocess.run(describe, env=environment, capture_output=True, text=True, timeout=90)
    if host.returncode:
        raise CheckError(host.stderr.strip() or f"Opening the GPU ended with {host.returncode}.")
    report.facts += [host.stdout.strip(), f"- From the wheelhouse: {', '.join(added) or 'nothing'}"]
    results = scratch / "results.xml"
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not simulator", *paths]
    pytest += ["-p", "no:cacheprovider", "-p", "xdist.plugin", "-n", "auto", "--maxprocesses=4"]
    pytest += [f"--junitxml={results}", f"--basetemp={scratch / 'tests'}"]
    if can_start_ranks(deadline, environment):
        report.facts.append("- MPI: starts ranks")
    else:
        report.facts.append("- MPI: cannot start two ranks, so tests/distributed is left out")
        pytest.append("--ignore=tests/distributed")
    status = run_until(deadline, pytest, environment)
    if results.exists():
        report.add_results(results)
    if status is None:
        raise CheckError("The time limit stopped the tests.")
    if status and not report.failures:
        raise CheckError(f"pytest ended with status {status}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.check", description=__doc__)
    parser.add_argument("paths", nargs="*", help="only these test files")
    parser.add_argument("--rehearsal", action="store_true", help="allow the simulator")
    parser.add_argument("--seconds", type=float, default=440, help="when to stop the tests")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    options = parser.parse_args()
    report, start = Report(simulated=on_simulator()), time.monotonic()
    if report.simulated and not options.rehearsal:
        sys.exit("This is the simulated GPU. To rehearse on it, run `make gpu-check REHEARSAL=1`.")
    report.facts.append(f"- Date: {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}")
    if options.paths:
        report.facts.append(f"- Only: {' '.join(options.paths)}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            check(report, options.paths, start + options.seconds, Path(scratch))
        except (CheckError, subprocess.TimeoutExpired) as error:
            report.problems.append(f"```\n{error}\n```")
    text = report.text(time.monotonic() - start)
    options.report.write_text(text)
    print(f"\n{text}\nWritten to {options.report}")
    sys.exit(0 if report.succeeded else 1)


if __name__ == "__main__":
    main()
