"""Update rules against their formulas in NumPy, and the step that every optimiser shares."""

import copy
import gc
import math
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probkit as pk
from probkit import nn, optim

RNG = np.random.default_rng(0)
A, B, START = RNG.normal(size=(6, 4)), RNG.normal(size=6), RNG.normal(size=4)


def slope(w):
    return A.T @ np.tanh(A @ w - B)


def sgd(w, rate, momentum=0, nesterov=False, weight_decay=0):
    v = 0
    while True:
        g = slope(w) + weight_decay * w
        v = momentum * v + g
        yield (w := w - rate * (g + momentum * v if nesterov else v))


def adam(w, rate, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, decoupled=False):
    m = v = t = 0
    while True:
        t, g = t + 1, slope(w) + (0 if decoupled else weight_decay * w)
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        step = m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
        yield (w := w - rate * (step + decoupled * weight_decay * w))


def rmsprop(w, rate, decay=0.99, eps=1e-8, momentum=0, centered=False):
    m = v = b = 0
    while True:
        g = slope(w)
        m, v = decay * m + (1 - decay) * g, decay * v + (1 - decay) * g**2
        b = momentum * b + g / (np.sqrt(v - centered * m**2) + eps)
        yield (w := w - rate * b)


def adagrad(w, rate, eps=1e-10, initial_sum=0):
    total = initial_sum
    while True:
        g = slope(w)
        total = total + g**2
        yield (w := w - rate * g / (np.sqrt(total) + eps))


