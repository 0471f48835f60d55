"""Which fork of Caffe a layer type or a field probably comes from, and which do not matter."""

# A bare name is a layer type, and stands for its `_param` field too. Other fields follow the name
# of their message. Names that unrelated forks each made up, such as L1Loss, FocalLoss or
# Data.shuffle, point to none of them, and are left out.
_NAMES = {
    "the SSD fork (weiliu89/caffe)": """
        AnnotatedData MultiBoxLoss VideoData.video_type VideoData.device_id VideoData.video_file
        VideoData.skip_frames Transformation.resize_param Transformation.noise_param
        Transformation.distort_param Transformation.expand_param""",
    "Faster R-CNN in C++ (D-X-Y/caffe-faster-rcnn)": """
        FrcnnProposal FrcnnAnchorTarget FrcnnProposalTarget FrcnnRoiData""",
    "OpenPose's fork for training (CMU-Perceptual-Computing-Lab/caffe_train)": """
        CPMData CPMTransform""",
    "TI's fork (tidsp/caffe-jacinto)": "Net.quantize Solver.sparse_mode Solver.display_sparsity",
    "SegNet's fork (alexgkendall/caffe-segnet)": """
        DenseImageData Loss.weight_by_label_freqs Loss.class_weighting""",
    "the fork of PSPNet or DeepLab (hszhao/PSPNet)": """
        ImageSegData SegAccuracy MatWrite MatRead DenseCRF DomainTransform BiasChannel
        AdaptiveBiasChannel UniqueLabel""",
    "MobileNet-YOLO (eric612/MobileNet-YOLO)": """
        Yolov3 YoloSeg AnnotatedData.yolo_data_type AnnotatedData.yolo_data_jitter""",
    "FlowNet's fork (lmb-freiburg/flownet2)": """
        DataAugmentation FlowAugmentation GenerateAugmentationParameters CoeffSchedule FlowWarp""",
    "the action recognition fork (yjxiong/caffe)": """
        SegData Solver.group_id Transformation.fix_crop Transformation.more_fix_crop
        Transformation.multi_scale Transformation.is_flow""",
    "video-caffe (chuckcho/video-caffe)": """
        Convolution.kernel_shape Convolution.stride_shape Convolution.pad_shape
        Pooling.kernel_shape Pooling.stride_shape Pooling.pad_shape""",
    "C3D (facebookarchive/C3D)": "VideoData.use_image VideoData.use_temporal_jitter",
    "OpenCV's dnn module": """
        DetectionOutput.group_by_classes DetectionOutput.normalized_bbox
        DetectionOutput.loc_pred_transposed PriorBox.offset_h PriorBox.offset_w
        PriorBox.normalized_bbox""",
    "caffe-windows (happynear/caffe-windows)": """
        EltwiseAffine InnerDistance GeneralContrastiveLoss GeneralTripletLoss LabelSpecificAdd
        LabelSpecificMargin LabelSpecificRescale BatchNorm.disable_mean BatchNorm.disable_variance
        Dropout.sqrt_scale Softmax.hard_ratio Softmax.label_smooth_factor Softmax.normalize_type
        Accuracy.min_is_better""",
    "Intel Caffe (intel/caffe)": """
        Net.engine Net.multinode Net.compile_net_state Net.bn_stats_batch_size Layer.multinode
        Solver.engine Solver.local_lr_auto Solver.local_gw_ratio BatchNorm.use_weight_bias
        Convolution.conv_algorithm Convolution.fusion_type Pooling.avg_include_pad
        Transformation.random_resize_param Transformation.random_aspect_ratio_param
        MKL2017 MKLDNN""",
    "NVCaffe (NVIDIA/caffe)": """
        DetectNetTransformation DetectNetGroundtruth DetectNetAugmentation TRT
        Net.default_forward_type Net.default_backward_type Net.default_forward_math
        Net.default_backward_math Layer.forward_type Layer.backward_type Layer.forward_math
        Layer.backward_math Solver.solver_data_type Solver.momentum_policy Solver.max_momentum
        Solver.momentum_power Solver.larc Solver.larc_policy Solver.larc_eta
        Solver.weight_decay_policy Pooling.torch_pooling Transformation.img_rand_resize_lower
        Transformation.img_rand_resize_upper Transformation.rand_resize_ratio_lower
        Transformation.rand_resize_ratio_upper Transformation.allow_upscale""",
}
# Fields outside the schema that tune only speed, memory, or the range of float16's gradients.
_TUNING = """
    Net.global_grad_scale Net.global_grad_scale_adaptive
    Net.default_conv_algos_override Net.default_cudnn_math_override Net.reduce_buckets
    Net.eltwise_mem_sharing Layer.cudnn_math_override Convolution.conv_algos_override
    Convolution.cudnn_convolution_algo_seeker Data.threads Data.parser_threads Data.cache
    ImageData.threads ImageData.cache Transformation.use_gpu_transform
    Solver.store_blobs_in_old_format Solver.richness Net.richness"""
# Others, by the values that ask for what happens anyway, or for less precision than that.
_HARMLESS_VALUES = {
    ("DEFAULT", "CAFFE", "CUDNN"): "BatchNorm.engine Dropout.engine Concat.engine Eltwise.engine",
    ("FLOAT", "FLOAT16"): """
        Net.default_forward_type Net.default_backward_type Net.default_forward_math
        Net.default_backward_math Layer.forward_type Layer.backward_type Layer.forward_math
        Layer.backward_math Solver.solver_data_type""",
}


def _key(name: str) -> str:
    """The same for "CenterLoss", CENTER_LOSS and center_loss_param."""
    return name.lower().removesuffix("_param").replace("_", "")


_FORKS = {_key(name): fork for fork, names in _NAMES.items() for name in names.split()}


def origin(name: str, message: str = "") -> str:
    """A sentence and a space, or nothing, on a layer type or on a field of that message."""
    fork = _FORKS.get(_key(_qualified(message, name)))
    if not fork and message.endswith("LayerParameter") and name.endswith("_param"):
        fork = _FORKS.get(_key(name))
    return f"It probably comes from {fork}. " if fork else ""


def is_harmless(message: str, name: str, value: str) -> bool:
    lists = (names for values, names in _HARMLESS_VALUES.items() if value in values)
    return any(_qualified(message, name) in names.split() for names in (_TUNING, *lists))


def _qualified(message: str, name: str) -> str:
    return f"{message.removesuffix('Parameter')}.{name}" if message else name
