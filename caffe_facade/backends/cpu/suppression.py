"""Non-maximum suppression, which runs on the host whatever the net's device."""

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.kernels import suppression
from caffe_facade.backends.cpu.program import PackedWeights, ProgramBuilder, Workspace
from caffe_facade.backends.detection import Detection
from caffe_facade.backends.protocol import HostArray


def suppress(
    settings: Detection, locations: HostArray, confidences: HostArray, priors: HostArray
) -> tuple[HostArray, NDArray[np.int64]]:
    """Scores and corners as (images, classes, 5, most_kept), and how many of each are set."""
    counts = np.empty((len(locations), settings.classes), np.int64)
    kept = np.empty((*counts.shape, 5, settings.most_kept), np.float32)
    addresses = (array.ctypes.data for array in (locations, confidences, priors, kept, counts))
    program = ProgramBuilder(Workspace(), Workspace(), PackedWeights())
    kernel = suppression.suppress.address
    program.launch(kernel, counts.size, *settings, *addresses, scratch=2 * settings.priors)
    program.finish()()
    return kept, counts
