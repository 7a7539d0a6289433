"""Det, which runs on the host."""

import numpy as np

from graph.errors import ShapeError
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import FLOAT64, Array, TensorType
from graph.var import Var


@primitive("determinant", lambda b, x: TensorType(x.dtype, x.shape[:-2]))
def determinant(x: Array) -> Array:
    return np.asarray(np.linalg.det(x.astype(FLOAT64))).astype(x.dtype)


@composite("Det")
def det(b: Tracer, x: Var) -> Var:
    if x.rank < 2:
        raise ShapeError(f"expected matrices, not {x.type}")
    b.same(x.shape[-2], x.shape[-1], "a matrix of {} by {} is not square")
    return b.op.determinant(x)
