"""The operators of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import hybrid
from tests.operators.extensions import check_ml as check
from tests.operators.extensions import in_domain, run
from tests.operators.oracle import Input, assert_agrees, expected, ints, normal

X = Input(normal(30, 4), dynamic=(0,))
WORDS = Input(np.array([["b", "z"], ["a", "b"]], object))
MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


def test_numeric_features():
    check("Scaler", X, offset=floats(4), scale=floats(4, 1))
    check("Binarizer", X, threshold=0.3)
    check("ArrayFeatureExtractor", X, Input(ints(3, 0, 3)))
    check("FeatureVectorizer", X, X, inputdimensions=[2, 5])
    for norm in "MAX", "L1", "L2":
        check("Normalizer", Input(np.float32([[1, -4, 2], [0, 0, 0]])), norm=norm)
    holed = Input(np.float32([[np.nan, 1], [2, np.nan]]))
    check("Imputer", holed, imputed_value_floats=[5.0, 6.0], replaced_value_float=np.nan)
    check("Imputer", Input([[3, 1]]), imputed_value_int64s=[7], replaced_value_int64=3)


def test_categories():
    check("OneHotEncoder", WORDS, cats_strings=["a", "b"])
    check("OneHotEncoder", Input(np.float32([3, 5, 4])), cats_int64s=[5, 3])
    for x in WORDS, Input(ints(7, 9, 8)):
        check("CategoryMapper", x, cats_strings=["a", "b"], cats_int64s=[8, 7], default_string="?")
    keys = {"keys_floats": [1.0, np.nan], "values_int64s": [4, 5], "default_int64": 9}
    assert_agrees(
        *in_domain("ai.onnx.ml", "LabelEncoder", Input(np.float32([np.nan, 1, 2])), version=4, **keys)
    )
    assert_agrees(*in_domain("ai.onnx.ml", "LabelEncoder", WORDS, classes_strings=["a", "b"]))
    with pytest.raises(hybrid.NodeError, match="'z' is no known category"):
        run(*in_domain("ai.onnx.ml", "OneHotEncoder", WORDS, cats_strings=["a", "b"], zeros=0))


def test_zip_map():
    model, feeds = in_domain("ai.onnx.ml", "ZipMap", X, classlabels_strings=list("abcd"))
    assert run(model, feeds) == expected(model, feeds)


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 1, 0]}),
        ("CastMap", {"cast_to": "TO_INT64"}),
        ("CastMap", {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_maps_as_inputs(op, settings):
    model, _ = in_domain("ai.onnx.ml", op, X, **settings)
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, [])))
    feeds = {"x0": {3: 1.5, 1: 2.5}}
    np.testing.assert_array_equal(run(model, feeds), expected(model, feeds), strict=True)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_models(transform):
    weights = {"coefficients": floats(12), "intercepts": floats(3), "post_transform": transform}
    check("LinearRegressor", X, targets=3, **weights)
    check("LinearClassifier", X, classlabels_strings=list("abc"), outputs=2, **weights)


def test_probit_is_exact():
    model = in_domain(
        "ai.onnx.ml",
        "LinearRegressor",
        Input(np.float32([[0.975]])),
        coefficients=[1.0],
        post_transform="PROBIT",
    )
    assert_agrees(*model, [np.float32([[1.959964]])])


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("counts", [[2, 4], [2, 1, 3]])
def test_support_vector_machines(kernel, counts):
    machine = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": floats(24)}
    check(
        "SVMRegressor", X, n_supports=6, coefficients=floats(6), rho=[0.1], one_class=counts[1] % 2, **machine
    )
    pairs = len(counts) * (len(counts) - 1) // 2
    machine |= {
        "vectors_per_class": counts,
        "coefficients": floats(6 * len(counts) - 6),
        "rho": floats(pairs),
    }
    machine |= {"classlabels_ints": [5, 7, 9][: len(counts)], "outputs": 2}
    check("SVMClassifier", X, **machine)
    check("SVMClassifier", X, prob_a=floats(pairs, 1), prob_b=floats(pairs, 2), **machine)


def forest(role, targets, modes, *, positive=False):
    """Random trees of uneven depth, the first a lone leaf. Each leaf votes for all the targets."""
    rng, nodes, votes = np.random.default_rng(0), [], []
    for tree, size in enumerate([1, 5, 13, 9]):
        for node in range(size):
            is_leaf = 2 * node + 1 >= size
            test = "LEAF" if is_leaf else rng.choice(modes), rng.integers(4), float(rng.integers(-1, 2))
            nodes.append(
                (tree, node, *test, *([0, 0] if is_leaf else [2 * node + 1, 2 * node + 2]), node % 2)
            )
            weights = rng.uniform(0 if positive else -0.25, 0.25, len(targets))
            votes += [(tree, node, *vote) for vote in zip(targets, weights, strict=True)] * is_leaf
    names = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    return {
        **{
            f"nodes_{name}": column
            for name, column in zip(names.split(), zip(*nodes, strict=True), strict=True)
        },
        **{
            f"{role}_{name}": [vote[k] for vote in votes]
            for k, name in enumerate(["treeids", "nodeids", "ids", "weights"])
        },
    }


ROWS = Input(np.where(normal(60, 4, seed=1) > 1, np.nan, normal(60, 4).round()), dynamic=(0,))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("modes", [MODES[:1], MODES])
def test_tree_regressor(aggregate, modes):
    settings = {"n_targets": 3, "base_values": [0.5, 0.0, -0.5], "aggregate_function": aggregate}
    check("TreeEnsembleRegressor", ROWS, **settings, **forest("target", [0, 2], modes))


@pytest.mark.parametrize(
    ("labels", "targets", "positive", "settings"),
    [
        ("abc", [0, 1, 2], False, {"post_transform": "SOFTMAX", "base_values": [0.1, 0.0, -0.1]}),
        ("ab", [0], True, {}),
        ("ab", [0], False, {"post_transform": "LOGISTIC", "base_values": [0.1]}),
    ],
)
def test_tree_classifier(labels, targets, positive, settings):
    trees = forest("class", targets, MODES, positive=positive)
    check("TreeEnsembleClassifier", ROWS, classlabels_strings=list(labels), outputs=2, **settings, **trees)


def test_a_threshold_of_nan_is_neither_less_nor_greater():
    trees = forest("target", [0], MODES[2:4] + MODES)
    trees["nodes_values"] = [np.nan] * len(trees["nodes_modes"])
    check("TreeEnsembleRegressor", ROWS, n_targets=1, **trees)


def test_a_cycle_cannot_hide_behind_an_unknown_mode():
    trees = {f"nodes_{side}nodeids": [1, 0] for side in ("true", "false")}
    trees |= {f"nodes_{name}": [0, 0] for name in ("trueleafs", "falseleafs", "featureids")}
    trees |= {"nodes_modes": np.uint8([0, 7]), "nodes_splits": np.float32([0, 0]), "tree_roots": [0]}
    b = hybrid.GraphBuilder()
    ensemble, x = getattr(b.op, "ai.onnx.ml::TreeEnsemble"), b.input("x", np.float32, ["rows", 1])
    with pytest.raises(hybrid.ModelError, match="mode"):
        y = ensemble(x, n_targets=1, leaf_targetids=[0], leaf_weights=np.float32([1]), **trees)
        hybrid.load(b.build(y=y))


def test_a_tree_with_a_cycle_is_refused():
    trees = forest("target", [0], MODES)
    trees["nodes_truenodeids"] = [0] * len(trees["nodes_modes"])
    with pytest.raises(hybrid.ModelError, match="cycle"):
        hybrid.load(in_domain("ai.onnx.ml", "TreeEnsembleRegressor", ROWS, n_targets=1, **trees)[0])


@pytest.mark.parametrize("executor", ["native", "host"])
def test_trees_test_membership_of_large_sets(executor):
    """Eleven trees of one branch each, on more rows than a block has."""
    sets = [np.arange(k, 60, k + 2, dtype=np.float32)[::-1] for k in range(10)] + [np.empty(0, np.float32)]
    count = len(sets)
    x = np.append(np.arange(-1, 70, 0.5), np.nan).astype(np.float32)[:, None]
    b = hybrid.GraphBuilder()
    scores = getattr(b.op, "ai.onnx.ml::TreeEnsemble")(
        b.input("x", np.float32, ["rows", 1]),
        n_targets=count,
        tree_roots=list(range(count)),
        nodes_modes=np.full(count, 6, np.uint8),
        nodes_featureids=[0] * count,
        nodes_splits=np.zeros(count, np.float32),
        nodes_missing_value_tracks_true=[k % 2 for k in range(count)],
        nodes_truenodeids=list(range(count)),
        nodes_falsenodeids=[count] * count,
        nodes_trueleafs=[1] * count,
        nodes_falseleafs=[1] * count,
        leaf_targetids=[*range(count), 0],
        leaf_weights=np.float32([1] * count + [0]),
        membership_values=np.concatenate([np.append(each, np.float32(np.nan)) for each in sets]),
    )
    found = hybrid.load(b.build(y=scores), executor=executor).run_sync({"x": x})["y"]
    expected = np.hstack([np.isin(x, each) | np.isnan(x) & bool(k % 2) for k, each in enumerate(sets)])
    np.testing.assert_array_equal(found, expected)
