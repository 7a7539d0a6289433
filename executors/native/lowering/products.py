"""Rules for matrix products."""

import numpy as np
from attrs import evolve, fields

from executors.native.kernels.balance import balanced
from executors.native.kernels.contraction import Contraction
from executors.native.kernels.paired import PairedContraction, factor_table, paired_tile, pays
from executors.native.kernels.tile import choose_tile, integer_group
from executors.native.lowering.basic import padded, reduced, widened
from executors.native.lowering.context import Lowering, lowers, shape_of
from executors.native.lowering.tensors import Tensor, axes_of
from executors.native.scalars import (
    Buffer,
    Scalar,
    axis_symbol,
    axis_symbols,
    cast,
    external,
    literal,
    number,
    parts,
    positions,
    substitution,
)
from executors.native.statements import Axes, merge_axes, volume
from graph import dims
from graph.dims import Call, Shape, Symbol
from graph.ir import Constant, Node, Value
from graph.types import FLOAT32, INT32, Array, DType

_LIGHT = ("number", "add", "sub", "mul", "cast")


def converted(x: Tensor, dtype: DType) -> Tensor:
    return Tensor(x.shape, cast(x.element, dtype))


def with_weights(lw: Lowering, kernel: Contraction, value: Value, matrices: Array) -> Contraction:
    """Packs constant matrices of shape [count, depth, columns], once however many nodes use them."""
    tile, (_, depth, columns) = kernel.tile.storing(matrices), matrices.shape
    pairs = pays(kernel, depth, columns, lw.most_results.get(value, 0))
    tap = depth // literal(volume(kernel.taps))  # `kernel.depth` may be a symbol, which a check ties to this
    key = value, matrices.shape, matrices.strides, tile, pairs and tap
    if key not in lw.packed:
        weights = balanced(matrices[0].astype(FLOAT32, copy=False), tap) if pairs else None
        if weights and (tile == tile.widened or kernel.tile.storing(weights.matrix) == tile):
            lw.packed[key] = external(paired_tile(tile, columns).pack(weights.matrix[None]))
            lw.packed[key, "factors"] = external(factor_table(weights, tap))
        else:
            lw.packed[key] = external(tile.pack(matrices))
    kernel.packed, kernel.tile = lw.packed[key], tile
    if (factors := lw.packed.get((key, "factors"))) is None:
        return kernel
    kernel.tile, kernel.depth = paired_tile(tile, columns), tap
    settings = {each.name: getattr(kernel, each.name) for each in fields(Contraction) if each.init}
    return PairedContraction(**settings, factors=factors)


def _product(lw: Lowering, x: Tensor, y: Tensor, weights: Value | None, shape: Shape, dtype: DType) -> Tensor:
    """`x @ y`, accumulated in `dtype`. `weights` is the constant behind `y`, if that is a plain matrix."""
    kernel = _contraction(lw, x, y, shape, dtype)
    if isinstance(weights, Constant):
        kernel = with_weights(lw, kernel, weights, weights.data.reshape(1, *weights.data.shape[-2:]))
    lw.add(kernel)
    return Tensor.dense(kernel.result, shape)


