"""`python -m tests.mutation TARGET FIRST STOP DEVICE` runs trials, and keeps their files."""

import os
import sys
import tempfile

from tests.mutation import trials
from tests.mutation.targets import TARGETS

target, first, stop, device = sys.argv[1:]
os.chdir(tempfile.mkdtemp(prefix="mutants-"))
print(f"The files are in {os.getcwd()}", file=sys.stderr)
trials.run_here(TARGETS[target], range(int(first), int(stop)), sys.stdout, device)