RULES = [
    (optim.SGD, sgd, {}),
    (optim.SGD, sgd, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.SGD, sgd, {"momentum": 0.8, "nesterov": True}),
    (optim.Adam, adam, {}),
    (optim.Adam, adam, {"betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    (optim.AdamW, partial(adam, decoupled=True), {"weight_decay": 0.2}),
    (optim.RMSProp, rmsprop, {}),
    (optim.RMSProp, rmsprop, {"decay": 0.95, "momentum": 0.5, "centered": True, "eps": 1e-2}),
    (optim.Adagrad, adagrad, {}),
    (optim.Adagrad, adagrad, {"initial_sum": 0.1}),
]


def snapshot(optimizer):
    return [v.numpy() for v in [*optimizer.variables, *optimizer.state.values()]]


@pytest.mark.parametrize(("kind", "formula", "options"), RULES)
def test_trajectory_follows_the_formula(kind, formula, options):
    w = pk.Variable(START)
    optimizer, expected = kind([w], 0.01, **options), formula(START, 0.01, **options)
    for _ in range(100):
        before = np.log(np.cosh(A @ w.numpy() - B)).sum()
        assert_allclose(optimizer.step(lambda: pk.log(pk.cosh(A @ w - B)).sum()), before)
        assert_allclose(w.numpy(), next(expected), rtol=0, atol=1e-11)
    assert optimizer.step_count == 100


def test_both_calls_work_inside_jit_and_scan():
    w = pk.Variable(START)
    optimizer, expected = optim.Adam([w], 0.01), adam(START, 0.01)
    loss = lambda: pk.log(pk.cosh(A @ w - B)).sum()

    @pk.jit
    def train():
        optimizer.apply_gradients(pk.implicit_grad(loss)())
        return pk.scan(lambda c, _: (c, optimizer.step(loss)), None, length=4)[1]

    train(), train()
    assert_allclose(w.numpy(), [next(expected) for _ in range(10)][-1], atol=1e-12)


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_adam_step(lazy, maybe_jit):
    table = pk.Variable(np.ones((3, 2)))
    optimizer = optim.Adam([table], 0.1, lazy=lazy)
    maybe_jit(lambda: optimizer.step(lambda: nn.embedding_lookup(table, [1]).sum()))()
    assert_allclose(table.numpy(), [[1, 1], [0.9, 0.9], [1, 1]])


@pytest.mark.parametrize("lazy", [False, True])
def test_repeated_rows_are_summed_before_squaring(lazy):
    table = pk.Variable(np.zeros(3), name="table")
    optimizer = optim.Adam([table], lazy=lazy)
    optimizer.step(lambda rows: table[rows] @ np.array([3.0, -1.0]), np.array([2, -1]))
    assert_allclose(optimizer.state["table/second_moment"].numpy(), [0, 0, 0.004])


@pytest.mark.parametrize(("kind", "_", "options"), [RULES[i] for i in (1, 3, 7, 8)])
def test_sparse_equals_dense_by_default(kind, _, options):
    a, b = pk.Variable(A), pk.Variable(A)
    sparse, dense = (kind([v], 0.1, clip_norm=2, **options) for v in (a, b))
    for rows in ([0, 0, 3], [5, 1, 1], [2, 3, 4]):
        gradient = pk.IndexedSlices(A[:3], rows, A.shape)
        sparse.apply_gradients([(gradient, a)])
        dense.apply_gradients([(gradient.to_dense(), b)])
    assert_allclose(a.numpy(), b.numpy(), rtol=1e-13)


def test_lazy_adam_touches_only_its_rows_and_counts_steps_globally():
    table, rng = pk.Variable(A), np.random.default_rng(1)
    optimizer = optim.Adam([table], 0.1, lazy=True)
    w, m, v = A.copy(), np.zeros_like(A), np.zeros_like(A)
    for t in range(1, 9):
        rows = rng.integers(6, size=4)
        optimizer.step(lambda rows: pk.sum(table[rows] ** 2), rows)
        seen, times = np.unique(rows, return_counts=True)
        g = 2 * w[seen] * times[:, None]
        m[seen], v[seen] = 0.9 * m[seen] + 0.1 * g, 0.999 * v[seen] + 0.001 * g**2
        w[seen] -= 0.1 * m[seen] / (1 - 0.9**t) / (np.sqrt(v[seen] / (1 - 0.999**t)) + 1e-8)
        assert_allclose(table.numpy(), w, atol=1e-12)


def test_lazy_lookup_by_coordinates_and_with_clipping():
    table = pk.Variable(np.zeros((3, 2)))
    optimizer = optim.SGD([table], 1.0, lazy=True, clip_norm=1)
    optimizer.step(lambda: table[[0, 0, 2], [1, 1, 0]] @ np.array([1.0, 2.0, 4.0]))
    assert_allclose(table.numpy(), [[0, -0.6], [0, 0], [-0.8, 0]])


def test_float16_keeps_float32_state():
    w = pk.Variable(np.ones(3, np.float16), name="w")
    optimizer = optim.Adam([w], 0.01)
    optimizer.apply_gradients([(np.array([0, 1e-3, 1], np.float16), w)])
    assert_allclose(w.numpy(), [1, 0.99, 0.99], atol=5e-4)
    assert (w.dtype, optimizer.state["w/second_moment"].dtype) == (pk.float16, pk.float32)


def test_float16_accumulates_steps_below_its_spacing_and_respects_assignment():
    w = pk.Variable(np.float16(1))
    optimizer = optim.SGD([w], 1e-4)
    for _ in range(100):
        optimizer.apply_gradients([(1.0, w)])
    assert w.numpy() == np.float16(0.99)
    w.assign(0)
    optimizer.apply_gradients([(1.0, w)])
    assert w.numpy() == np.float16(-1e-4)


def test_a_decaying_average_reaches_zero():
    w = pk.Variable(np.float32(0), name="w")
    optimizer = optim.SGD([w], 0.1, momentum=0.9)
    for gradient in [1.0] + [0.0] * 1100:
        optimizer.apply_gradients([(gradient, w)])
    assert optimizer.state["w/velocity"].item() == 0


def test_complex_variables_descend():
    z = pk.Variable(np.array([1 + 1j, 0]))
    optimizer = optim.SGD([z], 0.5)
    optimizer.step(lambda: pk.sum(pk.abs(z - (2 - 3j)) ** 2))
    assert_allclose(z.numpy(), [2 - 3j] * 2)


def test_new_rates_and_equivalent_lambdas_do_not_recompile():
    w, traces = pk.Variable(0.0), []
    optimizer = optim.SGD([w], 1.0)

    def train(variable, gain):
        optimizer.step(lambda x: traces.append(1) or gain * variable * x, 1.0)

    for rate in (1.0, 0.5, 0.25):
        optimizer.learning_rate = rate
        train(w, 2.0)
    assert (len(traces), float(w), optimizer.learning_rate) == (1, -3.5, 0.25)
    train(w, 4.0)
    assert float(w) == -4.5


def test_a_loss_that_closes_over_each_batch_sees_it():
    w = pk.Variable(0.0)
    optimizer = optim.SGD([w], 1.0)
    with pytest.warns(RuntimeWarning, match="keeps changing") as caught:
        for x in np.arange(1.0, 221.0).reshape(110, 2):
            optimizer.step(lambda: pk.sum(w * x))  # noqa: B023
    assert (float(w), len(caught)) == (-110 * 221, 1)
    x = np.array([1.0, np.nan])
    with pytest.raises(ValueError, match="not finite"):
        optimizer.step(lambda: pk.sum(w * x))


def test_old_loss_functions_are_let_go():
    w = pk.Variable(0.0)
    optimizer = optim.SGD([w], 1.0)

    def train(x):
        optimizer.step(lambda: pk.sum(w * x))
        return weakref.ref(x)

    batches = [train(np.ones(2)) for _ in range(12)]
    gc.collect()
    assert sum(batch() is not None for batch in batches) <= 2


def test_freezing_takes_effect_inside_a_compiled_step():
    a, b = pk.Variable(1.0), pk.Variable(1.0)
    sgd = optim.SGD([a, b], 0.25)
    step = pk.jit(lambda: sgd.step(lambda: a + b))
    for a.trainable in (True, True, False, False, True):
        step()
    assert (a.item(), b.item()) == (0.25, -0.25)


def test_settings_and_freezing_take_effect_after_compiling():
    a, b = pk.Variable(0.0), pk.Variable(1.0)
    optimizer, loss = optim.SGD([a, b], 1.0), lambda: a + b
    optimizer.step(loss)
    b.trainable = False
    optimizer.step(loss)
    assert (float(a), float(b)) == (-2, 0)
    optimizer.weight_decay = 1.0
    optimizer.step(loss)
    assert float(a) == -1


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.linear_decay(1, 2, final=0.5), [1, 0.75, 0.5, 0.5]),
        (optim.cosine_decay(1, 3), [1, 0.75, 0.25, 0, 0]),
        (optim.exponential_decay(1, 0.25, 2), [1, 0.5, 0.25]),
        (optim.exponential_decay(1, 0.25, 2, staircase=True), [1, 1, 0.25]),
        (optim.piecewise_constant([1, 3], [3, 2, 1]), [3, 2, 2, 1]),
        (optim.warmup(optim.linear_decay(1, 2), 2), [0.5, 1, 1, 0.5, 0]),
        (lambda step: 1 / (step + 1), [1, 0.5, 1 / 3]),
        (lambda step: 2.0 if step < 1 else math.sqrt(step), [2, 1, 2**0.5]),
    ],
)
def test_schedules(schedule, rates):
    w = pk.Variable(0.0)
    optimizer = optim.SGD([w], schedule)
    for i, rate in enumerate(rates):
        assert optimizer.learning_rate == pytest.approx(rate, abs=1e-15)
        optimizer.apply_gradients([(-1.0, w)])
        assert float(w) == pytest.approx(sum(rates[: i + 1]))
    optimizer.learning_rate = 100
    optimizer.apply_gradients([(-1.0, w)])
    assert float(w) == pytest.approx(sum(rates) + 100)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_gradient_changes_nothing(bad, lazy, maybe_jit):
    a, b = pk.Variable([1.0, 2.0]), pk.Variable([3.0, 4.0])
    optimizer = optim.Adam({"fine": a, "broken": b}, lazy=lazy)
    step = maybe_jit(lambda x: optimizer.step(lambda x: pk.sum(a * a + b[[1]] * x), x))
    step(1.0)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="'broken'.*not finite"):
        step(bad)
    with pytest.raises(ValueError, match="'broken'.*not finite"):
        optimizer.apply_gradients([([1.0, 1.0], a), ([bad, 1.0], b)])
    for now, then in zip(snapshot(optimizer), before):
        assert_array_equal(now, then)


