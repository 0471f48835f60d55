"""As `cases`, for the types that face models and text readers use."""

from tests.onnx_export.cases import Case, N, T, block, case, continuations, with_ties
from tests.support import layer


@case("Insanity")
def insanity(d, kind):
    return Case({"x": d.shape()}, block("insanity", lb=d.real(1, 4), ub=d.real(5, 9)))


@case("Flip")
def flip(d, kind):
    return Case({"x": d.images()}, block("flip", flip_width=d.bool(), flip_height=d.bool()))


@case("Reverse")
def reverse(d, kind):
    shape = d.shape()
    return Case({"x": shape}, block("reverse", axis=d.axis(shape)))


@case("Transpose")
def transpose(d, kind):
    shape = d.shape()
    return Case({"x": shape}, block("transpose", dim=d.random.permutation(len(shape)).tolist()))


@case("Lstm")
def lstm(d, kind):
    shapes = {"x": [T, *d.shape(2, 3)]} | d.pick({}, {"cont": [T, N]})
    return Case(shapes, block("lstm", num_output=d.int(1, 4)), values={"cont": continuations})


@case("ContinuationIndicator")
def continuation_indicator(d, kind):
    shape = d.ints(2, 1, 4)
    options = block("continuation_indicator", time_step=shape[0], batch_size=shape[1])
    text = layer(kind, "", "cont", options) + layer("Scale", "x cont", "y")
    return Case({"x": [N, *shape]}, text=text)


@case("CTCGreedyDecoder")
def ctc_greedy_decoder(d, kind):
    options = block("ctc_decoder", blank_index=d.int(-1, 1), ctc_merge_repeated=d.bool())
    text = layer("Transpose", "x", "scores", block("transpose", dim=[1, 0, 2]))
    text += layer(kind, "scores", "y", options)
    return Case({"x": [N, d.pick(1, 7, 40), 3]}, text=text, values={"x": with_ties}, repeats=2)
