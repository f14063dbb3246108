import itertools
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import scipy.linalg

import probkit as pk
from probkit import distributions as dist
from probkit import nn, optim
from probkit.core import tree
from probkit.optim.second_order import racing
from probkit.optim.second_order.natural import StepRows

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(150, 3))
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * RANDOM.normal(size=150)


@pytest.fixture(params=["KFAC", "HessianFree"])
def kind(request):
    return getattr(optim, request.param)


def small(kind, **options):
    layer, w = nn.Dense(3, 4, dtype="float64", seed=0), pk.Variable(np.full(4, 0.3), name="w")
    scale = pk.Variable(0.0, name="scale")
    predict = lambda x: dist.Normal(pk.tanh(layer(x)) @ w, pk.exp(scale))
    return kind(predict, [*layer.variables, w, scale], **options)


def flat(optimizer):
    return np.concatenate([v.numpy().ravel() for v in optimizer.variables])


def test_reaches_the_penalised_optimum_in_awkward_units(kind):
    x = X * [1e-2, 1, 1e2] + [0, 5, 0]
    w, b = pk.Variable(np.zeros(3)), pk.Variable(0.0)
    optimizer = kind(lambda x: dist.Normal(x @ w + b), [w, b], weight_decay=1e-4)
    first = optimizer.step(x, 1e3 * Y)
    assert first == pytest.approx(np.mean(1e6 * Y**2) / 2 + np.log(2 * np.pi) / 2)
    for _ in range(60):
        optimizer.step(x, 1e3 * Y)
    a = np.column_stack([x, np.ones(150)])
    best = np.linalg.solve(a.T @ a / 150 + 1e-4 * np.eye(4), a.T @ Y * 1e3 / 150)
    np.testing.assert_allclose(flat(optimizer), best, rtol=1e-5)


class InParts(StepRows):
    def total(self, function, *args):
        spans = [(0, 1), (1, 61), (61, self.rows)]
        parts = [function(self.x[a:b], self.y[a:b], a, *args) for a, b in spans]
        return tree.map(lambda *terms: sum(terms), *parts)


def test_sums_over_parts_follow_the_local_trajectory(kind):
    options = {"maxiter": 3} if kind is optim.HessianFree else {}
    local, parted = small(kind, **options), small(kind, **options)
    parted.prepare(X)
    for _ in range(3):
        loss = parted.advance(InParts(pk.asarray(X), pk.asarray(Y)))
        assert local.step(X, Y) == pytest.approx(float(loss), rel=1e-10)
    np.testing.assert_allclose(flat(parted), flat(local), rtol=1e-8)


def test_state_and_pickles_resume_bit_for_bit():
    first, loaded = small(optim.KFAC), small(optim.KFAC, seed=1)
    for _ in range(13):
        first.step(X[:40], Y[:40])
    for name, variable in first.state.items():
        target = loaded.state[name] if name in loaded.state else loaded.add_state(name, variable)
        target.assign(variable)
    for ours, theirs in zip(loaded.variables, first.variables):
        ours.assign(theirs)
    pickled = cloudpickle.loads(cloudpickle.dumps(first))
    for optimizer in (first, loaded, pickled):
        for _ in range(10):
            optimizer.step(X[40:80], Y[40:80])
        np.testing.assert_array_equal(flat(optimizer), flat(first))
    assert "fallback" in first.explain()


@pytest.mark.slow
def test_steps_inside_jit(kind):
    outside, inside = small(kind), small(kind)
    step = pk.jit(inside.step)
    for _ in range(12):
        assert step(X[:50], Y[:50]) == pytest.approx(float(outside.step(X[:50], Y[:50])), rel=0.2)
    assert inside.step_count == 12


def test_a_step_to_a_non_finite_loss_is_rejected():
    w = pk.Variable([1.0])
    predict = lambda x: dist.Normal(pk.where(x @ w < 1.01, x @ w, np.nan))
    optimizer, x = optim.KFAC(predict, [w]), np.ones((4, 1))
    optimizer.step(x, np.full(4, 5.0))
    assert (w.item(), optimizer.rejected_steps) == (1.0, 1)
    for _ in range(20):
        assert np.isfinite(float(optimizer.step(x, np.full(4, 5.0))))
    assert 1.0 < w.item() < 1.01


