"""cond, while_loop, scan, callback and custom_vjp."""

import functools
import math

import numpy as np
import pytest

import probkit as pk
from probkit.core.graph import subgraphs
from probkit.core.tracing import trace_graph

X = np.array([0.5, -1.0, 2.0])


def power(x):
    return pk.while_loop(lambda n: n < 10, lambda n: n * x, 2)


def forward_derivative(f):
    return lambda x: pk.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("modes", ["rrrr", "ffff", "rfrf", "frrf"])
def test_derivatives_of_a_while_loop(modes, maybe_jit):
    f = power  # 2 x**3 near x = 2
    for mode, expected in zip(modes, [24, 24, 12, 0]):
        f = pk.grad(f) if mode == "r" else forward_derivative(f)
        assert maybe_jit(f)(2.0) == expected


def test_a_while_loop_has_no_bound_on_its_trips(maybe_jit):
    def compound(rate, trips):
        step = lambda s: (s[0] + 1, s[1] * (1 + rate))
        return pk.while_loop(lambda s: s[0] < trips, step, (0, 1.0))[1]

    slope = maybe_jit(pk.grad(compound))
    for trips in (0, 1, 5000):
        expected = trips * 1.001 ** (trips - 1)
        assert slope(0.001, np.array(trips)).item() == pytest.approx(expected, rel=1e-10)


def test_each_example_takes_its_own_trips_and_branch(maybe_jit):
    x = np.array([2.0, 3.0, 7.0])
    assert maybe_jit(pk.vmap(pk.grad(power)))(x).tolist() == [24, 12, 2]
    assert maybe_jit(pk.grad(lambda x: pk.sum(pk.vmap(power)(x))))(x).tolist() == [24, 12, 2]
    guarded = lambda x: pk.cond(x > 1, power, lambda x: x, x)  # The loop would never end for 0.5.
    assert maybe_jit(pk.vmap(guarded))(X).tolist() == [0.5, -1, 16]
    safe = lambda i: pk.cond(i < 3, lambda: pk.asarray(X)[i], lambda: 0.0)
    assert maybe_jit(pk.vmap(safe))(np.array([2, 9])).tolist() == [2, 0]


def test_scan_matches_a_python_loop(maybe_jit):
    def step(p):
        return lambda h, x: ((pk.tanh(p * h[0] + x["u"]), h[1] + 1), (h[0] * h[1], None))

    def by_scan(p, u):
        (h, _), (ys, _) = pk.scan(step(p), (0.0, 1), {"u": u})
        return h + pk.sum(ys)

    def by_loop(p, u):
        h, total = (0.0, 1), 0
        for row in u:
            h, (y, _) = step(p)(h, {"u": row})
            total += y
        return h[0] + total

    found, expected = (pk.hessian(f, (0, 1)) for f in (by_scan, by_loop))
    for ours, theirs in zip(maybe_jit(found)(0.7, X), expected(0.7, X)):
        np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-12)
        np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-12)
    assert maybe_jit(pk.grad(by_scan))(0.7, X[:0]) == 0


def by_scan(step, c, count):
    return pk.scan(lambda c, i: (step(c, i), None), c, pk.arange(count))[0]


def by_while(step, c, count):
    return pk.while_loop(lambda s: s[1] < count, lambda s: (step(*s), s[1] + 1), (c, 0))[0]


def by_python(step, c, count):
    return functools.reduce(step, map(pk.asarray, range(count)), c)


