"""The tests marked `gpu`, and the conformance cases."""

from tests.gpu.check.causes import excerpt
from tests.gpu.check.packages import ROOT
from tests.gpu.check.pool import Pool, run_pools
from tests.gpu.check.report import fenced
from tests.gpu.check.stage import Stage, program

_MPI_SECONDS = 45
_CONFORMANCE = ROOT / "tests/gpu/check/programs/conformance.py"


def run(stage: Stage) -> None:
    options, section = stage.options, stage.section
    arguments = list(options.paths)
    if options.paths:
        section.note("Only", " ".join(options.paths))
    elif options.rehearsal:
        section.note("Only", "the first test of each file")
        arguments.append("--sample=1")
    ranks = stage.wait(stage.start("MPI", program("ranks"), seconds=_MPI_SECONDS))
    if ranks.succeeded:
        section.note("MPI", "starts ranks")
    else:
        section.note("MPI", "cannot start two ranks, so tests/distributed is left out")
        section.show("Why MPI cannot start", fenced(excerpt(ranks.cause())))
        arguments.append("--ignore=tests/distributed")
    pools = [Pool(stage, "tests", arguments)]
    if options.conformance:
        cases = [_CONFORMANCE, *["--sample=16"] * options.rehearsal]
        pools.append(Pool(stage, "conformance", cases, {"CONFORMANCE": str(options.conformance)}))
    else:
        section.note("conformance", "left out, as CONFORMANCE names no copy of the cases")
    run_pools(stage, pools)
