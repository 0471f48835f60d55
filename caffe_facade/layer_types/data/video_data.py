"""The VideoData of Temporal Segment Networks. Three other forks have other layers of that name."""

from caffe_facade.data.videos import VideoReader, VideoTransform, frame_pattern
from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Blobs, require_range
from caffe_facade.layer_types.data.prefetched import Prefetched, logged
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.registry import register
from caffe_facade.proto.caffe_pb2 import LayerParameter

_ONLY_TSNS = (
    "The only VideoData here is that of Temporal Segment Networks (yjxiong/caffe). Feed this net "
    "from an Input, HDF5Data or Python layer."
)


@register
class VideoData(Prefetched):
    """Frames from folders, as (videos, channels, height, width), and labels (videos, 1, 1, 1)."""

    top_counts = (2, 2)
    forks = ("video_caffe",)  # Its fields are among these, so only the net can tell it apart.
    obeys = frozenset(f"transform_param.{name}" for name in ("multi_scale", "fix_crop", "is_flow"))

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        if "NdConvolution" in evidence.types and not spec.video_data_param.HasField("modality"):
            return Guess("video_caffe", "it gives no modality, and the net has an NdConvolution")
        return None

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.video_data_param
        if self.spec.fork == "video_caffe":
            raise DefinitionError(
                "this is video-caffe's VideoData, whose list gives each clip's first frame, and "
                f"whose top has five axes. {_ONLY_TSNS}"
            )
        if not options.source:
            raise DefinitionError(
                "video_data_param has no source, so this may be SSD's VideoData, which reads a "
                f"camera or a video file. {_ONLY_TSNS}"
            )
        counts = options.batch_size, options.num_segments, options.new_length
        require_range("batch_size, num_segments, new_length", counts, 1)
        size = options.new_height, options.new_width
        if any(size):
            require_range("new_height, new_width", size, 1)
        tops[0].reshape(*counts, *size)  # Checks the size.
        frame_pattern(options)  # Checks it, before any file is opened.
        flow_run = options.new_length if options.length_first else 1
        transform = VideoTransform(self.spec.transform_param, self.training, flow_run)
        reader = VideoReader(options, transform, self.training)
        self.start_reading(tops, logged(reader.first_shapes()), reader)
