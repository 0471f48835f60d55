"""Python with the wheelhouse's packages, for a host that lacks some of the project's.

python3 -m tests.gpu.check.python benchmarks/training.py --gpu
"""

import os
import sys

from tests.gpu.check.environment import environment_for
from tests.gpu.check.installation import install_missing
from tests.gpu.check.packages import WHEELHOUSE

if __name__ == "__main__":
    installation = install_missing(WHEELHOUSE, deadline=float("inf"))
    for problem in installation.problems:
        print(problem, file=sys.stderr, flush=True)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment_for(installation.site))