READS = {
    "column": lambda x, c, i, loop: c + pk.sum(x[:, i] ** 2),
    "derived": lambda x, c, i, loop: c + pk.exp(x)[1, i] * x.mean(),
    "two ways": lambda x, c, i, loop: c + pk.sum(x[i % 3] * x[0, i]),
    "branch": lambda x, c, i, loop: pk.cond(i % 2 == 0, lambda: c * x[1, i], lambda: c),
    "column in a branch": lambda x, c, i, loop: pk.cond(
        i > 2, lambda: c * x[:, i].sum(), lambda: c
    ),
    "inner loop": lambda x, c, i, loop: loop(lambda c, j: c + pk.sin(c * x[j, i]), c, 3),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("loop", [by_scan, by_while])
def test_a_lookup_in_a_loop_costs_the_gradient_only_what_it_reads(loop, read):
    table = pk.asarray(np.random.default_rng(0).normal(size=(3, 7)))

    def gradient(loop):
        total = lambda x: loop(lambda c, i: READS[read](x, c / 2, i, loop), 1.0, 7) + x[0, 0]
        return pk.grad(total)

    np.testing.assert_allclose(pk.jit(gradient(loop))(table), gradient(by_python)(table))
    graph = trace_graph(lambda x: [gradient(loop)(x)], [table])
    inner = [n for node in graph.nodes for body in subgraphs(node) for n in body.walk()]
    on_whole = {n.primitive.name for n in inner if any(x.size == table.size for x in n.outputs)}
    assert on_whole <= {"scatter", "identity", "permute_dims", "scan", "cond", "rewind"}


@pytest.mark.parametrize("modes", ["r", "rr", "rf"])
def test_a_scan_stores_what_it_reads_of_a_table_and_not_the_table(modes, maybe_jit):
    def recursion(loop, a):
        step = lambda h, t: h.at[t + 2].set(pk.tanh(a * h[t + 1]) + h[t] * h[0]).at[1].add(h[t])
        return pk.sum(loop(step, pk.zeros(12).at[:2].set(a), 10) ** 2)

    ours, unrolled = (functools.partial(recursion, loop) for loop in (by_scan, by_python))
    for mode in modes:
        ours, unrolled = map(pk.grad if mode == "r" else forward_derivative, (ours, unrolled))
    np.testing.assert_allclose(maybe_jit(ours)(0.3), unrolled(0.3))
    graph = trace_graph(lambda a: [ours(a)], [pk.asarray(0.3)])
    assert max(x.size for node in graph.walk() for x in node.outputs) == 12


def test_a_loop_adds_up_a_gradient_in_its_own_dtype_though_the_body_narrows_it():
    total = lambda w: by_scan(lambda c, i: c + pk.astype(pk.astype(w, "float16"), float), 0.0, 3000)
    assert pk.grad(total)(pk.asarray(1.0)) == 3000  # float16 counts no further than 2,048.


def test_a_python_scalar_carry_takes_the_dtype_that_the_body_gives(maybe_jit):
    single = X.astype(np.float32)
    total = maybe_jit(lambda xs: pk.scan(lambda c, x: (c + x, None), 0, xs)[0])
    assert total(single).dtype == pk.float32
    mixed = lambda xs: pk.scan(lambda c, x: (c * x[0] + x[1], None), 0.0, xs)[0]
    found = maybe_jit(mixed)((np.ones(3, np.float32), np.full(3, 0.1)))
    assert found.item() == 0.1 + 0.1 + 0.1


def test_variables_in_nested_control_flow(maybe_jit):
    w, evens, total = pk.Variable(2.0), pk.Variable(0), pk.Variable(0.0, trainable=False)

    def row(carry, n):
        def inner(state):
            k, product = state
            pk.cond(k % 2 == 0, lambda: evens.assign_add(1) * 0, lambda: total.assign_add(w).size)
            return k + 1, product * w

        return pk.while_loop(lambda s: s[0] < n, inner, (0, carry))[1], evens.value

    f = maybe_jit(lambda ns: pk.scan(row, 1.0, ns))
    with pk.GradientTape() as tape:
        product, seen = f(np.array([3, 0, 2]))
    assert (product, evens, total) == (32, 3, 4) and seen.tolist() == [2, 2, 3]
    assert tape.gradient(product, w) == 80
    assert (evens, total) == (3, 4)


def test_a_loop_condition_may_read_and_write_variables(maybe_jit):
    tests = pk.Variable(0)
    last = maybe_jit(lambda: pk.while_loop(lambda _: tests.assign_add(1) < 4, lambda n: n + 1, 0))()
    assert (last, tests) == (3, 4)


def test_callbacks_run_once_and_in_order(maybe_jit):
    seen = []

    def f(x):
        def step(carry, row):
            pk.callback(lambda r: seen.append(r.item()), row, like=None)
            return carry * row, None

        pk.callback(lambda: seen.append("start"), like=None)
        return pk.scan(step, 1.0, x)[0]

    for derive in (pk.grad, lambda f: lambda x: pk.jvp(f, (x,), (x,))):
        for g in (maybe_jit(derive(f)), derive(maybe_jit(f))):
            seen.clear()
            g(X)
            assert seen == ["start", 0.5, -1, 2]


def test_a_callback_that_no_derivative_passes_through_needs_no_rule(maybe_jit):
    def f(x):
        y, trips = maybe_jit(lambda x, n: (x * x, n + 1))(x, pk.asarray(3.0))
        larger = pk.callback(np.abs, x, like=x) > 1
        return pk.where(larger, y, 0) * pk.callback(np.sqrt, trips, like=trips)

    assert pk.grad(f)(3.0) == forward_derivative(f)(3.0) == 12


def scaled_by(factor):
    """The identity, with its derivative multiplied by `factor`."""
    f = pk.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (g * factor,))
    return f


def test_custom_rules_hold_under_every_transform(maybe_jit):
    tripled = scaled_by(3.0)
    looped = lambda x: pk.scan(lambda c, _: (tripled(c), None), x, length=2)[0]
    assert pk.grad(maybe_jit(tripled))(1.0) == maybe_jit(forward_derivative(tripled))(1.0) == 3
    assert pk.grad(maybe_jit(looped))(1.0) == 9
    assert pk.grad(maybe_jit(lambda x: pk.sum(pk.vmap(looped)(x))))(X).tolist() == [9] * 3
    assert maybe_jit(pk.vmap(pk.hessian(lambda x: tripled(x) ** 2)))(X).tolist() == [18] * 3


