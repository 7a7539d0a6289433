"""Matrix products."""

from graph.errors import ShapeError
from graph.ops.common import check_rank, in_float32, move_axis, stretch_to
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT64, is_float
from graph.var import Var


def contract(b: Tracer, x: Var, y: Var, op: str = "matmul") -> Var:
    """NumPy's `matmul`, vectors included, through the primitive `op`."""
    if not x.rank or not y.rank:
        raise ShapeError("a scalar is no matrix")
    left = x if x.rank > 1 else x.reshape((1, x.size))
    right = y if y.rank > 1 else y.reshape((y.size, 1))
    product = x.apply(op, *b.align(left, right, keep=2))
    *batch, rows, columns = product.shape
    return product.reshape([*batch, *[rows] * (x.rank > 1), *[columns] * (y.rank > 1)])


@composite("MatMul")
@in_float32
def matmul(b: Tracer, x: Var, y: Var) -> Var:
    return contract(b, x, y)


def _scaled(x: Var, factor: float) -> Var:
    if is_float(x.dtype) or factor == int(factor) >= 0:
        return x * factor
    return (x.astype(FLOAT64) * factor).astype(x.dtype)


@composite("Gemm")
@in_float32
def gemm(
    b: Tracer,
    x: Var,
    y: Var,
    bias: Var | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Var:
    check_rank("B", y, 2)
    x = move_axis(x, -1, -2) if transA and x.rank > 1 else x
    product = _scaled(contract(b, x, y.transpose((1, 0)) if transB else y), alpha)
    if bias is None or beta == 0:
        return product
    return product + stretch_to(b, _scaled(bias, beta), product.shape)