def test_bad_batches_change_nothing(kind):
    w = pk.Variable([0.0, 1.0, 1.0], name="slope")
    optimizer = kind(lambda x: dist.Normal(x @ pk.sqrt(w)), [w])
    optimizer.prepare(X)
    before = {name: v.numpy() for name, v in optimizer.state.items()}
    for y, message in [
        (Y, "slope"),
        (Y * np.nan, "loss is not"),
        (Y[:, None], "shape"),
        (Y[1:], "rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.step(X, y)
    np.testing.assert_equal({name: v.numpy() for name, v in optimizer.state.items()}, before)
    with pytest.raises(TypeError, match="predict must return a distribution"):
        kind(lambda x: x @ w, [w]).step(X, Y)


def test_the_kl_bound_limits_a_step():
    w = pk.Variable(np.zeros(3))
    optim.KFAC(lambda x: dist.Normal(x @ w), [w], max_kl=1e-4).step(X[:50], X[:50, 0])
    assert np.mean((X[:50] @ w.numpy()) ** 2) / 2 == pytest.approx(1e-4)


@pytest.mark.slow
def test_normalisation_and_dropout_keep_their_state():
    norm, dropout = nn.BatchNorm(8), nn.Dropout(0.1, seed=0)
    net = nn.Sequential(nn.Dense(3, 8, seed=0), norm, pk.tanh, dropout, nn.Dense(8, 2, seed=1))
    optimizer = optim.KFAC(lambda x: dist.Categorical(logits=net(x, training=True)), net.variables)
    x, labels = X.astype("float32") + 3, (X[:, 0] > 0).astype(int)
    for _ in range(60):
        optimizer.step(x, labels)
    assert np.mean(net(x).numpy().argmax(1) == labels) > 0.9


@pytest.mark.slow
def test_minibatches_train_a_student_t_network():
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 3)).astype("float32")
    y = (np.sin(2 * x[:, 0]) + x[:, 1] + 0.1 * random.standard_t(3, 2000)).astype("float32")
    net = nn.Sequential(nn.Dense(3, 16, seed=0), pk.tanh, nn.Dense(16, 2, seed=1))
    predict = lambda x: dist.StudentT(3.0, (z := net(x))[:, 0], pk.exp(z[:, 1]))
    optimizer = optim.KFAC(predict, net.variables)
    for rows in random.integers(2000, size=(400, 100)):
        optimizer.step(x[rows], y[rows])
    assert -pk.mean(predict(x).log_prob(y)) < dist.StudentT(3.0, 0, 0.1).entropy() + 0.25


def gradients(count, shape):
    return np.random.default_rng(1).normal(size=(count, *shape))


def test_shampoo_follows_its_definition():
    w = pk.Variable(np.zeros((3, 3)))
    optimizer = optim.Shampoo([w], 0.1, betas=(0.9, 0.99), decay=0.8, refresh_interval=3)
    expected = left = right = first = second = 0
    for t, g in enumerate(gradients(8, (3, 3)), 1):
        optimizer.apply_gradients([(g, w)])
        left, right = 0.8 * left + 0.2 * g @ g.T, 0.8 * right + 0.2 * g.T @ g
        first, second = 0.9 * first + 0.1 * g, 0.99 * second + 0.01 * g * g
        if t < 3 or t % 3 == 0:
            roots = [scipy.linalg.fractional_matrix_power(m, -0.25) for m in (left, right)]
        adam = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.99**t)) + 1e-8)
        direction = roots[0] @ first @ roots[1]
        expected -= 0.1 * direction * np.linalg.norm(adam) / np.linalg.norm(direction)
    np.testing.assert_allclose(w.numpy(), expected, atol=1e-6)


