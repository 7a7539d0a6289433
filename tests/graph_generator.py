"""Writes random graphs of ONNX operators whose results do not depend on the order of sums.

Every float is a whole number, NaN or infinite, apart from the outputs that `rounded` names.
"""

from contextlib import suppress
from random import Random

import numpy as np

from graph import dims
from graph.builder import GraphBuilder
from graph.errors import ModelError
from graph.types import TensorType

NAMES = "abc"
LITERALS = (1, 1, 2, 2, 3, 3, 4, 5, 8, 16, 17, 40, 64)
SIZES = (0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 16, 19, 33)
DTYPES = ("float32",) * 8 + ("float64", "int64", "int32", "int8", "uint8", "int16")
MAX_RANK, MAX_ELEMENTS = 5, 60_000
FIRST, LAST = -(2**63), 2**63 - 1


class Generator:
    def __init__(self, seed):
        self.b, self.r = GraphBuilder(), Random(seed)
        self.inputs, self.rounded, self.depth = {}, {}, 0
        self.symbols = {dims.Symbol(name) for name in NAMES}
        axes = (self.r.choice([*NAMES, *NAMES, *self.r.sample(LITERALS, 5)]) for _ in range(4))
        shape = [dims.Symbol(axis) if isinstance(axis, str) else axis for axis in axes]
        shape = shape[: self.r.choice([1, 2, 2, 3, 3, 4])]
        self.pool = [self.input(self.r.choice(DTYPES), shape)]

    def graph(self, seeds):
        for seed in seeds:
            self.r = Random(seed)
            self.step()
        outputs = {f"y{k}": x for k, x in enumerate([self.pool[-1], *self.some(self.pool, 0.25)])}
        if (x := self.pool[-1]).dtype == np.float32 and x.rank and self.r.random() < 0.3:
            self.rounded["softmax"] = self.axis(x)
            outputs["softmax"] = self.b.op.Softmax(x, axis=self.rounded["softmax"])
        return self.b.build(outputs)

    def feeds(self, seed):
        """An unnamed axis is sometimes 1, so that it must broadcast."""
        r, rng, feeds = Random(seed), np.random.default_rng(seed), {}
        sizes = {dims.Symbol(name): r.choice(SIZES) for name in NAMES}
        for name, (dtype, shape, loose) in self.inputs.items():
            actual = [max(dims.evaluate(size, sizes), 0) for size in shape]
            actual = [1 if axis in loose and r.random() < 0.3 else size for axis, size in enumerate(actual)]
            feeds[name] = data = np.array(rng.integers(-3, 4, actual)).astype(dtype)
            if data.dtype.kind == "f" and data.size and r.random() < 0.2:
                data.flat[rng.integers(data.size, size=2)] = r.choices([np.nan, np.inf, -np.inf], k=2)
        return feeds

    def input(self, dtype, shape, stretch=0.0):
        name = f"x{len(self.inputs)}"
        loose = self.some(range(len(shape)), stretch)
        self.inputs[name] = dtype, shape, loose
        named = [size if isinstance(size, int) else getattr(size, "name", None) for size in shape]
        return self.b.input(name, dtype, [None if k in loose else size for k, size in enumerate(named)])

    def some(self, items, chance=0.5):
        return [item for item in items if self.r.random() < chance]

    def axis(self, x):
        return self.r.choice([*range(x.rank), x.rank - 1])

    def pick(self):
        return self.pool[-1] if self.r.random() < 0.65 else self.r.choice(self.pool)

    def constant(self, dtype, shape):
        return np.array(np.random.default_rng(self.r.getrandbits(32)).integers(-2, 3, shape)).astype(dtype)

    def operand(self, dtype, shape, stretch=0.0):
        """A constant or a new input."""
        if all(isinstance(size, int) for size in shape) and (self.depth or self.r.random() < 0.6):
            return self.b.constant(self.constant(dtype, shape))
        if self.depth or not dims.symbols_in(tuple(shape)) <= self.symbols:
            raise ModelError("no input can have this shape")
        return self.input(dtype, shape, stretch)

    def partner(self, x):
        """Something that broadcasts with `x`."""
        if self.r.random() < 0.6:
            fitting = [
                y
                for y in self.pool
                if all(
                    m == n or 1 in (m, n)
                    for m, n in zip(x.type.shape[::-1], y.type.shape[::-1], strict=False)
                )
            ]
            return self.cast(self.r.choice(fitting or [x]), x.dtype)
        shape = [size if self.r.random() < 0.7 else 1 for size in x.type.shape]
        return self.operand(x.dtype, shape[self.r.choice([0, 0, 1, x.rank]) :], stretch=0.15)

    def cast(self, x, dtype):
        """What a float becomes outside the range of an integer is unspecified."""
        if x.dtype.kind == "f" and np.dtype(dtype).kind != "f":
            x = self.b.op.Where(x == x, self.b.op.Clip(x, -100, 100), 5).astype(np.int32)
        return x.astype(dtype)

    def step(self):
        for _ in range(20):
            move = self.r.choice(MOVES if self.depth < 2 else [m for m in MOVES if m not in CONTROL])
            x = self.pick()
            if x.rank >= move.rank:
                with suppress(ModelError):
                    results = move(self, x)
                    results = list(results) if isinstance(results, tuple | list) else [results]
                    if all(map(_is_small, results)):
                        self.pool += results
                        return

    def within(self, seed, values, write):
        """Calls `write` after a few steps of a subgraph. A seed repeats it, as tracing a loop needs."""
        saved = self.r, self.pool, self.depth
        self.r, self.pool, self.depth = Random(seed), [*self.pool, *values], self.depth + 1
        try:
            for _ in range(self.r.randrange(4)):
                self.step()
            return write()
        finally:
            self.r, self.pool, self.depth = saved

    def like(self, x, *, same_shape):
        """A late value of the pool, with the dtype and rank of `x`."""
        alike = [y for y in self.pool if (y.type.shape == x.type.shape if same_shape else y.rank == x.rank)]
        return self.cast(self.r.choice(alike[-2:]), x.dtype)

    def condition(self, x):
        if x.rank and self.r.random() < 0.5:
            return self.b.op.Shape(x)[self.axis(x)] > self.r.choice([0, 2, 4])
        return (x > 0).sum() % 2 == 0


