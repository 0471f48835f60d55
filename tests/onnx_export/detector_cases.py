"""Cases for the priors of SSD's relatives."""

from tests.onnx_export.cases import Case, block, case


@case("PriorBoxClustered")
def clustered_priors(d, kind):
    sizes = {"width": d.ints(3, 2, 20), "height": d.ints(3, 2, 20)}
    options = block("prior_box", **sizes, clip=d.bool(), denser_prior_boxes=d.bool())
    return Case({"map": d.images(), "image": d.images(20, 40)}, options)
