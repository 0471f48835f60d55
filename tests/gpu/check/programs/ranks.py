"""Succeeds if two ranks can be started as the tests start them, and find each other."""

import subprocess
import sys

from caffe_facade import CaffeError
from caffe_facade.distributed.launcher import mpiexec

MEET = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2"

if __name__ == "__main__":
    try:
        command = [*mpiexec(2), sys.executable, "-c", MEET]
    except CaffeError as error:
        sys.exit(str(error))
    sys.exit(subprocess.run(command, stdin=subprocess.DEVNULL).returncode)
