"""What a load says, and leaves alone, when a file and a net do not cover each other."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import cli
from caffe_facade.errors import UsageError, WeightsError
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.support import inputs, layer, make_net, weights_of, write

INPUT = inputs(x=(1, 2))
MATRIX, BIAS = [[1, 2], [3, 4]], [5, 6]
PRODUCT = [MATRIX, BIAS]
TRAIN_ONLY, TEST_ONLY = "include { phase: TRAIN }", "include { phase: TEST }"


def product(name, options="", outputs=2):
    sizes = f'inner_product_param {{ num_output: {outputs} weight_filler {{ type: "gaussian" }} }}'
    return layer("InnerProduct", "x", name, f"{sizes} {options}", name)


def products(*names):
    return INPUT + "".join(map(product, names))


@pytest.fixture(params=["caffemodel", "hdf5"])
def save(request):
    """Writes a file from lists of arrays, by layer."""

    def as_caffemodel(path="w", **layers):
        net = NetParameter()
        for name, arrays in layers.items():
            blobs = net.layer.add(name=name).blobs
            for array in arrays:
                blobs.add(shape={"dim": np.shape(array)}, data=np.ravel(array).tolist())
        Path(path).write_bytes(net.SerializeToString())
        return path

    def as_hdf5(path="w", **layers):
        with h5py.File(path, "w") as file:
            for name, arrays in layers.items():
                file.create_group(f"data/{name}").update({str(n): a for n, a in enumerate(arrays)})
        return path

    return as_caffemodel if request.param == "caffemodel" else as_hdf5


@pytest.fixture
def warnings(capsys):
    def since_last_asked():
        lines = capsys.readouterr().err.splitlines()
        return [line.partition("] ")[2] for line in lines if line.startswith("W")]

    return since_last_asked


def values(net, name):
    return [blob.data.tolist() for blob in net.params[name]]


def solver_of(definition, files):
    net = write(definition, "net")
    options = f'test_iter: 1 test_interval: 1 lr_policy: "fixed" weights: "{files}"'
    return caffe.get_solver(write(f'net: "{net}" {options}'))


def test_both_kinds_of_leftover_are_named_and_the_rest_loads(save, warnings):
    net = caffe.Net(write(products("a", "new", "newer"), "net"), caffe.TEST)
    before = values(net, "new")
    net.copy_from(save(a=PRODUCT, old=PRODUCT, relu=[]))
    assert warnings() == [
        "w has no weights for 'new', 'newer'. Those layers keep the values that they had.",
        "w has weights that no layer of net takes: 'old'.",
    ]
    assert (values(net, "a"), values(net, "new")) == (PRODUCT, before)


@pytest.mark.parametrize("call", ["copy_from", "load_hdf5"])
@pytest.mark.parametrize(("saved", "culprit"), [("a", "'b'"), ("abc", "'c'")])
def test_strict_refuses_either_kind_and_changes_nothing(save, call, saved, culprit):
    net = make_net(products("a", "b"))
    before = weights_of(net)
    save(**dict.fromkeys(saved, PRODUCT))
    with pytest.raises(WeightsError, match=culprit):
        getattr(net, call)("w", strict=True)
    np.testing.assert_equal(net.params_data, before)


def test_both_forms_of_the_constructor_can_be_strict(save):
    path, weights = write(products("a", "b")), save(a=PRODUCT)
    with pytest.raises(WeightsError, match="no weights for 'b'"):
        caffe.Net(path, caffe.TEST, weights=weights, strict=True)
    with pytest.raises(WeightsError, match="no weights for 'b'"):
        caffe.Net(path, weights, caffe.TEST, strict=True)


def test_a_file_that_matches_nothing_is_an_error_although_it_names_the_input(save):
    with pytest.raises(WeightsError, match=r"w has weights for none .* has 'other'.* needs 'a'"):
        make_net(products("a"), weights=save(input=[], other=PRODUCT))


def test_a_net_without_parameters_takes_any_file(save, warnings):
    make_net(INPUT + layer("ReLU"), weights=save(input=[], relu=[]), strict=True)
    assert not warnings()
    make_net(INPUT + layer("ReLU"), weights=save(a=PRODUCT))
    assert "takes: 'a'" in warnings()[0]


def test_a_shared_parameter_comes_through_any_of_its_layers(save, warnings):
    both, matrix = 'param { name: "w" } param { name: "b" }', 'param { name: "w" }'
    twins = INPUT + product("a", both) + product("b", both)
    for name in "ab":
        net = make_net(twins, weights=save(**{name: PRODUCT}), strict=True)
        assert values(net, "a") == values(net, "b") == PRODUCT
    make_net(twins + product("own_bias", matrix), weights="w")
    assert warnings()[0].startswith("w has no weights for 'own_bias'.")


def test_weights_for_another_phase_are_not_left_over(save, capsys):
    path = write(products("a") + product("aside", TRAIN_ONLY) + product("probe", TEST_ONLY))
    caffe.Net(path, caffe.TRAIN, weights=save(a=PRODUCT, aside=PRODUCT), strict=True)
    save(a=PRODUCT, aside=PRODUCT, probe=PRODUCT)
    assert values(caffe.Net(path, "w", caffe.TEST, strict=True), "probe") == PRODUCT
    assert cli.main(["check", "-model", path, "-weights", "w"]) == 0
    assert "aside" not in capsys.readouterr().out


def test_the_second_layer_of_a_name_gets_no_weights(save, warnings):
    make_net(products("a") + product("a").replace('top: "a"', 'top: "b"'), weights=save(a=PRODUCT))
    assert "no weights for 'a'" in warnings()[0]


def test_a_solvers_files_and_nets_are_judged_together(save, warnings):
    definition = products("a", "b") + product("aside", TRAIN_ONLY) + product("probe", TEST_ONLY)
    save("body", a=PRODUCT, b=PRODUCT)
    save("head", b=[MATRIX, [7, 8]], aside=PRODUCT)
    save("last", probe=PRODUCT)
    solver = solver_of(definition, "body,head,last")
    assert not warnings()
    assert values(solver.net, "b") == values(solver.test_nets[0], "b") == [MATRIX, [7, 8]]
    solver_of(definition + product("new"), "body,head")
    (warning,) = warnings()
    assert warning.startswith("body, head have no weights for 'new', 'probe'.")
    with pytest.raises(WeightsError, match="stray has weights for none"):
        solver_of(definition, f"body,{save('stray', other=PRODUCT)}")


def test_a_test_layer_counts_as_filled_if_it_will_share_a_filled_one(save, warnings):
    shared = 'param { name: "w" } param { name: "b" }'
    definition = INPUT + product("a", f"{shared} {TRAIN_ONLY}") + product("b", shared)
    solver = solver_of(definition, save(a=PRODUCT))
    solver.run_test()
    assert values(solver.test_nets[0], "b") == PRODUCT and not warnings()


def test_a_failed_share_changes_nothing():
    net, other = make_net(products("a", "b")), make_net(products("a") + product("b", outputs=3))
    before = weights_of(net)
    with pytest.raises(WeightsError, match="layer 'b'"):
        net.share_with(other)
    with pytest.raises(UsageError, match="copy_from takes a file"):
        net.share_with("w")
    other.params["a"][0].data[...] = 9
    np.testing.assert_equal(net.params_data, before)


@pytest.mark.parametrize("shape", [(1, 2), (2, 1), (1, 2, 1, 1), (2, 1, 1, 1), (1, 1, 1, 2)])
def test_per_channel_blobs_may_have_axes_of_length_one(save, shape):
    scale = layer("Scale", "x", "s", "scale_param { bias_term: true }")
    vector = np.reshape(BIAS, shape)
    save(a=[MATRIX, vector], scale=[vector, vector], prelu=[vector])
    net = make_net(products("a") + scale + layer("PReLU"), weights="w", strict=True)
    assert [*values(net, "scale"), *values(net, "prelu"), values(net, "a")[1]] == [BIAS] * 4


def test_a_plain_vector_loads_into_a_blob_with_axes_of_length_one(save):
    definition = layer("Parameter", "", "p", "parameter_param { shape { dim: [1, 2, 1] } }", "p")
    assert values(make_net(definition, weights=save(p=[BIAS])), "p") == [[[[5], [6]]]]


@pytest.mark.parametrize(
    ("outputs", "matrix", "bias"),
    [(3, (2, 3), (3,)), (1, (2, 1), (1,)), (3, (6,), (3,)), (4, (4, 2), (2, 2)), (2, (2, 2), (1,))],
)
def test_a_transposed_flattened_or_short_blob_is_refused(save, outputs, matrix, bias):
    save(a=[np.ones(matrix), np.ones(bias)])
    with pytest.raises(WeightsError, match="but this net needs"):
        make_net(INPUT + product("a", outputs=outputs), weights="w")


def test_a_vast_dataset_is_refused_by_its_shape():
    with h5py.File("w", "w") as file:
        file.create_dataset("data/a/0", (2**24, 2**24), "f4", chunks=(8, 8))
    with pytest.raises(WeightsError, match=r"\(16777216, 16777216\)"):
        make_net(products("a"), weights="w")
