"""Conformance cases for views, lookups, reductions, products and control flow."""

import numpy as np

import probkit as pk
from probkit.core import ops
from probkit.core.linalg.tall import combine_p
from tests.core.conformance import Case

RNG = np.random.default_rng(0)
V, M, T = RNG.normal(size=5), RNG.normal(size=(3, 5)), RNG.normal(size=(2, 3, 5))
Z = V + 1j * V[::-1]
ROWS, COLUMNS = np.array([2, 0, -1, 2]), np.array([1, 4, 1, 0])
U = RNG.normal(size=(4, 5))


def shared(primitive, function, *args, label="", **options):
    """A case whose `function(xp, *args)` runs in either library."""
    ours, theirs = (lambda *xs, xp=xp: function(xp, *xs) for xp in (pk, np))
    return Case(primitive, ours, args, theirs, label, **options)


def updated(x, key, values, combine):
    out = x.copy()
    if combine == "add":
        np.add.at(out, key, values)
    else:
        out[key] = values
    return out


def recurrence(w, h, xs):
    def step(h, x):
        h = pk.tanh(w @ h) * x + h
        return h, pk.sum(h)

    return pk.scan(step, h, xs, reverse=True)


def recurrence_in_numpy(w, h, xs):
    sums = []
    for x in xs[::-1]:
        h = np.tanh(w @ h) * x + h
        sums.insert(0, h.sum())
    return h, np.array(sums)


def growth(x, rate):
    return pk.while_loop(lambda n: pk.sum(n) < 30, lambda n: n * rate + pk.sin(n), x)


def growth_in_numpy(x, rate):
    while x.sum() < 30:
        x = x * rate + np.sin(x)
    return x


@pk.custom_vjp
def scaled_sine(x, y):
    return pk.callback(lambda x, y: np.sin(x) * y, x, y, like=x)


scaled_sine.defvjp(
    lambda x, y: (scaled_sine(x, y), (x, y)),
    lambda saved, g: (g * pk.cos(saved[0]) * saved[1], pk.sum(g * pk.sin(saved[0]))),
)


def checked(x):
    ops.check(x < 100, ValueError, "too large")
    return x * x


CASES = [
    shared("where", lambda xp, c, x, y: xp.where(c, x, y), M > 0, V, T),
    shared("astype", lambda xp, x: xp.astype(x, np.complex128), V),
    shared("astype", lambda xp, x: xp.astype(3 * x, np.int16), V, label="int", smooth=False),
    shared("astype", lambda xp, x: xp.astype(x, np.float16), V, label="half", smooth=False),
    Case(
        "bitcast",
        lambda x: ops.bitcast(x, pk.int64),
        (V,),
        lambda x: x.view(np.int64),
        smooth=False,
    ),
    Case("to_device", lambda x: ops.conversion.to_device_p(x, device="cpu"), (V,), lambda x: x),
    shared("real", lambda xp, z: xp.real(z * z), Z),
    shared("imag", lambda xp, z: xp.imag(z * z), Z),
    Case("complex", ops.make_complex, (M, V), lambda x, y: x + 1j * y),
    shared("reshape", lambda xp, x: xp.reshape(x.mT, (3, -1)), T),
    shared("permute_dims", lambda xp, x: xp.permute_dims(x, (2, 0, 1)), T),
    shared("broadcast_to", lambda xp, x: xp.broadcast_to(x[:, None], (2, 3, 4, 5)), M),
    shared("slice", lambda xp, x: x[1, ::-2, 1:4], T),
    shared("concat", lambda xp, x, y: xp.concat([x, y, x]), M, U),
    Case("iota", lambda x: ops.iota(300, x.device) * x[0], (V,), lambda x: np.arange(300) * x[0]),
    shared("sum", lambda xp, x: xp.sum(x, axis=(0, 2)), T),
    shared("sum", lambda xp, x: xp.any(x, axis=1), M > 1, label="bool"),
    shared("max", lambda xp, x: xp.max(x, axis=1), T),
    shared("min", lambda xp, x: xp.min(x, axis=(0, 2)), T),
    shared("cumulative_sum", lambda xp, x: xp.cumulative_sum(x, axis=1), T),
    shared("argsort", lambda xp, x: xp.sort(x, axis=0), M),
    Case("check", checked, (V,), np.square),
    shared("valid_index", lambda xp, x, i: x[i], M, ROWS),
    shared("gather", lambda xp, x, i, j: x[:, i, j], T, ROWS, COLUMNS),
    shared("matmul", lambda xp, x, y: x @ y.T, T, U),
    shared("matmul", lambda xp, x, y: y @ x.T, M, V, label="vector"),
    shared("matvec", lambda xp, x, y: x @ y, M, V),
    Case(
        "combined_columns",
        lambda beta, mixes, rows: combine_p(beta, mixes, *rows),
        (V, M, U[:3]),
        lambda beta, mixes, rows: rows.T @ mixes @ beta,
    ),
    shared("matmul", lambda xp, x, y: x @ y.mT, U, T, label="batched"),
    shared("matmul", lambda xp, x, y: x @ y[:, None], M * Z, Z, label="complex"),
    shared("matvec", lambda xp, x, y: x @ y, M * Z, Z, label="complex"),
    *[
        Case(
            "slice_update",
            lambda x, v, c=c: getattr(x.at[::-2, 1:], c)(v),
            (M, V[1:]),
            lambda x, v, c=c: updated(x, np.s_[::-2, 1:], v, c),
            c,
        )
        for c in ("set", "add")
    ],
    *[
        Case(
            "scatter",
            lambda x, i, v, c=c: getattr(x.at[i], c)(v),
            (M, ROWS, U),
            lambda x, i, v, c=c: updated(x, i, v, c),
            c,
        )
        for c in ("set", "add")
    ],
    Case("scan", recurrence, (M.T @ M / 9, V, U), recurrence_in_numpy),
    Case(
        "cond",
        lambda p, x, y: pk.cond(p, lambda: pk.sin(x) * y, lambda: x * x),
        (np.array(True), V, V[::-1]),
        lambda p, x, y: np.sin(x) * y if p else x * x,
    ),
    Case("while_loop", growth, (1 + np.abs(V), np.array(1.5)), growth_in_numpy),
    Case("rewind", growth, (1 + np.abs(V[:2]), 2 + V[:2]), growth_in_numpy),
    Case("callback", lambda x: pk.callback(np.cbrt, x, like=x), (V,), np.cbrt, smooth=False),
    Case("custom_vjp", scaled_sine, (V, np.array(0.7)), lambda x, y: np.sin(x) * y),
    Case("call", pk.jit(lambda x, y: (x * y, x[0])), (M, V), lambda x, y: (x * y, x[0])),
]
