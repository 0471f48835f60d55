"""At a release: `python -m tests.compatibility.record NAME` adds its names, flags and files."""

import json
import shutil
import sys
import tempfile
from contextlib import chdir

import caffe_facade as caffe
from tests.compatibility import interface, stored


def record(name):
    folder = stored.RELEASES / name
    if folder.exists():
        sys.exit(f"{folder} is recorded already. Give another name.")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        listed = interface.listing()
    earlier = json.loads(interface.LISTING.read_text()) if interface.LISTING.exists() else listed
    if breaks := interface.breaks(earlier, listed):
        sys.exit("\n".join(["This would break programs written for an earlier release:", *breaks]))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        stored.write_files()
        shutil.copytree(scratch, folder)
        results = {run: stored.results(run) for run in stored.RUNS}
    (folder / "results.json").write_text(interface.as_text(results))
    interface.LISTING.write_text(interface.as_text(listed))


if __name__ == "__main__":
    record(sys.argv[1] if len(sys.argv) > 1 else caffe.__version__)