def test_soap_does_not_depend_on_the_axes_orientation():
    turns = [np.linalg.qr(g)[0] for g in gradients(2, (3, 3))]
    plain, turned = pk.Variable(np.zeros((3, 3))), pk.Variable(np.zeros((3, 3)))
    optimizer = optim.SOAP([plain, turned], 0.1, refresh_interval=2)
    for g in gradients(9, (3, 3))[2:]:
        optimizer.apply_gradients([(g, plain), (turns[0] @ g @ turns[1], turned)])
    np.testing.assert_allclose(turned.numpy(), turns[0] @ plain.numpy() @ turns[1], atol=1e-6)
    assert np.abs(plain.numpy()).max() > 0.05


@pytest.mark.parametrize("name", ["Shampoo", "SOAP"])
def test_variables_of_any_rank(name):
    ws = [pk.Variable(np.zeros(shape, "float32")) for shape in [(), (2, 1, 3, 9)]]
    unused = pk.Variable(np.ones(2))
    optimizer = getattr(optim, name)([*ws, unused], 0.1, largest_factor=4)
    target = gradients(1, (2, 1, 3, 9))[0].astype("float32")
    loss = lambda: (ws[0] - 1) ** 2 + pk.sum((ws[1] - target) ** 2) + 0 * pk.sum(unused)
    losses = [float(optimizer.step(loss)) for _ in range(100)]
    assert losses[-1] < 1e-2 * losses[0]
    np.testing.assert_array_equal(unused.numpy(), 1)


@pytest.mark.slow
def test_a_race_gives_each_the_same_start_and_budget():
    w = pk.Variable(np.zeros(3))
    predict = lambda x: dist.Normal(x @ w)
    rivals = [optim.SGD([w], 0.1), optim.SGD([w], 1e6), optim.HessianFree(predict, [w])]
    race = optim.race(rivals, predict, X, X[:, 0], seconds=0.1, batch_size=50, points=4, seed=0)
    start = np.mean(X[:, 0] ** 2) / 2 + np.log(2 * np.pi) / 2
    assert [curve.losses[0] for curve in race.curves.values()] == pytest.approx([start] * 3)
    assert race["SGD 0"].seconds[-1] >= 0.1
    assert race["HessianFree"].losses[-1] < start
    assert not race["SGD 1"].losses[-1] < start
    assert not w.numpy().any()
    assert [o.step_count for o in rivals] == [0, 0, 0]
    assert [len(axis.lines) for axis in race.plot().axes] == [3, 3]
    assert "HessianFree" in repr(race)


def test_a_race_deals_each_the_same_shuffled_batches_as_bare_arrays(monkeypatch):
    class Recorder(optim.SGD):
        def step(self, loss, x, y):
            seen.append((x["inputs"], y))
            return 0.0

    # Each step takes one second by this clock.
    monkeypatch.setattr(racing, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    seen, w = [], pk.Variable(np.zeros(3))
    rivals, predict = [Recorder([w], 0.1) for _ in "ab"], lambda x: dist.Normal(x["inputs"] @ w)
    optim.race(rivals, predict, {"inputs": X}, np.arange(150.0), seconds=4, batch_size=70)
    for x, y in seen:
        assert type(x) is type(y) is np.ndarray
        np.testing.assert_array_equal(x, X[y.astype(int)])
    first, second = np.reshape([y for _, y in seen[2:]], (2, 4, 70))  # After one each to compile.
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first[:2])) == len(np.unique(first[2:])) == 140 < len(np.unique(first))


