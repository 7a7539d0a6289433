"""Tree ensembles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import Factory, frozen

from graph import dims
from graph.allowance import admit
from graph.errors import ShapeError
from graph.ops.common import check_choice, concat, pick, reduce
from graph.ops.ml_features import as_rows
from graph.ops.ml_models import TRANSFORMS, best_label, both_sides, transformed
from graph.primitives.indexing import COMBINERS
from graph.primitives.reduction import identity
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT32, Array
from graph.var import Var

_MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
_NEQ, _MEMBER, _LEAF = range(len(_MODES) - 2, len(_MODES) + 1)
# For each mode and for a leaf: whether a value that is less, equal or greater takes the true branch.
_TRUE_IF = np.array(
    [[int(c) for c in row] for row in ["110", "100", "011", "001", "010", "101", "000", "000"]], bool
)
_AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}


@frozen
class Forest:
    """Arrays with one row for each node. Both children of a leaf are the leaf itself."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    nan_is_true: Array
    children: Array  # the false one, then the true one
    members: Mapping[int, Array] = Factory(dict)  # by node

    def depth(self) -> int:
        level = self.roots
        for depth in range(len(self.modes) + 1):
            level = np.unique(self.children[level[self.modes[level] != _LEAF]])
            if not len(level):
                return depth
        raise ShapeError("a tree has a cycle")


def _by_outcome(forest: Forest) -> tuple[Array, Array, Array]:
    """The features, thresholds and children that `descend` takes. A set of members becomes a search tree."""
    unequal = forest.modes == _NEQ
    ordered = np.where(np.isnan(forest.thresholds)[:, None], unequal[:, None], _TRUE_IF[forest.modes])
    taken = np.column_stack([ordered, forest.nan_is_true | unequal])
    children = np.take_along_axis(forest.children, taken.astype(np.intp), 1).tolist()
    features, thresholds = (forest.features * (forest.modes != _LEAF)).tolist(), forest.thresholds.tolist()

    def search(node: int, members: Array) -> int:
        no, yes = forest.children[node].tolist()
        if not len(members):
            return int(no)
        middle = len(members) // 2
        children.append([search(node, members[:middle]), yes, search(node, members[middle + 1 :]), no])
        features.append(features[node])
        thresholds.append(members[middle])
        return len(children) - 1

    for node, members in forest.members.items():
        children[node][:3] = [search(node, np.unique(members))] * 3
    return np.array(features, INT32), np.array(thresholds), np.array(children, INT32)


def _leaves(b: Tracer, x: Var, forest: Forest) -> Var:
    """The leaf that each row reaches in each tree."""
    nodes = np.concatenate([forest.roots, forest.children.ravel()])
    if not len(forest.roots) or nodes.min() < 0 or nodes.max() >= len(forest.modes):
        raise ShapeError("a tree refers to a node that it does not have")
    if not (depth := forest.depth()):
        return b.constant(forest.roots, INT32).expand((x.shape[0], len(forest.roots)))
    features, thresholds, children = _by_outcome(forest)
    if features.min() < 0 or not len(features) == len(thresholds) == len(children):
        raise ShapeError("each node of a tree needs a threshold, and a feature that is not negative")
    needed = int(features.max()) + 1
    b.require(
        dims.at_least(x.shape[1], needed), "the trees read {} features, but there are {}", needed, x.shape[1]
    )
    return b.op.descend(
        x, forest.roots.astype(INT32), features, thresholds.astype(x.dtype), children, depth=depth
    )


def _scores(b: Tracer, x: Var, forest: Forest, votes: tuple[Array, ...], targets: int, aggregate: str) -> Var:
    """`votes` are parallel arrays of leaves, targets and weights."""
    check_choice("aggregate_function", aggregate, _AGGREGATES)
    x = as_rows(x).astype(FLOAT64 if FLOAT64 in (x.dtype, forest.thresholds.dtype) else FLOAT32)
    kind, (leaves, columns, weights) = _AGGREGATES[aggregate], votes
    nothing = identity(kind, x.dtype)
    b.usage.add_weight(weights)
    admit(len(forest.modes) * targets * x.dtype.itemsize)
    table = np.full((len(forest.modes), targets), nothing, x.dtype)
    COMBINERS[kind].at(table, (leaves, columns), weights.astype(x.dtype))
    scores = pick(reduce(b.op.index(table, _leaves(b, x, forest)), kind, [1]), 1, 0)
    if kind != "sum":
        return b.op.where(scores == nothing, 0, scores)
    return scores / len(forest.roots) if aggregate == "AVERAGE" else scores


def _flags(settings: Mapping[str, Any], count: int) -> Array:
    return np.array(settings.get("nodes_missing_value_tracks_true") or [0] * count, bool)


