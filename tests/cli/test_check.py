import re
from pathlib import Path

import pytest

from caffe_facade.cli import main
from tests.support import SMALL_LENET, data_layer, inputs, layer, lenet_files, make_net, write

DEPLOY = inputs(data=(2, 1, 9, 9), label=(2,)) + SMALL_LENET


@pytest.fixture
def check(capsys):
    def run(text, *flags):
        capsys.readouterr()
        status = main(["check", "-model", write(text, "m"), *flags])
        return status, capsys.readouterr().out.splitlines()

    make_net(DEPLOY).save("w")
    return run


def assert_lines(lines, *patterns):
    assert len(lines) == len(patterns), lines
    for line, pattern in zip(lines, patterns, strict=True):
        assert re.match(pattern, line), line


def test_a_sound_model_can_run(check):
    assert check(DEPLOY, "-weights", "w") == (0, ["m can run."])


def test_a_crop_is_pointed_out_only_if_its_bottoms_are_out_of_line(check):
    def padded(pad):
        return f"convolution_param {{ num_output: 1 kernel_size: 3 pad: {pad} }}"

    text = (
        inputs(x=(1, 1, 4, 4), size=(1, 1, 2, 2))
        + layer("Convolution", "x", "wide", padded(4))
        + layer("Crop", "wide x", "a", name="shifted")
        + layer("Crop", "wide x", "b", "crop_param { offset: 0 }")
    )
    status, lines = check(text + layer("Crop", "x size", "c", name="corner"))
    assert status == 0
    assert_lines(lines, "warning: m:3: layer 'shifted' .*by 3.*-fork hed", "m can run: 1 warning.")
    assert check(text, "-fork", "hed", "-shape", "1,1,9,7") == (0, ["m can run."])
    status, lines = check(text.replace("size: 3 pad: 4", "size: 2 pad: 4"), "-fork", "hed")
    assert status == 1 and "'shifted' (Crop): it cannot align itself" in lines[0]


@pytest.mark.parametrize(
    ("source", "shapes"),
    [
        (
            "AnnotatedData data_param { batch_size: 2 } annotated_data_param {} transform_param "
            "{ force_gray: true resize_param { height: 5 width: 6 } }",
            [(2, 1, 5, 6), (1, 1, 1, 8)],
        ),
        (
            "DenseImageData dense_image_data_param "
            "{ batch_size: 2 new_height: 8 new_width: 6 label_divide_factor: 2 }",
            [(2, 3, 8, 6), (2, 1, 4, 3)],
        ),
        (
            "VideoData video_data_param { batch_size: 2 new_length: 5 num_segments: 3 } "
            "transform_param { crop_size: 7 }",
            [(2, 30, 7, 7), (2, 1, 1, 1)],
        ),
    ],
    ids=["SSD", "SegNet", "TSN"],
)
def test_a_forks_reader_takes_its_shapes_from_its_options(check, source, shapes):
    kind, options = source.split(maxsplit=1)
    _, lines = check(layer(kind, "", "data label", options) + layer("Eltwise", "data label"))
    assert all(str(shape) in lines[1] for shape in shapes), lines


def test_an_input_with_no_shape_is_an_error_until_it_is_given_one(check):
    text = 'input: "a" input: "b"' + layer("Eltwise", "a b")
    status, lines = check(text, "-shape", "1,2")
    assert status == 1 and "input 'b' has no shape" in lines[0]
    assert check(text, "-shape", "1,2", "-shape", "b=1,2") == (0, ["m can run."])