def _is_small(x):
    if not isinstance(x.type, TensorType) or x.rank > MAX_RANK:
        return False
    size = dims.product(x.type.shape)
    sizes = {symbol: min(9, symbol.high) for symbol in dims.symbols_in(size)}
    return dims.evaluate(size, sizes) <= MAX_ELEMENTS


MOVES, CONTROL = [], []


def move(weight=1, rank=0, control=False):
    def declare(function):
        function.rank = rank
        MOVES.extend([function] * weight)
        CONTROL.extend([function] * control)
        return function

    return declare


@move(7)
def binary(g, x):
    operands = [x, g.partner(x)]
    g.r.shuffle(operands)
    return g.b.apply(g.r.choice(["Add", "Add", "Sub", "Mul", "Max", "Min"]), *operands)


@move(2)
def unary(g, x):
    if x.dtype.kind != "f":
        return g.r.choice([g.b.op.Div, g.b.op.Mod])(x, g.r.choice([2, 3]))
    if g.r.random() < 0.25:  # no whole number gets near a tie
        return g.b.op.Round(g.b.op.Tanh(x) * 4)
    return g.b.apply(g.r.choice(["Neg", "Abs", "Relu", "Sign"]), x)


@move()
def choose(g, x):
    return g.b.op.Where(g.b.apply(g.r.choice(["Less", "Equal"]), x, g.partner(x)), g.partner(x), x)


@move()
def convert(g, x):
    return g.cast(x, g.r.choice(DTYPES))


@move(4, rank=2)
def transpose(g, x):
    return x.transpose(g.r.sample(range(x.rank), x.rank))


