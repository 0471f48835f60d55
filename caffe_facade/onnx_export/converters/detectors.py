"""The layers of detectors that cannot be exported. SSD's deploy layers are in `forks`."""

from caffe_facade.onnx_export.registry import refuses

refuses("AnnotatedData", "it reads files. Put an Input layer in its place.")
refuses("MultiBoxLoss DetectionEvaluate", "it scores a net against labels. Remove it.")
refuses("BoxAnnotatorOHEM SmoothL1LossOHEM", "it serves only to train a net. Remove it.")
refuses(
    "Proposal",
    "its overlaps count whole pixels, which ONNX's NonMaxSuppression cannot do. Export the layers "
    "before it and those after it as two nets.",
)
refuses(
    "YoloDetectionOutput Yolov3DetectionOutput",
    "its decoding and suppression have no converter. Decode its bottoms afterwards.",
)