def test_every_problem_of_a_definition_is_listed_in_order(check):
    status, lines = check(
        inputs(x=(2, 3, 4, 4), label=(2,))
        + layer("Yolov3", "x", "a")
        + layer("Pooling", "x", "b", "pooling_param { kernel_size: 2 torch_pooling: true }")
        + layer("Eltwise", "x b", "c")
        + layer("ReLU", "nowhere", "d")
        + layer("HingeLoss", "a label", "e", "loss_param { class_weighting: 1 }")
    )
    assert status == 1
    assert_lines(
        lines,
        "error: m:2: .*unknown layer type 'Yolov3'.*YOLO",
        "error: m:3: .*torch_pooling",
        r"error: m:4: layer 'eltwise' \(Eltwise\): .*\(2, 3, 3, 3\)",
        "error: m:5: .*'nowhere'",
        "error: m:6: .*class_weighting",
        "note: m: the shapes that follow from 'a', 'nowhere' are unchecked",
        "m cannot run: 5 errors, 1 note.",
    )


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_weights_are_matched_both_ways(check, save):
    getattr(make_net(DEPLOY), save)("w")
    changed = DEPLOY.replace('name: "conv1"', 'name: "first"').replace("output: 3", "output: 5")
    status, lines = check(changed, "-weights", "w")
    assert status == 1
    assert_lines(
        lines,
        "warning: m:3: layer 'first' .* has no weights in w",
        r"error: m:12: w: blob 0 of layer 'ip2'.*\(3, 11\).*\(5, 11\)",
        r"error: m:12: w: blob 1 of layer 'ip2'.*\(3,\).*\(5,\)",
        r"warning: w: no layer is named 'conv1'.*\(4, 1, 3, 3\), \(4,\)",
        "m cannot run: 2 errors, 2 warnings.",
    )


def test_the_weights_of_another_model_are_an_error(check):
    status, lines = check(DEPLOY.replace('name: "', 'name: "my_'), "-weights", "w")
    assert status == 1 and "error: w has weights for none of the layers of m." in lines


@pytest.mark.parametrize(("crop", "status"), [(9, 0), (11, 1)])
def test_absent_data_takes_its_shape_from_the_definition_and_the_weights(check, crop, status):
    source = data_layer(options=f'transform_param {{ crop_size: {crop} mean_file: "absent" }}')
    found, lines = check(source + SMALL_LENET, "-weights", "w")
    assert found == status and re.match("note: m:1: .*absent", lines[0])
    assert ("blob 0 of layer 'ip1'" in lines[1]) == bool(status)


def test_data_of_unknown_shape_can_be_given_one_or_be_read(check):
    text = data_layer() + SMALL_LENET
    status, lines = check(text, "-weights", "w")
    assert status == 0 and "-shape data=" in lines[1]
    assert check(text.replace("output: 3", "output: 5"), "-weights", "w")[0] == 1
    assert check(text, "-weights", "w", "-shape", "8,1,9,9") == (0, ["m can run."])
    assert check(text, "-weights", "w", "-shape", "data=8,3,9,9")[0] == 1
    lenet_files()
    assert check(text, "-weights", "w") == (0, ["m can run."])


def test_an_absent_python_module_is_no_error(check):
    python = layer("Python", options='python_param { module: "absent" layer: "L" }')
    text = inputs(x=(2, 3)) + python + layer("Eltwise", "x y", "z")
    status, lines = check(text)
    assert status == 0 and re.match("note: m:2: .*'absent'", lines[0])
    assert check(text, "-shape", "y=2,4")[0] == 1


def test_training_is_checked_in_a_net_with_data_layers_or_on_request(check):
    odd = layer("Odd", "data", options="include { phase: TRAIN }")
    deploy, train_val = inputs(data=(2, 3)) + odd, data_layer() + odd
    assert (check(deploy)[0], check(deploy, "-phase", "TRAIN")[0]) == (0, 1)
    assert (check(train_val)[0], check(train_val, "-phase", "TEST")[0]) == (1, 0)


def test_a_repeated_field_does_not_end_the_check_and_a_remedy_is_given_once(check):
    twice = layer("ReLU", options="relu_param {} relu_param {}")
    _, lines = check(inputs(x=(2,)) + twice + layer("Odd", "x", "a") + layer("Odder", "x", "b"))
    assert_lines(lines, ".*relu_param .* once", ".*register_layer", r".*type 'Odder'\.$", ".*3 err")


def test_shared_parameters_must_agree_and_are_saved_once(check):
    def twins(outputs):
        options = 'param {{ name: "p" }} inner_product_param {{ num_output: {} }}'
        return inputs(x=(2, 3)) + "".join(
            layer("InnerProduct", "x", name, options.format(count), name)
            for name, count in (("a", 2), ("b", outputs))
        )

    make_net(twins(2)).save_hdf5("w")
    assert check(twins(2), "-weights", "w") == (0, ["m can run."])
    assert "shares the parameter 'p'" in check(twins(4))[1][0]


