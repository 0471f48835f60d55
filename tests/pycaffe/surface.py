"""Lists pycaffe's attributes. To record: BVLC_PYTHON surface.py > surface.json

That Python may be 3.6, and needs pydot. Special methods are left out.
"""

import importlib
import json
import tempfile

MODULES = "_caffe classifier coord_map detector draw io net_spec pycaffe".split()  # noqa: SIM905
NET = """layer { name: "x" type: "DummyData" top: "x" dummy_data_param { shape { dim: 1 dim: 2 } } }
layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 2 } }
"""


def subjects():
    """Modules, and an object or else the class of each kind that scripts meet, by name."""
    caffe = importlib.import_module("caffe")
    found = {name: importlib.import_module("caffe." + name) for name in MODULES}
    with tempfile.NamedTemporaryFile("w") as file:
        file.write('base_lr: 1 lr_policy: "fixed" net_param { ' + NET + " }")
        file.flush()
        solver = caffe.SGDSolver(file.name)
    net, top = solver.net, caffe.layers.ReLU()
    net.forward()
    found.update(caffe=caffe, Solver=solver, Net=net, Blob=net.blobs["x"], Layer=net.layers[1])
    found.update(BlobVec=net.params["y"], IntVec=net.blobs["x"].shape, Top=top, Function=top.fn)
    found.update(NetSpec=caffe.NetSpec(), Transformer=caffe.io.Transformer({}), Timer=caffe.Timer())
    found.update(Layers=type(caffe.layers), Parameters=type(caffe.params), NCCL=caffe.NCCL)
    found.update(Classifier=caffe.Classifier, Detector=caffe.Detector)
    return found


def attributes(subject):
    return [name for name in dir(subject) if not name.startswith("__") or name == "__version__"]


if __name__ == "__main__":
    names = {name: attributes(subject) for name, subject in subjects().items()}
    for subclass in "Classifier", "Detector":
        names[subclass] = [name for name in names[subclass] if name not in names["Net"]]
    print(json.dumps({key: " ".join(names[key]) for key in sorted(names)}, indent=0))