def test_custom_rules_may_close_over_traced_values(maybe_jit):
    def looped(x, factors):
        return pk.scan(lambda c, factor: (scaled_by(factor)(c), None), x, factors)[0]

    assert pk.grad(maybe_jit(looped))(1.0, X) == maybe_jit(pk.grad(looped))(1.0, X) == -1
    mapped = maybe_jit(lambda x, factors: pk.sum(pk.vmap(lambda k: scaled_by(k)(x))(factors)))
    assert pk.grad(mapped)(1.0, X) == 1.5
    squared = maybe_jit(lambda x, k: scaled_by(k)(x) ** 2)
    assert pk.grad(pk.grad(squared))(1.0, 3.0) == 18


def test_a_custom_rule_sees_the_draw_and_the_variables_of_its_call(maybe_jit):
    rng, gain = pk.random.Generator(0), pk.Variable(2.0)

    def forward(x):
        slope = gain * pk.random.normal((), seed=rng)
        return x * slope, slope

    noisy = pk.custom_vjp(lambda x: forward(x)[0])
    noisy.defvjp(forward, lambda slope, g: (g * slope,))

    def f(x):
        y = noisy(x)
        gain.assign_add(1)
        return y

    for g in (pk.value_and_grad(maybe_jit(f)), maybe_jit(pk.value_and_grad(f))):
        value, slope = g(1.0)
        assert value.item() == pytest.approx(slope.item(), rel=1e-14)


def test_a_custom_rule_in_plain_python(maybe_jit):
    @pk.custom_vjp
    def sine(x, scale=1.0):
        return scale * pk.callback(np.sin, x, like=x)

    def backward(saved, g):
        return pk.callback(lambda x, s, g: s * g * np.cos(x), *saved, g, like=g), None

    sine.defvjp(lambda x, scale: (sine(x, scale), (x, scale)), backward)
    np.testing.assert_allclose(maybe_jit(pk.jacobian(sine))(X), np.diag(np.cos(X)))
    assert pk.grad(maybe_jit(lambda x: sine(x, scale=2.0)))(1.0).item() == 2 * math.cos(1)


def test_static_arguments_of_a_custom_rule(maybe_jit):
    apply = pk.custom_vjp(lambda f, x: f(x), nondiff_argnums=(0,))
    apply.defvjp(lambda f, x: (f(x), x), lambda f, x, g: (g * f(x),))
    assert maybe_jit(pk.grad(lambda x: apply(pk.square, x)))(3.0) == 9


def _escape():
    kept = []
    pk.scan(lambda c, x: (c, kept.append(x)), 0.0, X)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (_escape, TypeError, r"escaped from scan.*test_control.py:\d+; return it"),
        (
            lambda: pk.scan(lambda c, x: ({"h": c["h"][1:]}, None), {"h": X}, X),
            ValueError,
            r"carry\['h'\] from float64\[3\] to float64\[2\]",
        ),
        (
            lambda: pk.while_loop(lambda n: n < 3, lambda n: n + 0.5, np.array(0)),
            TypeError,
            r"test_control.py:\d+ changes its carry from int64\[\] to float64",
        ),
        (lambda: pk.while_loop(lambda n: n < 3, lambda n: (n, n), 0), TypeError, "structure"),
        (lambda: pk.while_loop(lambda x: x < 3, pk.exp, X), ValueError, "pk.any or pk.all"),
        (lambda: pk.scan(lambda c, x: c, 0.0, X), TypeError, r"\(carry, y\)"),
        (lambda: pk.scan(lambda c, x: (c, x), 0.0, (X, X[1:])), ValueError, "one length"),
        (lambda: pk.cond(True, lambda: X, lambda: X[1:]), ValueError, r"\[3\] if true and"),
        (lambda: pk.cond(True, lambda: X, lambda: X > 0), TypeError, "same shape and dtype"),
        (lambda: pk.cond(True, lambda: (X, X), lambda: X), TypeError, "same structure"),
        (
            lambda: pk.grad(lambda x: pk.callback(np.sin, x, like=x))(1.0),
            TypeError,
            r"callback sin at .*test_control.py:\d+.*custom_vjp",
        ),
        (lambda: pk.callback(np.sum, X, like=X), ValueError, "promised"),
        (lambda: pk.callback(lambda: 1 / 0, like=None), ZeroDivisionError, "division"),
        (lambda: pk.custom_vjp(pk.sin)(1.0), TypeError, "defvjp"),
    ],
)
def test_bad_input(call, error, message, maybe_jit):
    with pytest.raises(error, match=message):
        maybe_jit(call)()