def test_unreadable_files_are_reported_together(check):
    status, lines = check("layer { name: }", "-weights", "absent")
    assert status == 1
    assert_lines(lines, "error: Cannot read absent", "error: m:1:", "m cannot run: 2 errors.")


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (layer("Convolution", "data", "y", "convolution_param { kernel_size: 3 }"), "num_output"),
        (layer("Convolution", "data", "y", "convolution_param { num_output: 3 }"), "kernel_size"),
        (layer("Pooling", "data"), "kernel_size"),
        (layer("ReLU", "data label"), "2 bottom blobs"),
        (layer("LRN", "data", "y", "lrn_param { local_size: 4 }"), "local_size"),
        (layer("ReLU", "data", "label"), "already made"),
        (layer("Pooling", "data", "data", "pooling_param { kernel_size: 2 }"), "in place"),
        (
            layer("PReLU", "data", "y", 'prelu_param { filler { type: "xaver" } }'),
            "xaver",
        ),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_errors_that_need_no_shape_are_found_after_an_unknown_one(check, faulty, cause):
    status, lines = check(data_layer("absent") + faulty)
    assert status == 1 and re.match(f"error: m:2: .*{cause}", lines[1]), lines


@pytest.mark.parametrize(
    "sound",
    [
        layer("Convolution", "data", "y", "convolution_param {num_output: 2 kernel_size: [1,3,3]}"),
        layer("Convolution", "data", "y", "convolution_param {num_output:7 kernel_size:9 group:7}"),
        layer("Permute", "data", "y", "permute_param { order: [5, 4, 3, 2, 1, 0] }"),
        layer("Slice", "data", "a b", "slice_param { slice_point: 100 }"),
        layer("Reshape", "data", "y", "reshape_param { shape { dim: [13, -1] } }"),
        layer("Crop", "data label", "y", "crop_param { axis: 1 offset: [1, 1, 1, 1, 1] }"),
    ],
    ids=range(6),
)
def test_what_some_shape_would_suit_is_no_error(check, sound):
    assert check(data_layer("absent") + sound)[0] == 0


def test_a_file_for_training_alone_is_not_checked_in_the_other_phase(check):
    source = data_layer(options="include { phase: TRAIN }")
    constant = layer("DummyData", "", "one", "dummy_data_param { shape { dim: 1 } }")
    assert check(source + constant + SMALL_LENET)[0] == 0
    unlabelled = layer("DummyData", "", "data", "include { phase: TEST }")
    lines = check(source + unlabelled + SMALL_LENET)[1]
    assert any("no earlier layer makes its bottom 'label'" in line for line in lines)


def check_solver(capsys, *flags):
    capsys.readouterr()
    status = main(["check", "-solver", "solver.prototxt", *flags])
    return status, capsys.readouterr().out.splitlines()


def test_a_solver_is_checked_with_its_nets_and_weights(check, capsys):
    lenet_files('test_iter: 1 test_interval: 1 weights: "w"')
    assert check_solver(capsys) == (0, ["solver.prototxt can run."])
    lenet_files('test_iter: 1 test_interval: 1 weights: "w" lr_policy: "stpe"\nlarc: true')
    net = Path("net.prototxt").read_text().replace("output: 3", "output: 5 bias_term: false")
    write(net + layer("Odd", "data", options="include { phase: TEST }"), "net.prototxt")
    status, lines = check_solver(capsys)
    assert status == 1
    assert_lines(
        lines,
        "error: solver.prototxt:2: .*'larc'",
        "error: solver.prototxt: lr_policy is 'stpe'",
        "error: net.prototxt:13: w: layer 'ip2' has 2 blobs",
        "error: net.prototxt:17: .*'Odd'",
        "solver.prototxt cannot run: 4 errors.",
    )


@pytest.mark.parametrize(
    ("text", "status", "finding"),
    [
        ('net: "absent"', 1, "error: solver.prototxt: Cannot read absent"),
        ('net: "m" test_net: "m"', 1, "error: .* 0 test_iter values for 1 test nets"),
        ('net: "m" type: "AdaGrad" momentum: 0.9', 1, "error: .*momentum"),
        ('net: "m" snapshot_prefix: "absent/a"', 0, "note: .*absent"),
        (f"net_param {{\n{layer('Odd', '')} }}", 1, "error: solver.prototxt:2: .*'Odd'"),
    ],
)
def test_a_solvers_own_faults_are_found(capsys, text, status, finding):
    write(DEPLOY, "m")
    write(f'lr_policy: "fixed" {text}', "solver.prototxt")
    found, lines = check_solver(capsys)
    assert found == status and re.match(finding, lines[0]), lines
