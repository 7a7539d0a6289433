"""Applications of each operator: ONNX's own node tests, and ours for the operators that those leave out."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

ML, MICROSOFT = "ai.onnx.ml::", "com.microsoft::"
OPSETS = [helper.make_opsetid(*entry) for entry in [("", 21), (ML[:-2], 3), (MICROSOFT[:-2], 1)]]


class Sample(NamedTuple):
    """A model of one node, and a value for each of its inputs."""

    model: onnx.ModelProto
    values: dict[str, Any]

    @property
    def operator(self) -> str:
        (node,) = self.model.graph.node
        return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def ones(*shape: int, dtype: str = "f4") -> np.ndarray:
    return np.ones(shape, dtype)


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, dict):
        return helper.make_value_info(
            name, helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
        )
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, onnx.TensorProto.FLOAT, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _sample(name: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Sample:
    domain, _, op = name.rpartition("::")
    inputs = ["" if value is None else f"x{k}" for k, value in enumerate(operands)]
    values = {key: value for key, value in zip(inputs, operands, strict=True) if key}
    node = helper.make_node(op, inputs, [f"y{k}" for k in range(outputs)], domain=domain, **attributes)
    results = list(map(helper.make_empty_tensor_value_info, node.output))
    graph = helper.make_graph([node], op, [_declare(*item) for item in values.items()], results)
    return Sample(helper.make_model(graph, opset_imports=OPSETS), values)


def _standard() -> Iterator[Sample]:
    x, index = ones(2, 4), ones(dtype="i8")
    yield _sample("MaxRoiPool", ones(2, 2, 8, 8), ones(3, 5), pooled_shape=[2, 2])
    yield _sample("SimplifiedLayerNormalization", x, ones(4))
    for op in "RandomNormal", "RandomUniform":
        yield _sample(op, shape=[2, 4])
    for op in "RandomNormalLike", "RandomUniformLike", "Multinomial", "Optional", "SequenceConstruct":
        yield _sample(op, x)
    for op in "SequenceAt", "SequenceErase":
        yield _sample(op, [x, x], index)
    yield _sample("SequenceEmpty")
    yield _sample("SequenceLength", [x])
    yield _sample("ConcatFromSequence", [x, x], axis=0)


def _machine_learning() -> Iterator[Sample]:
    x, four, labels = ones(3, 4), [1.0] * 4, [0, 1]
    yield _sample(ML + "CastMap", {0: 1.0})
    yield _sample(ML + "DictVectorizer", {0: 1.0}, int64_vocabulary=labels)
    yield _sample(ML + "CategoryMapper", ones(3, dtype="i8"), cats_strings=["a", "b"], cats_int64s=labels)
    yield _sample(ML + "FeatureVectorizer", x, x, inputdimensions=[4, 4])
    yield _sample(ML + "Imputer", x, imputed_value_floats=four)
    yield _sample(ML + "LabelEncoder", ones(3, dtype="i8"), keys_int64s=labels, values_int64s=labels)
    yield _sample(ML + "Normalizer", x)
    yield _sample(ML + "OneHotEncoder", ones(3, dtype="i8"), cats_int64s=labels)
    yield _sample(ML + "Scaler", x, offset=four, scale=four)
    yield _sample(ML + "ZipMap", ones(3, 2), classlabels_int64s=labels)
    yield _sample(ML + "LinearRegressor", x, coefficients=four, intercepts=[0.0])
    classes = {"classlabels_ints": labels, "outputs": 2}
    yield _sample(ML + "LinearClassifier", x, coefficients=four * 2, intercepts=four[:2], **classes)
    machine = {"kernel_type": "RBF", "kernel_params": four[:3], "support_vectors": four * 2}
    machine |= {"coefficients": four[:2], "rho": [0.0]}
    yield _sample(ML + "SVMRegressor", x, n_supports=2, **machine)
    yield _sample(ML + "SVMClassifier", x, vectors_per_class=[1, 1], **machine, **classes)
    stump = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": four[:3]}
    stump |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    votes = {"treeids": [0, 0], "nodeids": [1, 2], "ids": labels, "weights": four[:2]}
    for op, role, settings in (
        ("TreeEnsembleRegressor", "target", {"n_targets": 2}),
        ("TreeEnsembleClassifier", "class", {"classlabels_int64s": labels, "outputs": 2}),
    ):
        tree = {f"nodes_{k}": v for k, v in stump.items()} | {f"{role}_{k}": v for k, v in votes.items()}
        yield _sample(ML + op, x, **tree, **settings)


def _microsoft() -> Iterator[Sample]:
    x, row, scale, ids = ones(2, 3, 16), ones(16), ones(), ones(2, 3, dtype="i4")
    codes, weights, past = ones(2, 3, 16, dtype="u1"), ones(16, 48, dtype="i1"), ones(2, 1, 4, 16)
    for op in "Gelu", "FastGelu", "QuickGelu":
        yield _sample(MICROSOFT + op, x)
    for op in "SkipLayerNormalization", "SkipSimplifiedLayerNormalization":
        yield _sample(MICROSOFT + op, x, x, row)
    yield _sample(MICROSOFT + "BiasGelu", x, row)
    yield _sample(MICROSOFT + "FusedMatMul", x, x, transB=1)
    yield _sample(MICROSOFT + "EmbedLayerNormalization", ids, ids, *[ones(4, 16)] * 3, row, row, ids)
    yield _sample(MICROSOFT + "RotaryEmbedding", x, ids.astype("i8"), ones(4, 8), ones(4, 8))
    yield _sample(MICROSOFT + "Attention", x, ones(16, 48), ones(48), ids, num_heads=2)
    yield _sample(MICROSOFT + "QAttention", codes, weights, ones(48), scale, scale, num_heads=2)
    yield _sample(MICROSOFT + "MultiHeadAttention", x, x, x, num_heads=2)
    lengths = np.int32([6, 6]), np.array(7, np.int32)
    heads = {"num_heads": 1, "kv_num_heads": 1, "outputs": 3}
    yield _sample(MICROSOFT + "GroupQueryAttention", x, x, x, past, past, *lengths, **heads)
    yield _sample(MICROSOFT + "QuantizeLinear", x, scale)
    yield _sample(MICROSOFT + "DequantizeLinear", codes, scale)
    yield _sample(MICROSOFT + "DynamicQuantizeMatMul", x, weights, scale)
    yield _sample(MICROSOFT + "MatMulIntegerToFloat", codes, weights, scale, scale)
    yield _sample(MICROSOFT + "MatMulNBits", x, ones(5, 1, 8, dtype="u1"), ones(5), K=16, N=5, block_size=16)
    yield _sample(MICROSOFT + "GatherBlockQuantized", ones(4, 8, dtype="u1"), ids, ones(4, 1), block_size=16)
    words = {"mark": 0, "mincharnum": 1, "pad_value": "#", "separators": [" "]}
    yield _sample(MICROSOFT + "Tokenizer", np.array(["a b"], object), **words)


def samples() -> Iterator[Sample]:
    with warnings.catch_warnings(action="ignore"):  # making the cases overflows on purpose
        cases = load_model_tests(kind="node")
    for case in cases:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            given = (
                numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v
                for v in case.data_sets[0][0]
            )
            names = (value.name for value in case.model.graph.input)
            yield Sample(case.model, dict(zip(names, given, strict=False)))
    yield from (*_standard(), *_machine_learning(), *_microsoft())