def test_a_race_tunes_repeats_and_finds_first_crossings(monkeypatch):
    monkeypatch.setattr(racing, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    w, ones = pk.Variable(np.zeros(1)), np.ones((4, 1))
    rivals = {"tuned": optim.SGD([w], 0.01), "halving": optim.SGD([w], 0.5)}
    race = optim.race(
        rivals,
        lambda x: dist.Normal(x @ w),
        ones,
        np.zeros(4),
        seconds=6,
        seeds=2,
        trials={"tuned": 4},
        held_out=(ones, np.ones(4)),
        restart=lambda number: w.assign(4.0 * 2**number),
    )
    (best, shape), floor = next(iter(race.trials["tuned"])), np.log(2 * np.pi) / 2
    assert (best, shape, len(race.trials["tuned"])) == (pytest.approx(0.0625), "cosine", 4)
    # Halving takes 4 to 1 in two steps, and 8 in three; by this clock compiling takes one more.
    assert race.time_to(floor + 0.5)["halving"] == pytest.approx([3, 4])
    assert race.time_to(floor + 1e-9, held_out=True)["halving"] == pytest.approx([3, 4])
    assert np.isinf(race.time_to(floor)["tuned"]).all()
    assert (w.item(), rivals["tuned"].learning_rate) == (0, 0.01)
    assert "cosine" in repr(race)


def test_soap_follows_the_papers_algorithm():
    w = pk.Variable(np.zeros((3, 3)))
    optimizer = optim.SOAP([w], 0.1, betas=(0.9, 0.95), decay=0.8, refresh_interval=3, eps=1e-3)
    expected = left = right = first = second = 0
    for t, g in enumerate(gradients(10, (3, 3)), 1):
        optimizer.apply_gradients([(g, w)])
        left, right = 0.8 * left + 0.2 * g @ g.T, 0.8 * right + 0.2 * g.T @ g
        if t == 1:
            p, q = (np.linalg.eigh(m)[1][:, ::-1] for m in (left, right))
        first, second = 0.9 * first + 0.1 * g, 0.95 * second + 0.05 * (p.T @ g @ q) ** 2
        step = p.T @ first @ q / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.95**t)) + 1e-3)
        expected -= 0.1 * p @ step @ q.T
        if t % 3 == 0:
            rows, columns = (np.argsort(-np.diag(b.T @ m @ b)) for m, b in ((left, p), (right, q)))
            p, q = np.linalg.qr(left @ p[:, rows])[0], np.linalg.qr(right @ q[:, columns])[0]
            second = second[np.ix_(rows, columns)]
    np.testing.assert_allclose(w.numpy(), expected, atol=1e-9)


@pytest.mark.parametrize("shape", [(3, 7), (2, 4, 3)])
def test_muon_steps_along_the_polar_factor_of_its_momentum(shape):
    w, (g, h) = pk.Variable(np.zeros(shape)), 1e-30 * gradients(2, shape)
    optimizer = optim.Muon([w], 0.0, momentum=0.5, anneal=False)
    optimizer.apply_gradients([(g, w)])
    optimizer.learning_rate = 1.0
    optimizer.apply_gradients([(h, w)])
    u, s, vh = np.linalg.svd((1.5 * h + 0.25 * g).reshape(-1, shape[-1]), full_matrices=False)
    s /= np.linalg.norm(s / s[0], 8) * s[0]
    for _ in range(4):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    size = 0.2 * np.sqrt(max(len(u), shape[-1]))
    np.testing.assert_allclose(w.numpy().ravel(), -size * (u * s @ vh).ravel())
    assert (abs(s - 1) < 0.35).all()


def test_annealed_muon_is_schedule_free_averaging_of_its_steps():
    """Defazio et al.'s three sequences, written out, for a matrix with one singular value."""
    pattern = np.outer([0.6, 0.8], [1.0, 0.0, 0.0])
    w, sizes, polar = pk.Variable(np.zeros((2, 3))), np.cos(np.arange(12)) + 0.5, 1.0
    optimizer = optim.Muon([w], 0.1, momentum=0.5, betas=(0.9, 0.8), eps=0)
    for _ in range(4):
        polar = 3.4445 * polar - 4.775 * polar**3 + 2.0315 * polar**5
    velocity, square, iterates = 0.0, 0.0, [0.0]
    for t, g in enumerate(sizes, 1):
        optimizer.apply_gradients([(g * pattern, w)])
        velocity, square = 0.5 * velocity + g, 0.8 * square + 0.2 * g**2
        quotient = 0.5 * (g + 0.5 * velocity) / np.sqrt(square / (1 - 0.8**t))
        quotient = np.clip(quotient, -1, 1)
        iterates.append(iterates[-1] - 0.1 / np.sqrt(1 + t / 100) * quotient * polar * 3**0.5)
    average = np.average(iterates, weights=np.arange(len(iterates)))
    np.testing.assert_allclose(w.numpy(), (0.75 * average + 0.25 * iterates[-1]) * pattern)