@composite("ai.onnx.ml::TreeEnsemble")
def tree_ensemble(
    b: Tracer,
    x: Var,
    *,
    n_targets: int,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **settings: Any,
) -> Var:
    """Branches and leaves are listed apart, and here the leaves are numbered after the branches."""
    modes, weights = settings["nodes_modes"], settings["leaf_weights"]
    for mode in np.unique(modes).tolist():
        check_choice("a node's mode", mode, range(len(_MODES)))
    leaves = len(modes) + np.arange(len(weights))

    def extended(values: Any, fill: float = 0) -> Array:
        array = np.asarray(values)
        return np.concatenate([array, np.full((len(leaves), *array.shape[1:]), fill, array.dtype)])

    def child(side: str) -> Array:
        ids = np.add(
            settings[f"nodes_{side}nodeids"], np.multiply(settings[f"nodes_{side}leafs"], len(modes))
        )
        return np.concatenate([ids, leaves])

    listed = settings.get("membership_values", np.empty(0))
    sets = (each[~np.isnan(each)] for each in np.split(listed, np.flatnonzero(np.isnan(listed)) + 1))
    forest = Forest(
        np.array(settings["tree_roots"]),
        extended(modes, _LEAF),
        extended(settings["nodes_featureids"]),
        extended(settings["nodes_splits"]),
        extended(_flags(settings, len(modes))),
        np.stack([child("false"), child("true")], 1),
        dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), sets, strict=False)),
    )
    votes = leaves, np.array(settings["leaf_targetids"]), weights
    scores = _scores(b, x, forest, votes, n_targets, list(_AGGREGATES)[aggregate_function])
    return transformed(b, scores, TRANSFORMS[post_transform]).astype(x.dtype)


def _numbers(settings: Mapping[str, Any], name: str) -> Array:
    return np.asarray(settings.get(f"{name}_as_tensor", np.array(settings.get(name, ()), FLOAT32)))


def _read_older(settings: Mapping[str, Any], role: str) -> tuple[Forest, tuple[Array, ...]]:
    """The older operators name a node by its tree and an id. Their votes' attributes start with `role`."""
    trees, names = settings["nodes_treeids"], (*_MODES[:_MEMBER], "LEAF")
    rows = {key: row for row, key in enumerate(zip(trees, settings["nodes_nodeids"], strict=True))}
    for mode in set(settings["nodes_modes"]):
        check_choice("a node's mode", mode, names)
    modes = np.array([_LEAF if mode == "LEAF" else _MODES.index(mode) for mode in settings["nodes_modes"]])

    def find(trees: Sequence[int], ids: Sequence[int]) -> Array:
        return np.array([rows.get(key, -1) for key in zip(trees, ids, strict=True)], np.intp)

    children = np.stack([find(trees, settings[f"nodes_{side}nodeids"]) for side in ("false", "true")], 1)
    children[modes == _LEAF] = np.flatnonzero(modes == _LEAF)[:, None]
    leaves = find(settings[f"{role}_treeids"], settings[f"{role}_nodeids"])
    if (children < 0).any() or (leaves < 0).any():
        raise ShapeError("a tree refers to a node that it does not have")
    roots, features = np.unique(trees, return_index=True)[1], np.array(settings["nodes_featureids"])
    forest = Forest(
        roots, modes, features, _numbers(settings, "nodes_values"), _flags(settings, len(modes)), children
    )
    return forest, (leaves, np.array(settings[f"{role}_ids"], np.intp), _numbers(settings, f"{role}_weights"))


@composite("ai.onnx.ml::TreeEnsembleRegressor")
def tree_ensemble_regressor(
    b: Tracer,
    x: Var,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **settings: Any,
) -> Var:
    scores = _scores(b, x, *_read_older(settings, "target"), n_targets, aggregate_function)
    base = _numbers(settings, "base_values").astype(scores.dtype)
    return transformed(b, scores + base if base.size else scores, post_transform).astype(FLOAT32)


@composite("ai.onnx.ml::TreeEnsembleClassifier")
def tree_ensemble_classifier(
    b: Tracer,
    x: Var,
    *,
    classlabels_strings: Sequence[str] = (),
    classlabels_int64s: Sequence[int] = (),
    post_transform: str = "NONE",
    **settings: Any,
) -> tuple[Var, Var]:
    forest, (leaves, columns, weights) = _read_older(settings, "class")
    classes, base = len(classlabels_strings or classlabels_int64s), _numbers(settings, "base_values")
    # With two classes, exporters vote only for the second: with its probability, or else its margin.
    one_sided = classes == 2 and len(np.unique(columns)) == 1
    if one_sided:
        classes, columns, base = 1, np.zeros_like(columns), base[-1:]
    scores = _scores(b, x, forest, (leaves, columns, weights), classes, "SUM")
    scores = scores + base.astype(scores.dtype) if base.size else scores
    if one_sided:
        is_probability = (weights >= 0).all() and post_transform in ("NONE", "PROBIT")
        scores = concat([1 - scores, scores], 1) if is_probability else both_sides(scores)
    label = best_label(b, scores, classlabels_strings, classlabels_int64s)
    return label, transformed(b, scores, post_transform).astype(FLOAT32)
