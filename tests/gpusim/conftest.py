import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.gpusim.client import own_context


@pytest.fixture
def context():
    with own_context() as handle:
        yield handle


@pytest.fixture
def deferred():
    if os.environ.get("GPUSIM_SCHEDULE") == "eager":
        pytest.skip("the eager schedule hides this fault")


@pytest.fixture
def run_python():
    """Runs a script in a new process, with the client imported and the given settings."""

    def run(script, **settings):
        return subprocess.run(
            [sys.executable, "-c", "from tests.gpusim.client import *\n" + textwrap.dedent(script)],
            cwd=Path(__file__).parents[2],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run
