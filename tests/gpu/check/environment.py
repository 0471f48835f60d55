"""The environment variables of the check's child processes."""

import os
import sys
from pathlib import Path

from tests.gpu.check.packages import ROOT

# The first would turn GPU mode into CPU mode, and the others change what the tests do or print.
_UNSET = {"CAFFE_FACADE_DEVICE", "GLOG_minloglevel", "PYTEST_ADDOPTS", "PYTEST_PLUGINS"}


def joined(*entries: object) -> str:
    return os.pathsep.join(str(entry) for entry in entries if entry)


def environment_for(site: Path) -> dict[str, str]:
    """The host's own, with the checkout and the packages in `site` put first."""
    # PyCUDA needs an nvcc. One from NVIDIA's wheels serves if the host has no other.
    wheel_tools = [Path(entry, "nvidia", "cu13", "bin") for entry in (site, *sys.path)]
    launchers = (program.parent for program in site.glob("mpi/**/bin/mpiexec"))
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET} | {
        "PYTHONPATH": joined(ROOT, site, os.environ.get("PYTHONPATH")),
        "PATH": joined(*launchers, os.environ.get("PATH"), *filter(Path.is_dir, wheel_tools)),
        "PYTHONUNBUFFERED": "1",
    }
    # Neither cuda-pathfinder nor mpi4py looks for libraries on PYTHONPATH.
    if libraries := list(site.glob("nvidia/*/lib")):
        environment["LD_LIBRARY_PATH"] = joined(os.environ.get("LD_LIBRARY_PATH"), *libraries)
    if mpi := next(site.glob("mpi/**/libmpi.so.*"), None):
        environment["MPI4PY_LIBMPI"] = str(mpi)
    return environment
