"""DeepLab's scores for a segmentation."""

from caffe_facade.blob.tensor import Tensor
from caffe_facade.formats.blobs import read_data, read_shape, write_blob
from caffe_facade.layer_types.base import Blobs, LayerMark
from caffe_facade.layer_types.classification import Metric
from caffe_facade.layer_types.losses import mean, truncates_to
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, equal, indicator, where
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import LossParameter


def _replace(label: Value, old: Value, new: Value) -> Value:
    return where(truncates_to(label, old), new, label)


def _count_pixels(label: Value, prediction: Value, number: Value) -> tuple[Value, ...]:
    """For one class: its pixels that are found, all its pixels, and those predicted to be its."""
    is_true, is_predicted = equal(label, number), equal(prediction, number) & (label >= 0.0)
    return indicator(is_true & is_predicted), indicator(is_true), indicator(is_predicted)


def _class_terms(hits: Value, true: Value, predicted: Value) -> tuple[Value, ...]:
    union = true + predicted - hits
    overlap = where(union > 0.0, mean(hits, union), 1.0)
    return hits, true, mean(hits, true), indicator(true > 0.0), overlap


def _scores(
    hits: Value, pixels: Value, recalls: Value, present: Value, overlaps: Value, classes: Value
) -> tuple[Value, ...]:
    return mean(hits, pixels), mean(recalls, present), mean(overlaps, classes)


@register
class SegAccuracy(Metric):
    """Pixel accuracy, the mean recall of the classes present, and the mean IoU of all classes.

    A class that is neither present nor predicted has an IoU of 1. Without `reset`, the scores are
    those of all batches so far.
    """

    _top_shape = 1, 1, 1, 3

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.seg_accuracy_param
        ignored = list(dict.fromkeys(options.ignore_label))
        self._prepare(1, LossParameter(ignore_label=next(iter(ignored), None)))
        self._also_ignored, self._accumulates = ignored[1:], not options.reset
        self._merged_labels, self._best, self._predictions = Tensor(), Tensor(), Tensor()
        self._counts = [Tensor((0,)) for _ in range(3)]  # What `_count_pixels` gives, by class.
        self._totals = [Tensor() for _ in range(5)]  # What `_class_terms` gives.

    @property
    def has_state(self) -> bool:
        return self._accumulates

    @property
    def needs_every_batch(self) -> bool:
        return self._accumulates

    def save_state(self, saved_state: LayerMark) -> None:
        for counts in self._counts:
            write_blob(saved_state.carried.add(), counts.peek())

    def load_state(self, saved_state: LayerMark) -> None:
        fits = list(map(read_shape, saved_state.carried)) == [c.shape for c in self._counts]
        for index, counts in enumerate(self._counts):
            counts.host()[...] = read_data(saved_state.carried[index]) if fits else 0

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        for tensor in self._merged_labels, self._best, self._predictions:
            tensor.reshape(self._labels.shape)
        for counts in self._counts:
            if counts.shape != self._class_numbers.shape:
                counts.reshape(self._class_numbers.shape)
                counts.host()[...] = 0

    def _given_labels(self, ops: Ops, bottoms: Blobs) -> Array:
        """Only one label can be ignored by the op that checks them, so the others become it."""
        labels, merged = bottoms[1].values.read().reshape(*self._labels.shape), self._merged_labels
        for other in self._also_ignored:
            ops.map(_replace, labels, other, self._ignored or 0, out=merged.overwrite())
            labels = merged.read()
        return labels

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        scores = bottoms[0].values.read().reshape(*self._sizes)
        _, labels = self._pick(ops, scores, bottoms)
        ops.top_k(scores, out=self._best.overwrite(), argmax=self._predictions.overwrite())
        counts = [c.modify() if self._accumulates else c.overwrite() for c in self._counts]
        pixels = labels, self._predictions.read(), self._class_numbers.read()
        ops.reduce(_count_pixels, *pixels, out=counts, accumulate=self._accumulates)
        totals = [total.overwrite() for total in self._totals]
        ops.reduce(_class_terms, *(c.read() for c in self._counts), out=totals)
        top = tops[0].values.overwrite().reshape(3)
        terms = (total.read() for total in self._totals)
        ops.map(_scores, *terms, self._sizes[1], out=[top[index] for index in range(3)])
