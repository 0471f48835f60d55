"""Tells whether a net was written for the fork of an edge detector, HED or RCF.

Those forks give other meanings to SigmoidCrossEntropyLoss and Crop, and no field says so.
"""

from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.proto.caffe_pb2 import LayerParameter

EDGE_FORKS = "hed", "rcf"
_READER = "ImageLabelmapData"


def is_crop_without_offsets(spec: LayerParameter) -> bool:
    return spec.type == "Crop" and not spec.crop_param.offset


def guess_edge_fork(evidence: Evidence) -> Guess | None:
    """All the layers of a net get the same answer."""
    if "AutoCrop" in evidence.types:
        return Guess("rcf", "the net has an AutoCrop layer")
    if _READER in evidence.types:
        # One of RCF's published nets has stock crops. HED's fork is older than dilation.
        if any(layer.convolution_param.dilation for layer in evidence.layers):
            return Guess("rcf", f"the net has an {_READER} layer and dilated convolutions")
        return Guess("hed", f"the net has an {_READER} layer")
    # A deploy net has no data layer, but its weights were saved from a net that had one.
    # Where starting weights came from does not say which loss is wanted now.
    if (
        "SigmoidCrossEntropyLoss" not in evidence.types
        and any(map(is_crop_without_offsets, evidence.layers))
        and any(layer.type == _READER for layer in evidence.saved.values())
    ):
        return Guess("hed", f"the weights hold an {_READER} layer")
    return None
