"""A net that classifies whole images."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from caffe_facade import io
from caffe_facade.errors import DefinitionError, ShapeError, UsageError
from caffe_facade.formats.files import AnyPath
from caffe_facade.io.transformer import transformer_for_images
from caffe_facade.net import Net
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import TEST


class Classifier(Net):
    """Resizes images to `image_dims` (by default the input's size), then crops and scores them.

    The other options are those of `io.Transformer`, which `transformer` holds.
    """

    def __init__(
        self,
        model_file: AnyPath,
        pretrained_file: AnyPath,
        image_dims: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs:
            raise DefinitionError(f"{self._graph.source} has no input. Give a deploy prototxt.")
        shape = self.blobs[self.inputs[0]].shape
        self.transformer = transformer_for_images(
            self.inputs[0],
            shape,
            mean=mean,
            input_scale=input_scale,
            raw_scale=raw_scale,
            channel_swap=channel_swap,
        )
        self.crop_dims = np.array(shape[2:])
        self.image_dims = (
            self.crop_dims if image_dims is None or not len(image_dims) else image_dims
        )

    def predict(self, inputs: Iterable[ArrayLike], oversample: bool = True) -> HostArray:
        """The net's first output for each (height, width, channels) image.

        With `oversample` it is the mean over ten crops, and otherwise the centre crop's.
        """
        name, images, scores = self.inputs[0], iter(inputs), []
        # A few at a time, so that any number fit in memory. These fill whole batches.
        while some := list(islice(images, self.blobs[name].shape[0])):
            crops = [crop for image in some for crop in self._crops(image, oversample)]
            batch = np.array([self.transformer.preprocess(name, crop) for crop in crops])
            output = self.forward_all(**{name: batch})[self.outputs[0]]
            scores.append(output.reshape(len(some), 10, -1).mean(axis=1) if oversample else output)
        if not scores:
            raise UsageError("There are no images to classify.")
        return np.concatenate(scores)

    def _crops(self, image: ArrayLike, oversample: bool) -> HostArray:
        channels = self.blobs[self.inputs[0]].shape[1]
        if np.shape(image)[2:] not in ((channels,), (1,)):
            raise ShapeError(
                f"The net takes (height, width, {channels}) images, but one is {np.shape(image)}."
            )
        resized = io.resize_image(image, self.image_dims)
        resized = np.broadcast_to(resized, (*resized.shape[:2], channels))  # It may be grey.
        crops = io.oversample([resized], self.crop_dims)
        return crops if oversample else crops[4:5]  # The fifth is the centre.
