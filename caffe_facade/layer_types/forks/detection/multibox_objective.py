"""SSD's loss and its gradients for one batch, in NumPy."""

from typing import NamedTuple

import numpy as np

from caffe_facade.layer_types.forks.detection import box_geometry
from caffe_facade.layer_types.forks.detection.box_geometry import Indices
from caffe_facade.layer_types.forks.detection.matching import UNMATCHED, is_outside, match
from caffe_facade.layer_types.forks.detection.ssd_bottoms import Truth
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import MultiBoxLossParameter

_GREATEST_LOG_LOSS = -float(np.log(np.finfo(np.float32).tiny))  # As in SoftmaxWithLoss.
_LEAST_AREA = 1e-5  # Mining with suppression passes over smaller boxes.


class Term(NamedTuple):
    """One of the two sums in the loss. It depends only on some rows of its bottom."""

    total: float
    rows: tuple[Indices, ...]
    gradient: HostArray  # Of those rows.


class _Positives(NamedTuple):
    """The predictions that are matched to a box, with an entry for each in every array."""

    images: Indices
    priors: Indices
    slots: Indices  # Which of the prior's locations: the box's class, or 0 if they are shared.
    boxes: Indices


class Objective:
    def __init__(
        self,
        options: MultiBoxLossParameter,
        locations: HostArray,
        confidences: HostArray,
        priors: HostArray,
        truth: Truth,
    ) -> None:
        """The arrays are (images, priors, slots, 4), (images, priors, classes), (2, priors, 4)."""
        self._options, self._locations, self._confidences = options, locations, confidences
        # Column by column is how overlaps read the priors.
        self._priors, self._variances, self._truth = np.asfortranarray(priors[0]), priors[1], truth
        self._matches = np.full(locations.shape[:3], UNMATCHED, np.intp)
        self._overlaps = np.zeros(confidences.shape[:2], np.float32)
        self._images: list[int] = np.unique(truth.images).tolist() if priors.size else []
        for image in self._images:
            self._match(image)
        self._positives = positives = self._find_positives()
        self._labels = np.full(self._overlaps.shape, options.background_label_id, np.intp)
        labels = 1 if options.map_object_to_agnostic else truth.labels[positives.boxes]
        self._labels[positives.images, positives.priors] = labels
        self._counts = np.full(self._labels.shape, options.mining_type == options.NONE)
        if options.mining_type != options.NONE:
            self._mine()

    @property
    def positive_count(self) -> int:
        return len(self._positives.boxes)

    def location_term(self) -> Term:
        losses, gradient = self._location_losses()
        return Term(float(losses.sum(dtype=np.float64)), self._positives[:3], gradient)

    def confidence_term(self) -> Term:
        rows = np.nonzero(self._counts)
        scores, labels = self._confidences[rows], self._labels[rows]
        if self._options.conf_loss_type == self._options.LOGISTIC:
            gradient = 1 / (1 + np.exp(-scores))
        else:
            gradient = np.exp(scores - scores.max(1, keepdims=True))
            gradient /= gradient.sum(1, keepdims=True)
        gradient[np.arange(len(labels)), labels] -= 1
        return Term(float(self._class_losses(scores, labels).sum(dtype=np.float64)), rows, gradient)

    def _match(self, image: int) -> None:
        options, truth = self._options, self._truth
        own = np.flatnonzero(truth.images == image)
        groups = {0: own}
        if not (options.share_location or options.use_prior_for_matching):
            groups = {label: own[truth.labels[own] == label] for label in set(truth.labels[own])}
        for slot, boxes in groups.items():
            priors = self._priors if options.use_prior_for_matching else self._decoded(image, slot)
            found, self._overlaps[image] = match(truth.boxes[boxes], priors, options)
            matched = np.flatnonzero(found >= 0)
            found[matched] = boxes[found[matched]]
            if options.share_location:
                self._matches[image, :, 0] = found
            else:
                self._matches[image, matched, truth.labels[found[matched]]] = found[matched]

    def _find_positives(self) -> _Positives:
        images, priors, slots = np.nonzero(self._matches >= 0)
        return _Positives(images, priors, slots, self._matches[images, priors, slots])

    def _mine(self) -> None:
        """Choose the priors that count. Locations are shared here, so there is one slot."""
        options = self._options
        takes_any = options.mining_type == options.HARD_EXAMPLE
        location_losses = np.zeros_like(self._overlaps)
        if takes_any:
            location_losses[self._positives[:2]] = self._location_losses()[0].sum(1)
        for image in self._images:
            matches, counts = self._matches[image, :, 0], self._counts[image]
            losses = self._class_losses(self._confidences[image], self._labels[image])
            if takes_any:
                losses, everyone = losses + location_losses[image], np.arange(len(matches))
                counts[self._hardest(image, everyone, losses, options.sample_size)] = True
                counts &= matches >= UNMATCHED
                matches[~counts] = UNMATCHED
            else:
                counts[:] = matches >= 0
                is_far = (matches == UNMATCHED) & (self._overlaps[image] < options.neg_overlap)
                wanted = np.float32(np.count_nonzero(counts)) * np.float32(options.neg_pos_ratio)
                most = int(min(float(wanted), len(matches)))
                counts[self._hardest(image, np.flatnonzero(is_far), losses, most)] = True
        if takes_any:
            self._positives = self._find_positives()

    def _hardest(self, image: int, candidates: Indices, losses: HostArray, most: int) -> Indices:
        options, nms = self._options, self._options.nms_param
        if not (options.HasField("nms_param") and nms.nms_threshold > 0):
            if most >= len(candidates):
                return candidates
            return candidates[np.argpartition(-losses[candidates], most)[:most]]
        candidates = candidates[box_geometry.best_first(losses[candidates])]
        if nms.HasField("top_k") and nms.top_k >= 0:
            candidates = candidates[: nms.top_k]
        boxes = self._priors if options.use_prior_for_nms else self._decoded(image, 0)
        candidates = candidates[box_geometry.areas(boxes[candidates]) >= _LEAST_AREA]
        return candidates[box_geometry.suppress(boxes[candidates], nms.nms_threshold, most)]

    def _decoded(
        self, images: Indices | int, slots: Indices | int, priors: Indices | slice = slice(None)
    ) -> HostArray:
        offsets = self._locations[images, priors, slots]
        if not self._options.encode_variance_in_target:
            offsets = offsets * self._variances[priors]
        return box_geometry.decode(offsets, self._priors[priors], self._options.code_type)

    def _location_losses(self) -> tuple[HostArray, HostArray]:
        """For each coordinate of each positive, the loss and its derivative."""
        options, (images, priors, slots, boxes) = self._options, self._positives
        corners, variances = self._priors[priors], self._variances[priors]
        targets = box_geometry.encode(self._truth.boxes[boxes], corners, options.code_type)
        scales = 1 / variances if options.encode_variance_in_target else np.float32(1)
        errors = self._locations[images, priors, slots] * scales - targets / variances
        if options.bp_inside:
            if not options.use_prior_for_matching:
                corners = self._decoded(images, slots, priors)
            errors[is_outside(corners)] = 0
        slopes = errors if options.loc_loss_type == options.L2 else errors.clip(-1, 1)
        return slopes * (errors - slopes / 2), slopes * scales

    def _class_losses(self, scores: HostArray, labels: Indices) -> HostArray:
        own = np.arange(len(labels)), labels
        if self._options.conf_loss_type == self._options.LOGISTIC:
            wrongness = scores.copy()
            wrongness[own] *= -1
            softplus = np.maximum(wrongness, 0) + np.log1p(np.exp(-np.abs(wrongness)))
            return _row_sums(softplus)
        # Where this overflows, the loss is beyond its limit anyway.
        odds = _row_sums(np.exp(scores - scores[own][:, None]))
        return np.minimum(np.log(odds), _GREATEST_LOG_LOSS)


def _row_sums(values: HostArray) -> HostArray:
    """Mining needs one for every prior, and `sum` is slow on short rows."""
    sums: HostArray = np.einsum("pc->p", values)
    return sums