def test_an_infinite_loss_is_refused_though_its_gradient_is_finite():
    w = pk.Variable(np.zeros(3))
    optimizer = optim.Adam([w])
    loss = lambda labels: -pk.distributions.Categorical(logits=w).log_prob(labels).mean()
    with pytest.raises(ValueError, match="loss is not finite.*label"):
        optimizer.step(loss, np.array([1, 2, 3]))
    assert not w.numpy().any() and optimizer.step_count == 0


def test_a_rule_must_return_its_slots():
    class Forgetful(optim.Optimizer):
        def update(self, value, gradient, slots, rate, count):
            return value - rate * gradient

    w = pk.Variable([1.0, 2.0])
    with pytest.raises(TypeError, match=r"must return \(value, slots\)"):
        Forgetful([w], 0.1).step(lambda: w @ w)


def test_repeated_rows_may_not_add_up_to_infinity():
    w = pk.Variable(np.ones(2))
    with pytest.raises(ValueError, match="not finite"):
        optim.Adam([w]).apply_gradients([(pk.IndexedSlices([1e308, 1e308], [0, 0], (2,)), w)])


def test_a_subclass_sees_changed_settings():
    class Scaled(optim.Optimizer):
        gain = 1.0

        def update(self, value, gradient, slots, rate, count):
            return value - rate * self.gain * gradient, slots

    w = pk.Variable(0.0)
    optimizer = Scaled([w], 1.0)

    def both():
        optimizer.step(w.sum)
        optimizer.apply_gradients([(1.0, w)])
        return float(w)

    assert both() == -2
    optimizer.gain = 10.0
    assert both() == -22
    optimizer.learning_rate = lambda step: 10.0
    assert both() == -222


