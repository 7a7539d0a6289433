"""Tree ensembles. Every row descends every tree at once, one level in each trip of a loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from graph import dims
from graph.allowance import admit
from graph.errors import ShapeError
from graph.ops.common import check_choice, concat, pick, positions, reduce
from graph.ops.ml_features import as_rows
from graph.ops.ml_models import TRANSFORMS, best_label, both_sides, transformed
from graph.primitives.control import trace_loop
from graph.primitives.indexing import COMBINERS
from graph.primitives.reduction import identity
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT32, Array
from graph.var import Var

_MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
_MEMBER, _LEAF = len(_MODES) - 1, len(_MODES)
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
    members: Array | None = None  # padded with NaN

    def depth(self) -> int:
        level = self.roots
        for depth in range(len(self.modes) + 1):
            level = np.unique(self.children[level[self.modes[level] != _LEAF]])
            if not len(level):
                return depth
        raise ShapeError("a tree has a cycle")


def _passes(b: Tracer, forest: Forest, node: Var, value: Var) -> Var:
    """Whether each value takes the true branch of its node. Only the modes in use cost anything."""
    limit = b.op.index(forest.thresholds.astype(value.dtype), node)
    comparisons = value.__le__, value.__lt__, value.__ge__, value.__gt__, value.__eq__, value.__ne__
    result = None
    for mode in np.unique(forest.modes[forest.modes != _LEAF]).tolist():
        if mode == _MEMBER and forest.members is not None:
            found = b.op.index(forest.members.astype(value.dtype), node) == value.reshape((*value.shape, 1))
            test = pick(reduce(found, "max", [2]), 2, 0)
        else:
            test = comparisons[mode](limit)
        result = test if result is None else b.op.where(b.op.index(forest.modes == mode, node), test, result)
    assert result is not None
    return (
        result | (value != value) & b.op.index(forest.nan_is_true, node)
        if forest.nan_is_true.any()
        else result
    )


def _leaves(b: Tracer, x: Var, forest: Forest) -> Var:
    """The leaf that each row reaches in each tree."""
    start = b.constant(forest.roots, INT32).expand((x.shape[0], len(forest.roots)))
    if not (depth := forest.depth()):
        return start
    is_branch = forest.modes != _LEAF
    features, children = (forest.features * is_branch).astype(INT32), forest.children.astype(INT32)
    needed = int(features.max()) + 1
    b.require(
        dims.at_least(x.shape[1], needed), "the trees read {} features, but there are {}", needed, x.shape[1]
    )

    def descend(_: Var, state: Sequence[Var]) -> list[Var]:
        value = b.op.index(x, *b.align(positions(b, start.shape, 0), b.op.index(features, state[0])))
        node = b.op.index(children, state[0], _passes(b, forest, state[0], value).astype(INT32))
        return [reduce(b.op.index(is_branch, node), "max", [0, 1]).reshape(()), node]

    return trace_loop(b, b.tensor_of(depth), b.constant(True), [start], descend)[0]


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
    leaves = len(modes) + np.arange(len(weights))

    def extended(values: Any, fill: float = 0) -> Array:
        array = np.asarray(values)
        return np.concatenate([array, np.full((len(leaves), *array.shape[1:]), fill, array.dtype)])

    def child(side: str) -> Array:
        ids = np.add(
            settings[f"nodes_{side}nodeids"], np.multiply(settings[f"nodes_{side}leafs"], len(modes))
        )
        return np.concatenate([ids, leaves])

    members = None
    if (listed := settings.get("membership_values")) is not None:
        sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
        members = np.full((len(modes), max(map(len, sets))), np.nan)
        for node, values in zip(np.flatnonzero(modes == _MEMBER), sets, strict=False):
            members[node, : len(values)] = values
    forest = Forest(
        np.array(settings["tree_roots"]),
        extended(modes, _LEAF),
        extended(settings["nodes_featureids"]),
        extended(settings["nodes_splits"]),
        extended(_flags(settings, len(modes))),
        np.stack([child("false"), child("true")], 1),
        None if members is None else extended(members, np.nan),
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
