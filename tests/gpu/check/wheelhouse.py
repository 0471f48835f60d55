"""Fill wheelhouse/ for an offline GPU host that has this version of Python."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.check.packages import (
    OPTIONAL_LIBRARIES,
    ROOT,
    WHEELHOUSE,
    library_requirements,
    name_of,
    requirements,
)

# A host with a scientific Python has these, and they are most of the size.
LARGE = {"numba", "numpy", "scipy"}


def fill(toolkit: str, large: bool, scratch: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", scratch], check=True)
    python = scratch / "bin" / "python"
    pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    headers = toolkit.replace("cublas,nvrtc,", "")  # PyCUDA builds without these large two.
    subprocess.run([*pip, "install", headers], check=True)
    builder = ROOT / "tests" / "gpusim" / "install_pycuda.py"
    subprocess.run([python, builder, "--wheel-dir", WHEELHOUSE], check=True)
    wanted = [line for line in requirements() if large or name_of(line) not in LARGE]
    if large:
        wanted += [toolkit, *(line for x in OPTIONAL_LIBRARIES for line in library_requirements(x))]
    folders = ["--find-links", WHEELHOUSE, "--dest", WHEELHOUSE]
    subprocess.run([*pip, "download", "--only-binary=:all:", *folders, *wanted], check=True)
    for wheel in WHEELHOUSE.glob("*.whl"):
        if not large and wheel.name.partition("-")[0] in LARGE:
            wheel.unlink()  # Came as another package's dependency.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", help="the requirement for NVIDIA's wheels")
    parser.add_argument(
        "--large", action="store_true", help="add those, cuDNN, NCCL, NumPy, SciPy and Numba"
    )
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            fill(options.toolkit, options.large, Path(scratch))
    except subprocess.CalledProcessError:
        sys.exit("The wheelhouse is incomplete: see the error above.")
    sizes = [wheel.stat().st_size for wheel in WHEELHOUSE.glob("*.whl")]
    print(f"{WHEELHOUSE} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