def test_bad_input():
    a, b = pk.Variable([1.0, 2.0], name="a"), pk.Variable(0.0, name="b")
    optimizer = optim.SGD([a], 0.1)
    for call, error, message in [
        (lambda: optim.Adam([a, b, a]), ValueError, "'a'.*twice"),
        (lambda: optim.Adam([]), ValueError, "at least one"),
        (lambda: optim.Adam([np.ones(2)]), TypeError, "pk.Variable"),
        (lambda: optim.Adam([pk.Variable(1)]), TypeError, "floating-point"),
        (lambda: optim.Adam([a], -1), ValueError, "learning_rate"),
        (lambda: optim.Adam([a], betas=(0.9, 1)), ValueError, "betas"),
        (lambda: optim.SGD([a], 1, nesterov=True), ValueError, "momentum"),
        (lambda: optimizer.apply_gradients([(1.0, a)]), ValueError, "'a'.*shape"),
        (lambda: optimizer.apply_gradients([(None, a)]), ValueError, "every gradient is None"),
        (lambda: optimizer.apply_gradients([(a, a), (a, a)]), ValueError, "twice"),
        (lambda: optimizer.apply_gradients([(1.0, b)]), ValueError, "'b'.*not among"),
        (lambda: optimizer.apply_gradients([(a, np.ones(2))]), TypeError, "in that order"),
        (lambda: optimizer.step(lambda: b * b), ValueError, "every gradient is None"),
        (lambda: optimizer.step(lambda: a * a), ValueError, "scalar"),
        (lambda: optimizer.step(pk.sum(a)), TypeError, "needs a function"),
        (lambda: optim.SGD([a], lambda n: n - 1).step(a.sum), ValueError, "schedule gave"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (a.tolist(), optimizer.step_count) == ([1, 2], 0)


def test_state_is_named_after_the_variables():
    names = ["a", None, "twin", "twin"]
    optimizer = optim.SGD([pk.Variable(1.0, name=name) for name in names], 1, momentum=0.5)
    assert list(optimizer.named_variables) == ["a", "1", "2", "3"]
    assert list(optimizer.state)[:3] == ["step_count", "learning_rate", "a/velocity"]
    a, b = optimizer.variables[:2]
    assert optim.Adam({1: a, 0: b}).named_variables["1"] is a
    net = nn.Sequential(nn.BatchNorm(2))
    for variables in (net, net.variables, net.named_variables):
        assert list(optim.Adam(variables).named_variables) == ["layers.0.weight", "layers.0.bias"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_alone(clone):
    net = nn.Sequential(nn.Dense(4, 2, seed=0), nn.Dropout(0.5, seed=0))
    optimizer = optim.Adam(net.variables, optim.cosine_decay(0.1, 10))
    loss = lambda net: nn.l2_loss(net(A, training=True))
    optimizer.step(loss, net)
    twin, twin_optimizer = clone((net, optimizer))
    optimizer.step(loss, net)
    assert twin_optimizer.step_count == 1
    twin_optimizer.step(loss, twin)
    assert_array_equal(twin[0].weight.numpy(), net[0].weight.numpy())


def test_global_norm_and_clipping(maybe_jit):
    sparse = pk.IndexedSlices([[3.0], [1.0]], [1, 1], (2, 1))
    gradients = {"dense": pk.asarray([3.0], pk.float32), "none": None, "sparse": sparse}
    assert_allclose(maybe_jit(optim.global_norm)(gradients), 5)
    clipped = maybe_jit(optim.clip_by_global_norm)(gradients, 1.0)
    assert clipped["none"] is None and clipped["dense"].dtype == pk.float32
    assert_allclose(clipped["dense"], [0.6])
    assert_allclose(clipped["sparse"].to_dense(), [[0], [0.8]])
    assert_array_equal(optim.clip_by_global_norm(gradients, 9)["dense"], [3])


def test_norms_at_the_edges():
    assert float(optim.global_norm([None])) == 0
    assert_allclose(optim.global_norm(np.array([3e200, 4e200])), 5e200)
    assert_allclose(optim.global_norm(np.array([6e4, 6e4], np.float16)), 6e4 * 2**0.5)
    assert_array_equal(optim.clip_by_global_norm(np.zeros(2), 1), [0, 0])
    assert np.isnan(optim.clip_by_global_norm(np.array([1, np.inf]), 1).numpy()).all()
    pk.testing.check_grads(lambda x: optim.clip_by_global_norm(x, 0.5), (START,))
    with pytest.raises(ValueError, match="limit"):
        optim.clip_by_global_norm(START, -1)