def test_muon_at_its_defaults_settles_with_no_schedule():
    x = RANDOM.normal(size=(200, 4)).astype("float32")
    y, layer = x @ RANDOM.normal(size=(4, 3)).astype("float32") + 0.5, pk.nn.Dense(4, 3, seed=0)
    optimizer, loss = optim.Muon(layer.variables), lambda: pk.mean((layer(x) - y) ** 2)
    assert [float(optimizer.step(loss)) for _ in range(1000)][-1] < 1e-4 * np.var(y)


@pytest.mark.parametrize("spike", [1e6, 1e30])
def test_muon_recovers_from_a_spike_and_rests_at_a_rate_of_zero(spike):
    w = pk.Variable(np.zeros((4, 3), "float32"))
    optimizer, loss = optim.Muon([w]), lambda scale: scale * pk.sum((w - 1) ** 2)
    for step in range(300):
        optimizer.step(loss, np.float32(spike if step == 5 else 1))
    assert float(loss(1)) < 0.01
    optimizer.learning_rate, before = 0.0, w.numpy()
    optimizer.step(loss, np.float32(1))
    np.testing.assert_array_equal(w.numpy(), before)


def test_kfac_coasts_on_noisy_batches_and_undoes_a_step_too_far(monkeypatch):
    monkeypatch.setattr("probkit.optim.second_order.kfac._LARGE", 0)
    w, wall = pk.Variable(np.zeros(3)), pk.Variable(np.zeros(3), trainable=False)
    predict = lambda x: dist.Normal(x @ w + pk.where(pk.all(w == wall) & pk.any(w != 0), np.nan, 0))
    optimizer, rows = optim.KFAC(predict, [w]), iter(RANDOM.integers(150, size=(500, 30)))

    def step():
        before, chosen = w.numpy(), next(rows)
        optimizer.step(X[chosen], Y[chosen])
        return before

    for _ in range(400):
        step()
    np.testing.assert_allclose(w.numpy(), np.linalg.lstsq(X, Y)[0], atol=0.2)
    while not optimizer.state["coasted"]:
        step()
    there, rejected = w.numpy(), optimizer.rejected_steps
    with pytest.raises(ValueError, match="not finite"):
        optimizer.step(X[:30], Y[:30] * np.nan)
    np.testing.assert_array_equal(w.numpy(), there)
    wall.assign(there)
    step()
    assert optimizer.rejected_steps == rejected + 1


def test_a_low_rate_takes_short_steps_that_all_go_downhill():
    losses = lambda optimizer: np.array([float(optimizer.step(X, Y)) for _ in range(25)])
    falls = -np.diff(losses(small(optim.KFAC, learning_rate=1e-4)))
    assert np.all(falls > 0) and falls.sum() < 0.05


@pytest.mark.parametrize("frozen", [True, False])
def test_a_variable_that_is_frozen_or_has_no_rate_stays_while_the_rest_converge(kind, frozen):
    w, b, x = pk.Variable(np.zeros(3)), pk.Variable(5.0), X + 1
    optimizer = kind(lambda x: dist.Normal(x @ w + b), [{"variables": w}, {"variables": b}])
    optimizer.step(x, Y)
    held = b.item()
    if frozen:
        b.trainable = False
    else:
        optimizer.groups[1]["learning_rate"] = 0.0
    for _ in range(40):
        optimizer.step(x, Y)
    assert b.item() == held
    np.testing.assert_allclose(w.numpy(), np.linalg.lstsq(x, Y - held)[0], atol=1e-6)
