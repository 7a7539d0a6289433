"""Normalisations, as plain reductions and arithmetic."""

from collections.abc import Collection, Sequence

from graph import dims
from graph.dtypes import dtype_of
from graph.errors import ShapeError
from graph.ops.common import check_choice, distinct_axes, in_float32, mean, reduce, stretch_to
from graph.registry import composite
from graph.tracer import Tracer
from graph.types import FLOAT64
from graph.var import Var


def _moments(x: Var, axes: Collection[int]) -> tuple[Var, Var, Var]:
    """The mean, the deviations from it, and the variance."""
    centre = mean(x, axes)
    deviation = x - centre
    return centre, deviation, mean(deviation * deviation, axes)


def _inverse_spread(variance: Var, epsilon: float) -> Var:
    return 1 / variance.apply("sqrt", variance + epsilon)


def _per_channel(b: Tracer, parameter: Var, x: Var) -> Var:
    """Shapes a parameter to broadcast from the channel axis on."""
    shaped = parameter.astype(x.dtype).reshape((*parameter.shape, *[1] * (x.rank - 1 - parameter.rank)))
    return stretch_to(b, shaped, x.shape)


def _stashed(x: Var, stash_type: int) -> Var:
    """Statistics are never computed in less than float32, nor in less than the input has."""
    return x.astype(FLOAT64) if dtype_of(stash_type) == FLOAT64 else x.widened()


@composite("BatchNormalization")
def batch_normalization(
    b: Tracer, x: Var, *parameters: Var, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Var]:
    y = x.widened()
    scale, bias, centre, variance = (_per_channel(b, parameter, y) for parameter in parameters)
    running = []
    if training_mode:
        centre, _, variance = _moments(y, [0, *range(2, x.rank)])
        for old, new in zip(parameters[2:], (centre, variance), strict=True):
            blend = old.astype(y.dtype) * momentum + new.reshape(old.shape) * (1 - momentum)
            running.append(blend.astype(old.dtype))
    factor = scale * _inverse_spread(variance, epsilon)
    return [(y * factor + (bias - centre * factor)).narrowed(x.dtype), *running]


@composite("InstanceNormalization")
@in_float32
def instance_normalization(b: Tracer, x: Var, scale: Var, bias: Var, *, epsilon: float = 1e-5) -> Var:
    _, deviation, variance = _moments(x, range(2, x.rank))
    factor = _per_channel(b, scale, x) * _inverse_spread(variance, epsilon)
    return deviation * factor + _per_channel(b, bias, x)


@composite("GroupNormalization")
@in_float32
def group_normalization(
    b: Tracer, x: Var, scale: Var, bias: Var, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Var:
    groups = _stashed(x, stash_type).reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    _, deviation, variance = _moments(groups, range(2, groups.rank))
    y = (deviation * _inverse_spread(variance, epsilon)).reshape(x.shape).astype(x.dtype)
    return y * _per_channel(b, scale, x) + _per_channel(b, bias, x)


@composite("LayerNormalization")
def layer_normalization(
    b: Tracer,
    x: Var,
    scale: Var,
    bias: Var | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Var]:
    centre, deviation, variance = _moments(_stashed(x, stash_type), range(x.axis(axis), x.rank))
    inverse = _inverse_spread(variance, epsilon)
    y = deviation * inverse * stretch_to(b, scale.astype(inverse.dtype), x.shape)
    if bias is not None:
        y += stretch_to(b, bias.astype(y.dtype), x.shape)
    return [y.narrowed(x.dtype), centre.astype(dtype_of(stash_type)), inverse.astype(dtype_of(stash_type))]


@composite("RMSNormalization")
def rms_normalization(
    b: Tracer, x: Var, scale: Var, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Var:
    y = _stashed(x, stash_type)
    y *= _inverse_spread(mean(y * y, range(x.axis(axis), x.rank)), epsilon)
    return (y * stretch_to(b, scale.astype(y.dtype), x.shape)).narrowed(scale.dtype)


@composite("MeanVarianceNormalization")
@in_float32
def mean_variance_normalization(
    b: Tracer, x: Var, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Var:
    _, deviation, variance = _moments(x, distinct_axes(axes or range(x.rank), x.rank))
    return deviation / (b.op.sqrt(variance) + epsilon)


@composite("LpNormalization")
@in_float32
def lp_normalization(b: Tracer, x: Var, *, axis: int = -1, p: int = 2) -> Var:
    check_choice("p", p, (1, 2))
    norm = reduce(abs(x) if p == 1 else x * x, "sum", [x.axis(axis)])
    return b.op.where(norm == 0, 0, x / (norm if p == 1 else b.op.sqrt(norm)))


@composite("LRN")
@in_float32
def local_response_normalization(
    b: Tracer, x: Var, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Var:
    if x.rank < 2:
        raise ShapeError("the input has no channel axis")
    squares = (x * x).reshape((x.shape[0], 1, x.shape[1], dims.product(x.shape[2:])))
    pads = {"before": ((size - 1) // 2, 0), "after": (size // 2, 0)}
    total = b.op.pool(squares, kind="sum", window=(size, 1), strides=(1, 1), dilations=(1, 1), **pads)
    return x / (total.reshape(x.shape) * (alpha / size) + bias) ** beta
