"""FlexAttention, and its core, which the attention operators of com.microsoft share."""

from collections.abc import Callable

from graph import dims
from graph.dtypes import dtype_of
from graph.errors import ShapeError
from graph.ir import Graph
from graph.ops.common import check_rank, move_axis
from graph.ops.linear import contract
from graph.registry import composite
from graph.tracer import Tracer
from graph.var import Var


def attend(b: Tracer, q: Var, k: Var, v: Var, scale: float | None, weigh: Callable[[Var], Var]) -> Var:
    """Operands are [batch, heads, positions, width]. `weigh` turns scaled scores into weights."""
    for name, operand in zip("QKV", (q, k, v), strict=True):
        check_rank(name, operand, 4)
    (batch, heads, length, width), (_, shared, total, _) = q.shape, k.shape
    b.require(dims.equal(heads % shared, 0), "{} query heads cannot share {} key heads", heads, shared)
    # The queries of a group stack into one matrix, so that its keys are read once and never repeated.
    rows = heads // shared * length
    scores = contract(b, q.widened().reshape((batch, shared, rows, width)), move_axis(k.widened(), 3, 2))
    scores = scores * (1 / b.op.sqrt(b.tensor_of(width).astype(scores.dtype)) if scale is None else scale)
    weights = weigh(scores.reshape((batch, heads, length, total))).astype(scores.dtype)
    y = contract(b, weights.reshape((batch, shared, rows, total)), v.widened())
    return y.reshape((batch, heads, length, v.shape[3])).astype(q.dtype)


@composite("ai.onnx.preview::FlexAttention")
def flex_attention(
    b: Tracer,
    q: Var,
    k: Var,
    v: Var,
    *captured: Var,
    scale: float | None = None,
    score_mod: Graph | None = None,
    prob_mod: Graph | None = None,
    softmax_precision: int = 0,
    captures: int = 0,
) -> Var:
    def modified(x: Var, graph: Graph | None, name: str) -> Var:
        if graph is None:
            return x
        if len(graph.outputs) != 1:
            raise ShapeError(f"{name} must give one output")
        return b.inline(graph, [x, *captured], f"{name} of {b.origin}")[0]

    def weigh(scores: Var) -> Var:
        scores = scores.astype(dtype_of(softmax_precision or scores.dtype))
        return modified(b.op.Softmax(modified(scores, score_mod, "score_mod")), prob_mod, "prob_mod")

    return attend(b, q, k, v, scale, weigh)
