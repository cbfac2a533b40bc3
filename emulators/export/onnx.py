"""The ONNX export: one file with a dynamic batch, for hosts of ONNX Runtime. Importing this needs the `onnx` extra.

Torch's exporter translates the predictor. This adds the operators that it translates badly, tree ensembles, and an
outer loop over the batch.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, save_model
from onnx.numpy_helper import from_array
from onnxscript import opset18 as op
from torch import Tensor

from emulators.emulator import Emulator
from emulators.errors import EmulatorError, optional
from emulators.export.checking import Artefact, CheckNotRun
from emulators.export.manifest import MANIFEST, embedded
from emulators.export.pytorch import example, exported, pass_rows, quietly
from emulators.models.base import Predictor
from emulators.models.trees.predictor import Trees

FILE = "emulator.onnx"
MOST_BYTES = 2e9
"""Protocol buffers, and so single ONNX files, hold 2 GiB."""
OPSET = 18
DOMAIN, OPERATOR, VERSION = "ai.onnx.ml", "TreeEnsembleRegressor", 3
"""That operator adds up in float32. So it only finds each tree's leaf, and the predictor does the rest."""
_RESULTS = ("mean", "sd")


def write(emulator: Emulator, folder: Path, dtype: str) -> None:
    # ONNX takes about three times our room for trees.
    modules = [emulator.predictor, *2 * _all_trees(emulator.predictor)]
    if (size := sum(buffer.nbytes for module in modules for buffer in module.buffers())) > MOST_BYTES:
        raise EmulatorError(
            f"This emulator takes {size / 1e9:.1f} GB, and one ONNX file holds 2 GB. "
            "Use another format, or fit fewer outputs at a time."
        )
    with quietly():
        program = torch.onnx.export(
            exported(replace(emulator, predictor=_with_placeholders(emulator.predictor)), dtype),
            opset_version=OPSET,
            custom_translation_table=_TRANSLATIONS,
            # Its optimiser takes a constant that is close to 0 or 1 for exactly that.
            optimize=False,
            verbose=False,
        )
    assert program
    model = program.model_proto
    _fill_in(model, emulator.predictor)
    filler = example(emulator, dtype)[0].numpy()
    model.graph.CopyFrom(_in_passes(model.graph, filler, emulator.layout.size, pass_rows(emulator)))
    # Java and C++ have no JSON reader of their own.
    names = {"input_names": "\n".join(emulator.inputs), "output_names": "\n".join(emulator.layout.names)}
    names |= {f"categories/{name}": "\n".join(own) for name, own in emulator.space.categories.items()}
    helper.set_model_props(model, {MANIFEST: embedded(emulator), **names})
    save_model(model, folder / FILE)


def load(folder: Path) -> Artefact:
    try:
        runtime = optional("onnxruntime", "onnx")
    except EmulatorError as error:
        raise CheckNotRun("ONNX Runtime is not installed") from error
    session = runtime.InferenceSession(folder / FILE, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})


def _exact(number: float | list[int], dtype: type = np.float64) -> Any:
    """A plain Python number would be rounded to float32."""
    return op.Constant(value=from_array(np.array(number, dtype)))


def _times(x: Any, number: float) -> Any:
    return x if number == 1 else op.Mul(x, _exact(number))


def _add(x: Any, other: Any, alpha: float = 1.0) -> Any:
    return op.Add(x, _times(other, alpha))


def _addcmul(x: Any, first: Any, second: Any, value: float = 1.0) -> Any:
    return op.Add(x, _times(op.Mul(first, second), value))


def _addcdiv(x: Any, first: Any, second: Any, value: float = 1.0) -> Any:
    return op.Add(x, _times(op.Div(first, second), value))


def _new_full(x: Any, size: Any, fill_value: float, **options: Any) -> Any:
    return op.Expand(_exact(fill_value), _exact(size, np.int64))


def _exp2(x: Any) -> Any:
    """Several times quicker than a power."""
    return op.Exp(_times(x, math.log(2)))


def _expm1(x: Any) -> Any:
    """`exp(x) - 1` would lose the small variance of an output with a log transform."""
    return op.Mul(op.Tanh(_times(x, 0.5)), op.Add(op.Exp(x), _exact(1)))


