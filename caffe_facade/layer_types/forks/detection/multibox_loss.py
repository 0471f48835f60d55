"""The loss with which SSD is trained."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DataError, DefinitionError
from caffe_facade.layer_types.base import Blobs, HostLayer, require_range
from caffe_facade.layer_types.forks.detection.multibox_objective import Objective
from caffe_facade.layer_types.forks.detection.ssd_bottoms import count_priors, read_truth
from caffe_facade.layer_types.losses import normalizer
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import product
from caffe_facade.ops.protocol import Device, Ops
from caffe_facade.proto.caffe_pb2 import LossParameter

_ANY_CLASS = 2**24


@register
class MultiBoxLoss(HostLayer):
    """Matches priors with true boxes, and adds a loss on their locations to one on their classes.

    Its bottoms are locations, confidences before softmax, priors and true boxes. Few predictions
    count, and which depends on the data. So the host works out the loss and its gradients, and the
    recorded backward pass only multiplies those by the loss weight.
    """

    bottom_counts = (4, 4)
    is_loss = True
    host_only_bottoms = (3,)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.multibox_loss_param
        require_range("num_classes", [options.num_classes], 1)
        self._check_classes()
        self._check_mining()
        if self.spec.loss_param.HasField("ignore_label"):
            raise DefinitionError("it has no use for loss_param.ignore_label. Remove that.")
        if not self.spec.propagate_down:
            self.spec.propagate_down.extend([True, True, False, False])
        self._slots = 1 if options.share_location else options.num_classes
        self._gradients = Tensor(), Tensor()

    def _check_classes(self) -> None:
        classes, background = self._options.num_classes, self._options.background_label_id
        if background >= classes:
            raise DefinitionError(
                f"background_label_id is {background}, but must be below num_classes, {classes}."
            )
        if self._options.map_object_to_agnostic and (classes, background) != (2, 0):
            raise DefinitionError(
                "map_object_to_agnostic needs num_classes: 2 and background_label_id: 0, but "
                f"they are {classes} and {background}."
            )

    def _check_mining(self) -> None:
        options = self._options
        mines, name = options.mining_type != options.NONE, options.MiningType.Name
        if options.HasField("do_neg_mining") and options.do_neg_mining != mines:
            raise DefinitionError(
                f"do_neg_mining contradicts mining_type, which is {name(options.mining_type)}. "
                "Give only mining_type."
            )
        if mines and not options.share_location:
            raise DefinitionError("mining needs share_location. Without it, say mining_type: NONE.")
        if not 0 <= options.neg_pos_ratio < math.inf:
            raise DefinitionError(
                f"neg_pos_ratio is {options.neg_pos_ratio:g}, but must be finite and at least 0."
            )
        if options.mining_type == options.HARD_EXAMPLE:
            require_range("sample_size", [options.sample_size], 1)
        if options.nms_param.eta != 1:
            raise DefinitionError("mining has no use for nms_param.eta. Remove that.")

    def can_force_backward(self, bottom: int) -> bool:
        return bottom < 2

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._priors = count_priors(bottoms, self._options.num_classes, 4 * self._slots)
        for gradient, bottom in zip(self._gradients, bottoms, strict=False):
            gradient.reshape(bottom.shape)
        tops[0].reshape()

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        self.reshape(bottoms, tops)
        options, images, loss = self._options, bottoms[0].shape[0], 0.0
        shapes = (images, self._priors, self._slots, 4), (images, self._priors, options.num_classes)
        with np.errstate(all="ignore"):  # Bad predictions show as a loss that is not finite.
            objective = self._objective(bottoms, shapes)
            terms = objective.location_term(), objective.confidence_term()
            divisor = self._divisor(images, objective.positive_count)
            for index, weight in enumerate([options.loc_weight / divisor, 1 / divisor]):
                term, gradient = terms[index], np.zeros(shapes[index], np.float32)
                # In this layer, a bottom that is to get no gradient also leaves the loss.
                if self.spec.propagate_down[index]:
                    loss += weight * term.total
                    gradient[term.rows] = weight * term.gradient
                if self.runs_backward and gradient.size:
                    self._gradients[index].storage.write(device, gradient)
            tops[0].values.storage.write(device, np.array([loss], np.float32))

    def _divisor(self, images: int, positives: int) -> float:
        # Given only numbers, `normalizer` returns one of them.
        sizes = images, images * self._priors, positives
        return max(cast(float, normalizer(self.spec.loss_param, LossParameter.VALID, *sizes)), 1)

    def _objective(self, bottoms: Blobs, shapes: Sequence[tuple[int, ...]]) -> Objective:
        options = self._options
        locations, confidences = (bottoms[i].values.peek().reshape(shapes[i]) for i in (0, 1))
        priors = bottoms[2].values.peek()[0].reshape(2, self._priors, 4)
        classes = _ANY_CLASS if options.map_object_to_agnostic else options.num_classes
        truth = read_truth(bottoms[3], options.background_label_id, classes, len(locations))
        if not options.use_difficult_gt:
            truth = truth.where(~truth.difficult)
        if truth.images.size and not (priors[1] > 0).all():
            raise DataError(f"a prior has the variance {priors[1].min():g}, but needs more than 0.")
        return Objective(options, locations, confidences, priors, truth)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 2, "priors")
        self.refuse_gradient(propagate_down, 3, "true boxes")
        for gradient, bottom, wanted in zip(self._gradients, bottoms, propagate_down, strict=False):
            if wanted:
                weight = tops[0].grads.read()
                ops.map(product, gradient.read(), weight, out=bottom.grads.overwrite())
