"""Trees as ONNX's own tree operator, which walks them many times faster than a graph of gathers would.

That operator adds up in float32. So it only finds each tree's leaf, and the predictor does the rest.
"""

from copy import deepcopy

import numpy as np
import torch
from onnx import ModelProto, helper
from torch import Tensor

from emulators.models.base import Predictor
from emulators.models.trees import Trees

DOMAIN, OPERATOR, VERSION = "ai.onnx.ml", "TreeEnsembleRegressor", 3


class _Marked(Trees):
    """Leaves an empty operator in the graph, for `fill_in`."""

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


def all_trees(predictor: Predictor) -> list[Trees]:
    return [module for module in predictor.modules() if isinstance(module, Trees)]


def marked(predictor: Predictor) -> Predictor:
    """A copy that shares the predictor's tensors."""
    shared = {id(buffer): buffer for buffer in predictor.buffers()}
    return deepcopy(predictor, shared | {id(trees): _Marked(trees, i) for i, trees in enumerate(all_trees(predictor))})


def fill_in(model: ModelProto, predictor: Predictor) -> None:
    for node in model.graph.node:
        if node.op_type == OPERATOR:
            trees = all_trees(predictor)[node.attribute.pop().i]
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
