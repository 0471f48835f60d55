"""How a child process hands results to the check: a line of JSON each, as soon as it has them.

What a child has found is then kept, even if it crashes or hangs afterwards.
"""

import json
import os

VARIABLE = "GPU_CHECK_RECORDS"  # Names the file.
_PATH = os.environ.get(VARIABLE, "/dev/stdout")


def emit(**record: object) -> None:
    with open(_PATH, "a") as file:
        file.write(json.dumps(record) + "\n")
