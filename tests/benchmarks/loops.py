"""More programs with control flow, as workloads: `compare.py --module loops`."""

import numpy as np
from sources import from_text
from workloads import Workload, normal, times


def ints(*values):
    return np.array(values, np.int64)


def beam_search():
    """Four beams over a recurrent model. The token lists are reordered and grow in every step."""
    rng = np.random.default_rng(0)
    text = """
    search (float[4, 48] h0, float[4] score0, int64[4, 1] start, int64 steps) => (int64[4, t] tokens, float[4] score) {
        go = Constant <value = bool {1}> ()
        last = Constant <value = int64 {-1}> ()
        h, score, tokens = Loop(steps, go, h0, score0, start) <body = step (
                int64 i, bool c, float[4, 48] h1, float[4] s1, int64[4, t1] seen)
                => (bool more, float[4, 48] h2, float[4] s2, int64[4, t2] longer) {
            token = Gather <axis = 1> (seen, last)
            x = Gather(embed, token)
            mixed = MatMul(h1, w)
            sum = Add(mixed, x)
            state = Tanh(sum)
            logits = MatMul(state, out)
            logp = LogSoftmax(logits)
            column = Unsqueeze(s1, one)
            total = Add(logp, column)
            flat = Reshape(total, all)
            s2, best = TopK(flat, four)
            beam = Div(best, words)
            word = Mod(best, words)
            h2 = Gather(state, beam)
            kept = Gather(seen, beam)
            added = Unsqueeze(word, one)
            longer = Concat <axis = 1> (kept, added)
            more = Identity(c)
        }>
    }"""
    matrices = {
        "embed": normal(rng, 200, 48),
        "w": normal(rng, 48, 48, scale=0.1),
        "out": normal(rng, 48, 200),
    }
    return from_text(
        "beam_search", text, **matrices, one=ints(1), all=ints(-1), four=ints(4), words=np.int64(200)
    )


def beams(rng):
    start, steps = rng.integers(0, 200, (4, 1)), np.array(rng.integers(20, 60))
    return {"h0": normal(rng, 4, 48), "score0": normal(rng, 4), "start": start, "steps": steps}


def pendulums():
    """The midpoint rule for damped pendulums, which keeps the whole trajectory."""
    text = """
    swing (float[n, 2] y0, int64 steps) => (float[n, 2] y, float[t, n, 2] path) {
        go = Constant <value = bool {1}> ()
        y, path = Loop(steps, go, y0) <body = step (int64 i, bool c, float[n, 2] y1)
                => (bool more, float[n, 2] y2, float[n, 2] seen) {
            a1, v1 = Split <axis = 1, num_outputs = 2> (y1)
            s1 = Sin(a1)
            d1 = Mul(v1, drag)
            f1 = Sub(d1, s1)
            k1 = Concat <axis = 1> (v1, f1)
            m1 = Mul(k1, half)
            mid = Add(y1, m1)
            a2, v2 = Split <axis = 1, num_outputs = 2> (mid)
            s2 = Sin(a2)
            d2 = Mul(v2, drag)
            f2 = Sub(d2, s2)
            k2 = Concat <axis = 1> (v2, f2)
            m2 = Mul(k2, dt)
            y2 = Add(y1, m2)
            seen = Identity(y2)
            more = Identity(c)
        }>
    }"""
    return from_text("pendulums", text, drag=np.float32(-0.1), half=np.float32(0.005), dt=np.float32(0.01))


def swings(rng):
    return {"y0": normal(rng, int(rng.integers(1, 200)), 2), "steps": np.array(rng.integers(100, 400))}


def kalman_filter():
    """Tracks four states from one measurement, with Scan."""
    text = """
    track (float[4, 1] x0, float[4, 4] p0, float[t] zs) => (float[4, 1] x, float[4, 4] p, float[t, 4, 1] xs) {
        x, p, xs = Scan(x0, p0, zs) <num_scan_inputs = 1, body = step (float[4, 1] x1, float[4, 4] p1, float z)
                => (float[4, 1] x2, float[4, 4] p2, float[4, 1] seen) {
            xp = MatMul(f, x1)
            fp = MatMul(f, p1)
            pp = Gemm <transB = 1> (fp, f, q)
            ph = Gemm <transB = 1> (pp, h)
            s = Gemm(h, ph, r)
            gain = Div(ph, s)
            hx = MatMul(h, xp)
            residual = Sub(z, hx)
            step = Mul(gain, residual)
            x2 = Add(xp, step)
            shrink = Gemm <transB = 1> (gain, ph)
            p2 = Sub(pp, shrink)
            seen = Identity(x2)
        }>
    }"""
    eye = np.eye(4, dtype=np.float32)
    motion = 0.95 * eye + 0.1 * np.eye(4, k=1, dtype=np.float32)
    return from_text("kalman_filter", text, f=motion, q=eye / 100, h=eye[:1], r=eye[:1, :1] / 4)


def measurements(rng):
    return {
        "x0": normal(rng, 4, 1),
        "p0": np.eye(4, dtype=np.float32),
        "zs": normal(rng, int(rng.integers(50, 500))),
    }


def selective_scan():
    """A state-space layer, which writes each step's output into a tensor made beforehand."""
    text = """
    scan (float[t, 256] xs, float[t, 256] dts, float[t, 16] bs, float[t, 16] cs) => (float[t, 256] ys) {
        go = Constant <value = bool {1}> ()
        length = Shape <end = 1> (xs)
        steps = Squeeze(length)
        empty = Sub(xs, xs)
        h, ys = Loop(steps, go, h0, empty) <body = step (int64 i, bool c, float[256, 16] h1, float[t, 256] y1)
                => (bool more, float[256, 16] h2, float[t, 256] y2) {
            x = Gather(xs, i)
            dt = Gather(dts, i)
            b = Gather(bs, i)
            read = Gather(cs, i)
            dtc = Unsqueeze(dt, one)
            da = Mul(dtc, a)
            decay = Exp(da)
            kept = Mul(decay, h1)
            dx = Mul(dt, x)
            dxc = Unsqueeze(dx, one)
            fed = Mul(dxc, b)
            h2 = Add(kept, fed)
            y = MatMul(h2, read)
            row = Unsqueeze(y, zero)
            place = Reshape(i, single)
            y2 = ScatterND(y1, place, row)
            more = Identity(c)
        }>
    }"""
    a = -np.abs(normal(np.random.default_rng(0), 256, 16))
    return from_text("selective_scan", text, a=a, h0=0 * a, zero=ints(0), one=ints(1), single=ints(1, 1))


def signals(rng):
    length = int(rng.integers(100, 400))
    steps = np.abs(normal(rng, length, 256, scale=0.1))
    return {
        "xs": normal(rng, length, 256),
        "dts": steps,
        "bs": normal(rng, length, 16),
        "cs": normal(rng, length, 16),
    }


WORKLOADS = [
    Workload("beam-search", "loops", beam_search, times(10, beams)),
    Workload("ode", "loops", pendulums, times(10, swings)),
    Workload("kalman", "loops", kalman_filter, times(10, measurements)),
    Workload("state-space", "loops", selective_scan, times(5, signals)),
]