@move(4, rank=1)
def reshape(g, x):
    shape, axis, how = list(x.shape), g.axis(x), g.r.randrange(5)
    if how == 0:
        return g.b.op.Unsqueeze(x, [g.r.randint(0, x.rank)])
    if how == 1:
        g.r.shuffle(shape)
    elif how == 2 or not isinstance(shape[axis], int):
        size = shape[axis] * shape[axis - 1] if axis else shape[0]
        shape[max(axis - 1, 0) : axis + 1] = [size]
    else:
        factor = g.r.choice([k for k in range(1, 9) if shape[axis] % k == 0])
        shape[axis : axis + 1] = g.r.sample([factor, shape[axis] // factor], 2)
    return x.reshape(shape)


@move(3, rank=1)
def slice_(g, x):
    step = g.r.choice([1, 1, 1, 2, 2, 3, -1, -1, -2])
    ends = (g.r.choice([0, 0, 1, 2, -3]), g.r.choice([LAST, LAST, -1, 3, 9]))
    start, stop = ends if step > 0 else (g.r.choice([-1, -2, 4]), g.r.choice([FIRST, FIRST, 0]))
    if g.r.random() < 0.2:
        stop = (x > 0).sum() % 7
    return g.b.op.Slice(x, [start], [stop], [g.axis(x)], [step])


@move()
def expand(g, x):
    sizes = [*g.pick().shape, 2, 3, 16]
    if g.r.random() < 0.3:
        return g.b.op.Tile(x, [g.r.choice([1, 1, 2]) for _ in range(x.rank)])
    return x.expand([g.r.choice(sizes), *(g.r.choice(sizes) if n == 1 else 1 for n in x.type.shape)])


@move(3, rank=1)
def concat(g, x):
    axis = g.axis(x)

    def others(y):
        return y.rank, y.type.shape[:axis], y.type.shape[axis + 1 :]

    fitting = [y for y in g.pool if others(y) == others(x)]
    parts = [x, *(g.cast(y, x.dtype) for y in g.r.choices(fitting, k=g.r.randint(1, 2)))]
    g.r.shuffle(parts)
    return g.b.op.Concat(*parts, axis=axis)


@move(2, rank=1)
def pad(g, x):
    mode = g.r.choice(["constant", "constant", "edge", "reflect", "wrap"])
    pads = [g.r.choice([0, 0, 0, 1, 2, 5]) for _ in range(2 * x.rank)]
    return g.b.op.Pad(x, pads, g.constant(x.dtype, ()), mode=mode)


@move(6, rank=1)
def reduce(g, x):
    axes = g.r.choice([[g.axis(x)], [g.axis(x)], g.some(range(x.rank)) or [0], list(range(x.rank))])
    op, keep = g.r.choice(["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin"]), g.r.random() < 0.7
    total = g.b.apply(op, x, axes, keepdims=int(keep))
    return [total, x - total] if keep and g.r.random() < 0.5 else total


@move(rank=1)
def accumulate(g, x):
    return g.b.op.CumSum(x, g.axis(x), exclusive=g.r.randrange(2), reverse=g.r.randrange(2))


@move(5, rank=1)
def product(g, x):
    free = g.r.choice([*LITERALS, dims.Symbol(g.r.choice(NAMES))])
    batch = [g.r.choice([size, 1]) for size in x.type.shape[:-2]][g.r.choice([0, 1, 5]) :]
    how = g.r.randrange(5) if x.rank > 1 else 0
    if how < 2:
        y = x @ g.operand(x.dtype, [*batch, x.type.shape[-1], free])
    elif how == 2:
        y = g.operand(x.dtype, [*batch, free, x.type.shape[-2]]) @ x
    else:
        flipped = g.like(x, same_shape=True).transpose([*range(x.rank - 2), -1, -2])
        y = x @ flipped if how == 3 else flipped @ x
    return y


@move(4, rank=3)
def window(g, x):
    x, spatial, channels = g.cast(x, np.float32), x.rank - 2, x.type.shape[1]
    taps = [g.r.choice([1, 2, 3, 3]) for _ in range(spatial)]
    geometry = {
        "strides": [g.r.choice([1, 1, 2, 3]) for _ in taps],
        "dilations": [g.r.choice([1, 1, 2]) for _ in taps],
        "pads": [g.r.randrange(size) for size in taps * 2],
    }
    if g.r.random() < 0.25:
        return g.b.op.MaxPool(x, kernel_shape=taps, **geometry)
    group = g.r.choice([1, 2, channels]) if isinstance(channels, int) and channels else 1
    filters = group * g.r.choice([1, 1, 2, 5, 16])
    if g.r.random() < 0.15:
        weights = g.operand(x.dtype, [channels, filters // group, *taps])
        y = g.b.op.ConvTranspose(x, weights, group=group, **geometry)
    else:
        weights = g.operand(x.dtype, [filters, channels // group, *taps])
        y = g.b.op.Conv(x, weights, g.r.choice([None, g.constant(x.dtype, filters)]), group=group, **geometry)
    # Winograd's method, which needs many channels, rounds even whole numbers.
    return g.b.op.Round(y) if dims.bounds(channels)[0] >= 16 else y


@move(2, rank=2)
def attend(g, x):
    keys, values = (g.like(x, same_shape=True) for _ in range(2))
    if g.r.random() < 0.5:
        keys = values = g.operand(x.dtype, [*x.type.shape[:-2], dims.Symbol("c"), x.type.shape[-1]])
    scores = x @ keys.transpose([*range(x.rank - 2), -1, -2])
    scores = scores + g.partner(scores) if g.r.random() < 0.5 else scores
    return g.b.op.Max(scores - scores.max(-1, keepdims=True), 0 if x.dtype.kind == "u" else -3) @ values


def _positions(g, source, x, axis):
    size = g.b.op.Max(g.b.op.Shape(x)[axis], 1)
    return g.cast(source, np.int64) % size - size * g.r.randrange(2)


@move(3, rank=1)
def gather(g, x):
    axis, how = g.axis(x), g.r.randrange(3)
    if how == 0:
        return g.b.op.GatherElements(x, _positions(g, g.like(x, same_shape=True), x, axis), axis=axis)
    source = (
        g.pick() if how == 1 else g.b.constant(g.constant(np.int64, g.r.choice([(), (1,), (5,), (2, 3)])))
    )
    return g.b.op.Gather(x, _positions(g, source, x, axis), axis=axis)


@move(rank=1)
def scatter(g, x):
    axis, reduction = g.axis(x), g.r.choice(["none", "add", "max", "min"])
    positions = _positions(g, g.like(x, same_shape=True), x, axis)
    return g.b.op.ScatterElements(x, positions, g.like(x, same_shape=True), axis=axis, reduction=reduction)


@move(2, rank=1)
def select(g, x):
    axis, how = g.axis(x), g.r.randrange(5)
    if how == 0:
        return g.b.op.NonZero(x)
    if how == 1:
        return g.b.apply(g.r.choice(["ArgMax", "ArgMin"]), x, axis=axis, keepdims=g.r.randrange(2))
    if how == 2:
        count = g.b.op.Min(g.b.op.Shape(x)[axis], g.r.choice([1, 3, 100]))
        return g.b.op.TopK(x, count[None], axis=axis, largest=g.r.randrange(2), outputs=2)[::-1]
    mask = (x > 0).sum([other for other in range(x.rank) if other != axis]) % 2 == 1
    return g.b.op.Compress(x, mask, axis=axis)


@move(2, control=True)
def branch(g, x):
    def side(seed):
        return lambda: g.within(seed, [x], lambda: [g.like(y, same_shape=False) for y in models])

    models = [x, g.pick()][: g.r.randint(1, 2)]
    return g.b.cond(g.condition(x), side(g.r.random()), side(g.r.random()))[::-1]


@move(3, control=True)
def loop(g, x):
    initial, seed, how = [g.pick(), x][g.r.randrange(2) :], g.r.random(), g.r.randrange(4)
    limit = g.r.choice([0, 1, 2, 3]) if g.r.random() < 0.4 else (x > 0).sum() % 4
    axis, scans, stops = g.axis(x) if x.rank else None, g.r.random() < 0.5, g.r.random() < 0.3

    def body(i, state):
        def write():
            following = [g.like(y, same_shape=how != 0) for y in state]
            if how == 1 and axis is not None:
                following[-1] = g.b.op.Concat(state[-1], g.like(x, same_shape=True), axis=axis)
            elif how == 2:
                following[-1] = following[-1] + i.astype(x.dtype)
            row = g.like(x, same_shape=True) + i.astype(x.dtype) if scans else None
            return g.condition(g.pick()) if stops else True, following, row

        return g.within(seed, state, write)

    state, rows = g.b.loop(body, initial, limit)
    return [*([rows] if scans else []), *state]
