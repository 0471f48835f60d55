"""Which fork of Caffe a layer type or a field probably comes from, and which do not matter."""

# A bare name is a layer type, and stands for its `_param` field too. Other fields follow the name
# of their message. Where forks share a name, it is listed under the best known.
_NAMES = {
    "the SSD fork (weiliu89/caffe)": """
        AnnotatedData MultiBoxLoss DetectionEvaluate DetectionOutput Permute PriorBox Normalize
        VideoData Transformation.resize_param Transformation.noise_param Transformation.crop_h
        Transformation.crop_w Transformation.distort_param Transformation.expand_param
        Solver.eval_type""",
    "Fast R-CNN's fork (rbgirshick/caffe-fast-rcnn)": "ROIPooling SmoothL1Loss",
    "R-FCN's fork (daijifeng001/caffe-rfcn)": """
        PSROIPooling BoxAnnotatorOHEM SmoothL1LossOHEM SoftmaxWithLossOHEM Loss.normalization""",
    "SegNet's fork (alexgkendall/caffe-segnet)": """
        BN Upsample DenseImageData Loss.weight_by_label_freqs Loss.class_weighting""",
    "the fork of PSPNet or DeepLab (hszhao/PSPNet)": """
        Interp ImageSegData SegAccuracy MatWrite MatRead DenseCRF DomainTransform BiasChannel
        AdaptiveBiasChannel UniqueLabel""",
    "MobileNet-YOLO (eric612/MobileNet-YOLO)": """
        Reorg RegionLoss Yolov3 YoloDetectionOutput Yolov3DetectionOutput""",
    "FlowNet's fork (lmb-freiburg/flownet2)": """
        Correlation Augmentation DataAugmentation CoeffSchedule FlowWarp Resample ChannelNorm""",
    "the action recognition fork (yjxiong/caffe)": """
        SegData Convolution.dilation_h Convolution.dilation_w Solver.richness Solver.group_id
        Transformation.fix_crop Transformation.more_fix_crop Transformation.multi_scale
        Transformation.max_distort Transformation.scale_ratios Transformation.is_flow""",
    "video-caffe (chuckcho/video-caffe)": """
        NdConvolution NdPooling Convolution.kernel_shape Convolution.stride_shape
        Convolution.pad_shape Pooling.kernel_shape Pooling.stride_shape Pooling.pad_shape""",
    "OpenCV's dnn module": """
        DetectionOutput.group_by_classes DetectionOutput.normalized_bbox
        DetectionOutput.loc_pred_transposed PriorBox.width PriorBox.height PriorBox.offset_h
        PriorBox.offset_w PriorBox.normalized_bbox""",
    "HED's fork (s9xie/hed)": "ImageLabelmapData",
    "waifu2x-caffe (lltcggie/waifu2x-caffe)": "CropCenter",
    "caffe-windows (happynear/caffe-windows)": """
        Proposal CenterLoss MarginInnerProduct LargeMarginInnerProduct TripletLoss FocalLoss Local
        Insanity EltwiseAffine Flip InnerDistance LabelSpecificAdd LabelSpecificMargin Pairwise
        BatchNorm.disable_mean BatchNorm.disable_variance Dropout.sqrt_scale InnerProduct.normalize
        MemoryData.transpose Scale.min_value Scale.max_value Softmax.hard_ratio Softmax.class_weight
        Softmax.label_smooth_factor Solver.clip_weights Transformation.center_crop""",
    "Intel Caffe (intel/caffe)": """
        SpatialDropout EvalDetection Quantization Net.engine Net.multinode Net.compile_net_state
        Net.bn_stats_batch_size Layer.engine Layer.multinode Solver.engine Solver.stagelr
        Solver.stageiter Solver.warmup_iter Solver.warmup_start_lr Solver.local_lr_auto
        Solver.local_gw_ratio BatchNorm.use_weight_bias BatchNorm.bias_term BatchNorm.filler
        BatchNorm.relu Convolution.relu Convolution.conv_algorithm Convolution.fusion_type
        InnerProduct.relu Pooling.avg_include_pad Reshape.pixelshuffler Filler.scale
        Transformation.random_resize_param Transformation.random_aspect_ratio_param
        Transformation.bgr2rgb Transformation.pad MKL2017 MKLDNN""",
    "NVCaffe or Intel Caffe": "Data.shuffle Loss.label_smoothing",
    "NVCaffe (NVIDIA/caffe)": """
        DetectNetTransformation DetectNetGroundtruth DetectNetAugmentation L1Loss TRT
        Net.default_forward_type Net.default_backward_type Net.default_forward_math
        Net.default_backward_math Net.global_grad_scale Net.global_grad_scale_adaptive
        Layer.forward_type Layer.backward_type Layer.forward_math Layer.backward_math
        Solver.solver_data_type Solver.rampup_interval Solver.rampup_lr Solver.min_lr
        Solver.momentum_policy Solver.max_momentum Solver.momentum_power Solver.larc
        Solver.larc_policy Solver.larc_eta Solver.weight_decay_policy
        Pooling.torch_pooling ELU.lambda ImageData.short_side Transformation.img_rand_resize_lower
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