def split_repeats(axes: Axes, left: Scalar, right: Scalar) -> tuple[Axes, Scalar, Scalar]:
    """Splits an axis along which the right operand repeats, as grouped heads do. The repeats then count as rows."""
    atoms = {atom for dim in positions([right]) for monomial, _ in dims.terms_of(dim) for atom in monomial}
    for position, (symbol, extent) in enumerate(axes):
        for atom in atoms:
            if not isinstance(atom, Call) or (atom.function, atom.args[0]) != ("floordiv", symbol):
                continue
            if isinstance(times := atom.args[1], int) and extent % times == 0:
                repeat = Symbol("@repeat", 0, times - 1)
                split = substitution({symbol: symbol * times + repeat})
                halves = (symbol, extent // times), (repeat, times)
                if halves[0][1] != 1 and repeat not in split(right).symbols:
                    return (*axes[:position], *halves, *axes[position + 1 :]), split(left), split(right)
    return axes, left, right


def _contraction(lw: Lowering, x: Tensor, y: Tensor, shape: Shape, dtype: DType) -> Contraction:
    rank, depth, columns = len(shape), x.shape[-1], shape[-1]
    x = lw.strided(x, (), x.rank - 1)
    leading = axes_of((*shape[:-1], 1))
    row, step = axis_symbol(1), axis_symbol(rank)
    left, right = x.at([*x.symbols[:-1], 0]), y.at([*y.symbols[:-2], step, axis_symbol(0)])
    leading, left, right = split_repeats(leading, left, right)
    shared = max(
        (k + 1 for k, (symbol, _) in enumerate(leading) if symbol is not row and symbol in right.symbols),
        default=0,
    )
    rows, dropped = merge_axes(leading[shared:], [left.offset])
    tile = choose_tile(lw.target, dtype, columns, x.dtype)
    left, batch = substitution(dropped)(left), leading[:shared]
    return Contraction(Buffer(dtype, shape), tile, left, right, batch, rows, (), depth, step, columns)


def dot(lw: Lowering, x: Tensor, y: Tensor, shape: Shape) -> Tensor:
    """A product with one row or column, as a reduction, which packs nothing."""
    full = (*shape[:-1], x.shape[-1], shape[-1])
    *batch, row, step, column = axis_symbols(len(full))
    left = x.moved(full, [*batch[len(batch) - x.rank + 2 :], row, step])
    right = y.moved(full, [*batch[len(batch) - y.rank + 2 :], step, column])
    return lw.reshape(
        reduced(
            lw, Tensor(full, Scalar("mul", x.dtype, (left.element, right.element))), "sum", [len(full) - 2]
        ),
        shape,
    )


def _is_matrix(value: Value | None) -> bool:
    return isinstance(value, Constant) and value.data.size > 0 and dims.product(value.data.shape[:-2]) == 1


def _swapped(x: Tensor) -> Tensor:
    return x.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2])


@lowers("matmul")
def matmul(lw: Lowering, node: Node, x: Tensor, y: Tensor) -> Tensor:
    (left, right), shape, dtype = node.inputs, shape_of(node.outputs[0]), x.dtype
    x, y = widened(x), widened(y)
    if _is_matrix(right) and shape[-1] != 1:
        result = _product(lw, x, y, right, shape, x.dtype)
    elif isinstance(left, Constant) and _is_matrix(left) and shape[-2] != 1:
        flipped = Constant.of(left.data.swapaxes(-1, -2))
        result = _swapped(
            _product(lw, _swapped(y), _swapped(x), flipped, (*shape[:-2], shape[-1], shape[-2]), x.dtype)
        )
    elif 1 in shape[-2:] or 0 in (*shape, x.shape[-1]):
        result = dot(lw, x if shape[-1] == 1 else lw.view(x), y if shape[-2] == 1 else lw.view(y), shape)
    else:
        # Packing can scale or shift what it copies at no cost.
        pieces = parts([y.element])
        light = len(pieces) <= 5 and all(each.is_view or each.op in _LIGHT for each in pieces)
        result = _product(lw, x, y if light else lw.view(y), None, shape, x.dtype)
    return converted(result, dtype)


@lowers("matmul_coded")
def matmul_coded(lw: Lowering, node: Node, x: Tensor, codes: Tensor, *_: Tensor, bits: int) -> Tensor:
    shape, arrays = shape_of(node.outputs[0]), [v.data for v in node.inputs[1:] if isinstance(v, Constant)]
    kernel = _contraction(lw, x, Tensor((x.shape[-1], shape[-1]), number(0, FLOAT32)), shape, FLOAT32)
    kernel.tile = evolve(kernel.tile, block=arrays[0].shape[1], bits=bits)
    kernel.packed = external(kernel.tile.pack_codes(*arrays))
    lw.add(kernel)
    return Tensor.dense(kernel.result, shape)


@lowers("matmul_integer")
def matmul_integer(lw: Lowering, node: Node, x: Tensor, y: Tensor) -> Tensor:
    shape, weights, group = shape_of(node.outputs[0]), node.inputs[1], 1
    if 0 in (*shape, x.shape[-1]):
        return Tensor(shape, number(0, INT32))
    if isinstance(weights, Constant) and _is_matrix(weights):
        group = integer_group(lw.target, weights.data.reshape(weights.data.shape[-2:]))
    if group == 1:
        return _product(lw, converted(x, INT32), converted(lw.view(y), INT32), None, shape, INT32)
    x = converted(x, np.dtype(np.uint8 if group == 4 else np.int16))
    if (spare := -y.shape[-2] % group) != 0:
        nothing = (0,) * x.rank
        x = padded(lw, x, number(0, x.dtype), nothing, (*nothing[1:], spare), "constant", range(x.rank))
    return _product(lw, x, y, node.inputs[1], shape, INT32)
