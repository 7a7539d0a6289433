"""The operators of ai.onnx.ml that prepare features. A map is a Python dict."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graph.errors import ShapeError
from graph.ops.common import check_choice, check_rank, concat, pad_or_crop, reduce
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import FLOAT32, FLOAT64, INT64, STRING, Array, DType, SequenceType, TensorType, is_float
from graph.var import Var

_LISTED = {"strings": STRING, "int64s": INT64, "floats": FLOAT32}


def as_rows(x: Var) -> Var:
    """A vector is one sample."""
    check_rank("the input", x, 1, 2)
    return x if x.rank == 2 else x.reshape((1, x.size))


def _key(item: Any) -> Any:
    """NaN is a key like any other."""
    return None if isinstance(item, float) and math.isnan(item) else item


@primitive("find_keys", lambda b, x, **settings: TensorType(INT64, x.shape))
def find_keys(x: Array, *, table: Mapping[Any, int], missing: int | None) -> Array:
    found = [table.get(_key(item), missing) for item in x.ravel().tolist()]
    if missing is None and None in found:
        raise ValueError(f"{x.ravel().tolist()[found.index(None)]!r} is no known category")
    return np.array(found, INT64).reshape(x.shape)


def _find(b: Tracer, x: Var, keys: Array, *, strict: bool = False) -> Var:
    """The position of each element among the keys. A missing one gets their count, unless `strict`."""
    if (x.dtype == STRING) != (keys.dtype == STRING):
        raise ShapeError(f"cannot look up {x.dtype.name} among keys of {keys.dtype.name}")
    table = {_key(key): position for position, key in enumerate(keys.tolist())}
    return b.op.find_keys(x, table=table, missing=None if strict else len(keys))


@composite("ai.onnx.ml::LabelEncoder")
def label_encoder(b: Tracer, x: Var, *, classes_strings: Sequence[str] = (), **settings: Any) -> Var:
    if classes_strings:  # the first version
        numbers = range(len(classes_strings))
        return category_mapper(b, x, cats_strings=classes_strings, cats_int64s=numbers, **settings)

    def listed(role: str) -> Array:
        for suffix, dtype in {**_LISTED, "tensor": None}.items():
            if f"{role}_{suffix}" in settings:
                return np.asarray(settings[f"{role}_{suffix}"], dtype)
        raise ShapeError(f"it has no {role}")

    keys, values = listed("keys"), listed("values")
    b.same(len(keys), len(values), "there are {} keys, but {} values")
    name, default = ("float", -0.0) if is_float(values.dtype) else ("int64", -1)
    given = (
        settings.get("default_string", "_Unused")
        if values.dtype == STRING
        else settings.get(f"default_{name}", default)
    )
    fallback = np.asarray(settings.get("default_tensor", given), values.dtype).reshape(1)
    return b.op.index(np.concatenate([values, fallback]), _find(b, x, keys))


@composite("ai.onnx.ml::CategoryMapper")
def category_mapper(
    b: Tracer, x: Var, *, cats_strings: Sequence[str], cats_int64s: Sequence[int], **defaults: Any
) -> Var:
    if x.dtype == STRING:
        return label_encoder(b, x, keys_strings=cats_strings, values_int64s=cats_int64s, **defaults)
    return label_encoder(b, x, keys_int64s=cats_int64s, values_strings=cats_strings, **defaults)


@composite("ai.onnx.ml::OneHotEncoder")
def one_hot_encoder(
    b: Tracer, x: Var, *, cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Var:
    categories = np.array(cats_strings, STRING) if cats_strings else np.array(cats_int64s, INT64)
    x = x if x.dtype == STRING else x.astype(INT64)
    if cats_strings or not zeros:
        x, categories = _find(b, x, categories, strict=not zeros), np.arange(len(categories))
    return (x.reshape((*x.shape, 1)) == categories).astype(FLOAT32)


@composite("ai.onnx.ml::ArrayFeatureExtractor")
def array_feature_extractor(b: Tracer, x: Var, indices: Var) -> Var:
    return b.op.Gather(x if x.rank > 1 else as_rows(x), indices.reshape((indices.size,)), axis=-1)


@composite("ai.onnx.ml::Binarizer")
def binarizer(b: Tracer, x: Var, *, threshold: float = 0.0) -> Var:
    return ((x if is_float(x.dtype) else x.astype(FLOAT64)) > threshold).astype(x.dtype)


@composite("ai.onnx.ml::Scaler")
def scaler(b: Tracer, x: Var, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Var:
    x = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
    return ((x - np.array(offset, x.dtype)) * np.array(scale, x.dtype)).astype(FLOAT32)


@composite("ai.onnx.ml::Imputer")
def imputer(
    b: Tracer,
    x: Var,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Var:
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    values = np.array(imputed_value_floats if is_float(x.dtype) else imputed_value_int64s, x.dtype)
    return b.op.where(x != x if math.isnan(replaced) else x == replaced, values, x)


@composite("ai.onnx.ml::Normalizer")
def normalizer(b: Tracer, x: Var, *, norm: str = "MAX") -> Var:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    x, last = x.astype(FLOAT32), [x.axis(-1)]
    if norm == "L2":
        divisor = b.op.sqrt(reduce(x * x, "sum", last))
    else:
        divisor = reduce(x, "max", last) if norm == "MAX" else reduce(abs(x), "sum", last)
    return x / b.op.where(divisor == 0, 1, divisor)


@composite("ai.onnx.ml::FeatureVectorizer")
def feature_vectorizer(b: Tracer, *inputs: Var, inputdimensions: Sequence[int]) -> Var:
    rows = (b.op.Flatten(x if x.rank > 1 else as_rows(x)).astype(FLOAT32) for x in inputs)
    pairs = zip(rows, inputdimensions, strict=True)
    return concat([pad_or_crop(b, x, (0, 0), (0, width - x.shape[1])) for x, width in pairs], 1)


def _mapping(given: Any) -> Mapping[Any, Any]:
    mapping = given.item() if isinstance(given, np.ndarray) else given
    if not isinstance(mapping, Mapping):
        raise ValueError(f"expected a dict, not {type(mapping).__name__}")
    return mapping


def map_row_type(b: Tracer, x: Var, *, keys: Sequence[Any] | None, dtype: DType) -> TensorType:
    return TensorType(dtype, (1, b.fresh() if keys is None else len(keys)))


@primitive("map_to_row", map_row_type)
def map_to_row(x: Any, *, keys: Sequence[Any] | None, dtype: DType) -> Array:
    """The values at the keys, or all values in the order of their keys."""
    mapping, convert = _mapping(x), str if dtype == STRING else float if is_float(dtype) else int
    wanted = sorted(mapping) if keys is None else keys
    return np.array([[convert(mapping[key]) if key in mapping else convert() for key in wanted]], dtype)


@composite("ai.onnx.ml::DictVectorizer")
def dict_vectorizer(
    b: Tracer, x: Var, *, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()
) -> Var:
    """A dict does not show its declared value type, so this takes it to be float32, as skl2onnx writes."""
    return b.op.map_to_row(x, keys=tuple(string_vocabulary or int64_vocabulary), dtype=FLOAT32)


@composite("ai.onnx.ml::CastMap")
def cast_map(
    b: Tracer, x: Var, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Var:
    dtypes = {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}
    check_choice("cast_to", cast_to, dtypes)
    check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    return b.op.map_to_row(x, keys=None if map_form == "DENSE" else range(max_map), dtype=dtypes[cast_to])


@primitive("rows_to_maps", lambda b, x, *, keys: SequenceType(STRING))
def rows_to_maps(x: Array, *, keys: Sequence[Any]) -> list[dict[Any, float]]:
    return [dict(zip(keys, row, strict=True)) for row in x.tolist()]


@composite("ai.onnx.ml::ZipMap")
def zip_map(
    b: Tracer, x: Var, *, classlabels_strings: Sequence[str] = (), classlabels_int64s: Sequence[int] = ()
) -> Var:
    keys, rows = tuple(classlabels_strings or classlabels_int64s), as_rows(x)
    b.same(rows.shape[1], len(keys), "there are {} scores for {} labels")
    return b.op.rows_to_maps(rows, keys=keys)
