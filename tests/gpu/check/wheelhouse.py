"""Fill wheelhouse/ for an offline GPU host that has this version of Python."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.check.packages import ROOT, WHEELHOUSE, is_nvidia_library, name_of, requirements

# A host with a scientific Python has these, and they would be most of the size.
SCIENTIFIC = {"h5py", "llvmlite", "numba", "numpy", "pillow", "scipy"}


def is_large(requirement: str) -> bool:
    return name_of(requirement) in SCIENTIFIC or is_nvidia_library(requirement)


def download(cuda: int, toolkit: str, large: bool, scratch: Path) -> list[Path]:
    subprocess.run([sys.executable, "-m", "venv", scratch / "venv"], check=True)
    python, folder = scratch / "venv/bin/python", scratch / "wheels"
    pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    headers = toolkit.replace("cublas,nvrtc,", "")  # PyCUDA builds without these large two.
    subprocess.run([*pip, "install", headers], check=True)
    builder = ROOT / "tests" / "gpusim" / "install_pycuda.py"
    subprocess.run([python, builder, "--wheel-dir", folder], check=True)
    wanted = [line for line in requirements(cuda) if large or not is_large(line)]
    wanted += [toolkit] if large else []
    folders = ["--find-links", folder, "--dest", folder]
    subprocess.run([*pip, "download", "--only-binary=:all:", *folders, *wanted], check=True)
    # Some large ones come as other packages' dependencies.
    return [w for w in folder.glob("*.whl") if large or not is_large(w.name.partition("-")[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", help="the requirement for NVIDIA's wheels")
    parser.add_argument("--cuda", type=int, choices=(12, 13), default=13, help="their release")
    parser.add_argument(
        "--large", action="store_true", help="add those, cuDNN, NCCL and the scientific packages"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            wheels = download(options.cuda, options.toolkit, options.large, Path(scratch))
        except subprocess.CalledProcessError:
            sys.exit("The wheelhouse was left as it was: see the error above.")
        WHEELHOUSE.mkdir(exist_ok=True)
        for earlier in WHEELHOUSE.glob("*.whl"):  # They may be for another Python or CUDA.
            earlier.unlink()
        size = sum(Path(shutil.move(wheel, WHEELHOUSE)).stat().st_size for wheel in wheels)
    print(f"{WHEELHOUSE} holds {len(wheels)} wheels for CUDA {options.cuda}, {size >> 20} MiB.")


if __name__ == "__main__":
    main()