def _silu(x: Any) -> Any:
    """ONNX Runtime fuses `x * sigmoid(x)` into an operator that it has only in float32."""
    return op.Div(x, op.Add(op.Exp(op.Neg(x)), _exact(1)))


_aten = torch.ops.aten
_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    _aten.add.Tensor: _add,
    _aten.addcmul.default: _addcmul,
    _aten.addcdiv.default: _addcdiv,
    _aten.new_full.default: _new_full,
    _aten.exp2.default: _exp2,
    _aten.expm1.default: _expm1,
    _aten.silu.default: _silu,
}


class _TreePlaceholder(Trees):
    """Leaves an empty operator in the graph, for `_fill_in`."""

    def __init__(self, trees: Trees, number: int):
        super().__init__(**trees.state_dict())
        self.number = number
        self.register_buffer("first_leaves", torch.tensor(_first_leaves(trees))[:, None])

    def _leaves(self, x: Tensor, roots: Tensor) -> Tensor:
        shape = (x.shape[0], len(roots))
        places = torch.onnx.ops.symbolic(
            f"{DOMAIN}::{OPERATOR}", [x], {"number": self.number}, dtype=torch.float32, shape=shape, version=VERSION
        )
        return (places.T.long() + self.get_buffer("first_leaves")).flatten()


def _all_trees(predictor: Predictor) -> list[Trees]:
    return [module for module in predictor.modules() if isinstance(module, Trees)]


def _with_placeholders(predictor: Predictor) -> Predictor:
    """A copy that shares the predictor's tensors."""
    shared = {id(buffer): buffer for buffer in predictor.buffers()}
    placeholders = {id(trees): _TreePlaceholder(trees, i) for i, trees in enumerate(_all_trees(predictor))}
    return deepcopy(predictor, shared | placeholders)


def _fill_in(model: ModelProto, predictor: Predictor) -> None:
    for node in model.graph.node:
        if node.op_type == OPERATOR:
            trees = _all_trees(predictor)[node.attribute.pop().i]
            for name, values in _attributes(trees).items():
                # The helper would look at the type of each of millions of values.
                kind = {"i": "ints", "f": "floats", "S": "strings"}[values.dtype.kind]
                node.attribute.add(name=name, type=kind.upper(), **{kind: values.tolist()})
            node.attribute.append(helper.make_attribute("n_targets", trees.roots.numel()))


def _first_leaves(trees: Trees) -> np.ndarray:
    """The row of `value` at which each tree's leaves begin."""
    return np.append(0, trees.leaf.numpy() + 1)[trees.roots.flatten().numpy()]


def _attributes(trees: Trees) -> dict[str, np.ndarray]:
    """Each tree is a target of its own, and a leaf's weight is its place among that tree's leaves."""
    roots, threshold = trees.roots.flatten().numpy(), trees.threshold.numpy()
    tree = np.repeat(np.arange(len(roots)), np.diff(roots, append=len(threshold)))
    node = np.arange(len(tree)) - roots[tree]
    left = trees.left.numpy() - roots[tree]
    is_leaf = np.isinf(threshold)
    return {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": trees.feature.numpy(),
        "nodes_modes": np.where(is_leaf, b"LEAF", b"BRANCH_LEQ"),
        "nodes_values": np.where(is_leaf, 0.0, threshold),
        "nodes_truenodeids": np.where(is_leaf, 0, left),
        "nodes_falsenodeids": np.where(is_leaf, 0, left + 1),
        "target_treeids": tree[is_leaf],
        "target_nodeids": node[is_leaf],
        "target_ids": tree[is_leaf],
        "target_weights": (trees.leaf.numpy() - _first_leaves(trees)[tree])[is_leaf].astype(np.float32),
    }


def _in_passes(body: GraphProto, filler: np.ndarray, columns: int, pass_rows: int) -> GraphProto:
    """A graph that runs `body` on up to `pass_rows` rows at a time.

    `filler` is one valid row, with which the last pass is made up. An empty batch then works too.
    """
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
    initializers = [from_array(value, name) for name, value in values.items()]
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
