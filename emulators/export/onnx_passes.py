"""An outer ONNX graph that hands a batch to the emulator's graph in passes of equal size."""

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

_RESULTS = ("mean", "sd")


def in_passes(body: GraphProto, filler: np.ndarray, columns: int, pass_rows: int) -> GraphProto:
    """`filler` is one valid row, with which the last pass is made up. An empty batch then works too."""
    _shield_scalars(body)
    _tidy(body)
    constants = {"zero": [0], "one": [1], "pass_rows": [pass_rows], "inputs": [len(filler)], "flat": [-1, columns]}
    steps = [
        helper.make_node("Shape", ["x"], ["rows"], end=1),
        helper.make_node("Sub", ["rows", "one"], ["last"]),
        helper.make_node("Div", ["last", "pass_rows"], ["last_pass"]),
        helper.make_node("Add", ["last_pass", "one"], ["passes"]),
        helper.make_node("Max", ["last", "zero"], ["last_or_first"]),
        helper.make_node("Div", ["last_or_first", "passes"], ["last_in_pass"]),
        helper.make_node("Add", ["last_in_pass", "one"], ["size"]),
        helper.make_node("Mul", ["passes", "size"], ["places"]),
        helper.make_node("Sub", ["places", "rows"], ["spare"]),
        helper.make_node("Concat", ["spare", "one"], ["repeats"], axis=0),
        helper.make_node("Tile", ["filler", "repeats"], ["fillers"]),
        # This also refuses another number of inputs.
        helper.make_node("Concat", ["x", "fillers"], ["filled"], axis=0),
        helper.make_node("Concat", ["passes", "size", "inputs"], ["shape"], axis=0),
        helper.make_node("Reshape", ["filled", "shape"], ["stacked"]),
        helper.make_node("Scan", ["stacked"], [f"stacked_{name}" for name in _RESULTS], body=body, num_scan_inputs=1),
    ]
    for name in _RESULTS:
        steps.append(helper.make_node("Reshape", [f"stacked_{name}", "flat"], [f"filled_{name}"]))
        steps.append(helper.make_node("Slice", [f"filled_{name}", "zero", "rows"], [name]))

    def table(name: str, width: int) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(filler.dtype), ["rows", width])

    values = {name: np.array(value, np.int64) for name, value in constants.items()} | {"filler": filler[None]}
    initializers = [numpy_helper.from_array(value, name) for name, value in values.items()]
    results = [table(name, columns) for name in _RESULTS]
    return helper.make_graph(steps, "emulator", [table("x", len(filler))], results, initializers)


def _shield_scalars(body: GraphProto) -> None:
    """Make the predictor's lone numbers seem to depend on the rows.

    ONNX Runtime looks at a constant of one element in float32. It would fold that rounded value into a matrix
    product, and drop a factor of 1 + 1e-8. With one input or one output, most of the scaling is such constants.
    """
    lone = {
        value.name
        for value in body.value_info
        if (kind := value.type.tensor_type).elem_type == TensorProto.DOUBLE
        and all(dim.dim_value == 1 for dim in kind.shape.dim)
    }
    nodes = [
        helper.make_node("Size", [body.input[0].name], ["shield/size"]),
        helper.make_node("Cast", ["shield/size"], ["shield/true"], to=TensorProto.BOOL),
    ]
    varying = {body.input[0].name}
    for node in body.node:
        if varying.intersection(node.input):
            varying.update(node.output)
            for i, name in enumerate(node.input if node.op_type in ("Add", "Sub", "Mul", "Div") else ()):
                if name in lone and name not in varying:
                    node.input[i] = f"shield/{len(nodes)}"
                    nodes.append(helper.make_node("Where", ["shield/true", name, name], [node.input[i]]))
        nodes.append(node)
    del body.node[:]
    body.node.extend(nodes)


def _tidy(body: GraphProto) -> None:
    """Give it names of its own, and drop the exporter's notes, which take more room than a small model does."""
    del body.value_info[:], body.metadata_props[:]
    for value in (*body.input, *body.output):
        value.type.tensor_type.shape.dim[0].dim_param = "pass_rows"
    for value in (*body.input, *body.output, *body.initializer):
        value.name = f"pass/{value.name}"
        del value.metadata_props[:]
    for node in body.node:
        for names in (node.input, node.output):
            names[:] = [name and f"pass/{name}" for name in names]
        del node.metadata_props[:]
