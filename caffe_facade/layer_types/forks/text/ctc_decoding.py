"""Layers that read the text off a CTC net's scores, by taking the best symbol at each step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.blob import Blob
from caffe_facade.layer_types.base import Blobs, HostLayer
from caffe_facade.layer_types.forks.text.ctc_loss import check_sequences
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.protocol import Device, HostArray, Ops

Texts = NDArray[Any]  # A row of symbols for each item, padded with -1.


def _packed(symbols: NDArray[Any], kept: NDArray[np.bool_]) -> Texts:
    order = np.argsort(~kept, axis=1, kind="stable")
    return np.take_along_axis(np.where(kept, symbols, -1), order, axis=1)


def _decode(paths: NDArray[np.intp], blank: int, merges_repeats: bool = True) -> Texts:
    kept = paths != blank
    if merges_repeats:
        kept[:, 1:] &= paths[:, 1:] != paths[:, :-1]
    return _packed(paths, kept)


def _read_labels(blob: Blob, blank: int) -> Texts:
    """A negative value ends a label, and blanks are no part of it."""
    labels = np.trunc(blob.values.peek()).reshape(blob.shape[0], prod(blob.shape[1:]))
    return _packed(labels, (labels != blank) & np.logical_and.accumulate(labels >= 0, axis=1))


def _lengths(texts: Texts) -> NDArray[np.intp]:
    return np.asarray(np.count_nonzero(texts >= 0, axis=1))


def _edit_distances(found: Texts, wanted: Texts) -> NDArray[np.intp]:
    """Levenshtein's, a row of its table at a time for all the items."""
    places = np.arange(found.shape[1] + 1)
    row = np.tile(places, (len(found), 1))
    for done, symbols in enumerate(wanted.T, 1):
        new = np.full_like(row, done)
        new[:, 1:] = np.minimum(row[:, 1:] + 1, row[:, :-1] + (found != symbols[:, None]))
        new = np.minimum.accumulate(new - places, axis=1) + places  # Insertions.
        row = np.where(symbols[:, None] >= 0, new, row)
    return row[np.arange(len(found)), _lengths(found)]


def _mean(values: NDArray[Any]) -> float:
    return float(values.sum()) / max(len(values), 1)


class _Decoder(HostLayer, ABC):
    @abstractmethod
    def _result(self, scores: HostArray, bottoms: Blobs) -> NDArray[Any]: ...

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        self.reshape(bottoms, tops)
        scores, shape = bottoms[0].values.peek(), tops[0].shape
        result = self._result(scores.reshape(scores.shape[:3]), bottoms)
        tops[0].values.storage.write_host(shape, result.astype(np.float32).reshape(shape))

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        for bottom, role in zip(range(len(bottoms)), ("scores", "labels"), strict=False):
            self.refuse_gradient(propagate_down, bottom, role)


@register
class LabelsequenceAccuracy(_Decoder):
    """The share of items whose text is their label. The scores are (items, steps, symbols)."""

    bottom_counts = (2, 2)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._blank = self.spec.labelsequence_accuracy_param.blank_label
        check_sequences(bottoms, 0, self._blank)
        tops[0].reshape()

    def _result(self, scores: HostArray, bottoms: Blobs) -> NDArray[Any]:
        texts = _decode(scores.argmax(axis=2), self._blank)
        return np.array(_mean(_edit_distances(texts, _read_labels(bottoms[1], self._blank)) == 0))


@register
class CTCGreedyDecoder(_Decoder):
    """From scores of (steps, items, symbols) to each item's text.

    Given labels too, it instead gives two accuracies: by symbols, and by whole texts.
    """

    bottom_counts = (1, 2)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        stated = self.spec.ctc_decoder_param.blank_index
        steps, items, symbols = check_sequences(bottoms, 1, max(stated, 0))
        self.blank = symbols - 1 if stated < 0 else stated
        tops[0].reshape(*((items, steps) if len(bottoms) == 1 else (1, 2)), 1, 1)

    def _result(self, scores: HostArray, bottoms: Blobs) -> NDArray[Any]:
        merges_repeats = self.spec.ctc_decoder_param.ctc_merge_repeated
        texts = _decode(scores.argmax(axis=2).T, self.blank, merges_repeats)
        if len(bottoms) == 1:
            return texts
        labels = _read_labels(bottoms[1], self.blank)
        distances = _edit_distances(texts, labels)
        longer = np.maximum(_lengths(texts), _lengths(labels)).clip(1)
        return np.array([_mean(1 - distances / longer), _mean(distances == 0)])
