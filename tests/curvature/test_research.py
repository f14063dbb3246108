"""Weights that are scaled, masked, sliced or tied; weighted losses; and tools on operators."""

import numpy as np
import pytest

import probkit as pk
from probkit import curvature, nn, optim
from probkit import distributions as dist
from probkit.compiler import Jit
from probkit.curvature import KFAC
from tests.curvature.models import Network, normal, normal_fisher, variables

X, Y = normal(6, 4), normal(6, 3, seed=2)
MASK = np.tri(4, 3)


def close(actual, desired, atol=1e-8):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(desired), atol=atol, rtol=0)


def apart(x, w):
    return pk.concat([x @ w[:, :1], 2 * pk.tanh(x[:, ::-1]) @ w[:, 1:]], axis=1)


FORMS = {
    "scaled": ([(4, 3), (3,)], lambda x, w, b: x @ (w / 7) + b),
    "scaled and turned": ([(3, 4)], lambda x, w: x @ (0.5 * w).T),
    "masked": ([(4, 3)], lambda x, w: x @ (w * MASK)),
    "triangular": ([(3, 4)], lambda x, w: x @ pk.where(MASK.T > 0, w, 0).T),
    "scaled by column": ([(4, 3)], lambda x, w: x @ (w * np.arange(3.0))),
    "sliced": ([(6, 5)], lambda x, w: x @ w[1:5, ::2]),
    "picked": ([(4, 5)], lambda x, w: x @ w[:, np.array([4, 0])]),
    "one of a stack": ([(2, 4, 3)], lambda x, w: x @ (3 * w[1])),
    "in two parts": ([(4, 3)], apart),
    "positions": ([(5, 2)], lambda x, p: (x.reshape(-1, 2, 2) + p[pk.arange(2)]) @ MASK[:2]),
    "sliced positions": ([(1, 5, 2)], lambda x, p: (x.reshape(-1, 2, 2) + p[:, 1:3]) @ MASK[:2]),
}


@pytest.mark.parametrize("form", FORMS)
def test_blocks_are_exact_for_a_linear_model(form):
    shapes, layer = FORMS[form]
    weights = variables(*shapes)
    model = lambda x: layer(x, *weights)
    op, exact = KFAC(lambda x: dist.Normal(model(x)), weights, X), normal_fisher(model, weights, X)
    assert [block.kind for block in op.blocks] == ["kron"]
    close(op.with_data(2 * X).with_data(X).to_dense(), exact)
    close(op.diagonal(), np.diag(exact))
    v = normal(len(exact))
    close(op.solve(v, 0.1), np.linalg.solve(exact + 0.1 * np.eye(len(v)), v))


def test_a_tied_table_is_exact_where_its_uses_are_alike_and_apart():
    (table,) = variables((5, 2))
    model = lambda x: pk.concat([table[x[0]] @ X[:2], (x[1] @ table.T)], axis=1)
    # Each row of the table is looked up equally often, and each use has outputs of its own.
    rows, predict = (np.arange(10) % 5, normal(10, 2)), lambda x: dist.Normal(model(x))
    op = KFAC(predict, [table], (rows[0] // 2, -3 * rows[1])).with_data(rows)
    assert "tied" in op.explain()
    close(op.to_dense(), curvature.Fisher(predict, [table], rows).to_dense())


def test_overlapping_parts_fall_back():
    (w,) = variables((4, 3))
    op = KFAC(lambda x: dist.Normal(x @ w[:, :2] + x @ w[:, 1:]), [w], X)
    assert "fallback" in op.explain()


@pytest.mark.parametrize("kind", [optim.KFAC, pytest.param(optim.EKFAC, marks=pytest.mark.slow)])
def test_steps_train_such_weights(kind):
    w, u, v = weights = variables((4, 3), (4, 3), (4, 3))
    outputs = lambda x: pk.concat([x @ (w * MASK), apart(x, u), x @ v], axis=1)
    target = outputs(X).numpy()
    for variable in weights:
        variable.assign(0.0)
    optimizer = kind(lambda x: dist.Normal(outputs(x)), weights)
    for _ in range(60):
        optimizer.step(X, target)
    close(outputs(X), target, 1e-5)


def test_ekfac_steps_on_the_fishers_diagonal_in_its_basis():
    (w,), x = variables((2, 3)), normal(8, 4, 2)
    model = lambda x: pk.sum(pk.tanh(x @ w), axis=1)
    optimizer = optim.EKFAC(lambda x: dist.Normal(model(x)), [w], 0.0, estimator="exact")
    optimizer.step(x, normal(8, 3))
    state, block = optimizer.state, optimizer.blocks[0]
    basis = np.kron(state["0/basis_0"].numpy(), state["0/basis_1"].numpy())
    measured = np.diag(basis.T @ normal_fisher(model, [w], x) @ basis)
    scales = state["0/scales_total"] / state["0/scales_weight"]
    close(scales.ravel(), (measured + block.eigenvalues().ravel()) / 2, 1e-7)


@pytest.mark.parametrize("kind", ["Hessian", "GGN", "Fisher", "EmpiricalFisher", "KFAC", "EKFAC"])
def test_a_weight_counts_as_repeats(kind):
    net, counts = Network(), np.array([2, 0, 1, 0, 3, 0])
    x, y, make = X[:, :2], Y[:, :2], getattr(curvature, kind)
    weighted = make(net, net.variables, x, np.where(counts[:, None], y, np.nan), weights=counts)
    repeated = make(net, net.variables, x.repeat(counts, 0), y.repeat(counts, 0))
    close(weighted.to_dense(), repeated.to_dense())
    assert weighted.log_likelihood() == pytest.approx(repeated.log_likelihood())


def test_padding_is_left_out_of_factors_and_steps():
    layer, real = nn.Dense(2, 3, dtype="float64", seed=0), np.arange(3) < np.array([[3], [1], [2]])
    x = np.where(real[..., None], normal(3, 3, 2), 1e3)
    y = np.where(real[..., None], normal(3, 3, 3, seed=5), np.nan)
    predict = lambda x: dist.Normal(layer(x))
    exact = normal_fisher(layer, layer.variables, x[real]) * real.sum() / 3
    close(KFAC(predict, layer.variables, x, weights=real).to_dense(), exact)
    optimizer = optim.KFAC(predict, layer.variables)
    for _ in range(30):
        optimizer.step(x, y, real)
    best = np.linalg.lstsq(np.column_stack([x[real], np.ones(6)]), y[real])[0]
    close(layer.weight, best[:2], 1e-6)
    with pytest.raises(ValueError, match="weights"):
        optimizer.step(x, y, -1.0 * real)


@pytest.mark.parametrize("kind", ["Hessian", "KFAC", "EKFAC"])
def test_other_rows_need_no_new_trace(kind, monkeypatch):
    net, make = Network(), getattr(curvature, kind)
    first, fresh = (make(net, net.variables, X[:, i : i + 2], Y[:, :2]) for i in (0, 2))
    before, expected = first.to_dense(), fresh.to_dense()
    if kind != "EKFAC":
        monkeypatch.delattr(Jit, "_trace")
    close(first.with_data(X[:, 2:], Y[:, :2]).to_dense(), expected)
    close(first.to_dense(), before)


def test_the_exact_estimator_gives_way_only_where_slow_and_unasked(monkeypatch):
    layer = nn.Dense(4, 20, seed=0)
    make = lambda **options: KFAC(lambda x: dist.Normal(layer(x)), layer.variables, X, **options)
    assert make().estimator == "exact"
    monkeypatch.setattr("probkit.curvature.approximate._CHEAP", 100)
    assert (make().estimator, make(estimator="exact").estimator) == ("sampled", "exact")


@pytest.mark.parametrize("size", [10, 400])
def test_both_ends_of_the_spectrum(size):
    w, values = pk.Variable(np.zeros(size)), np.r_[-2, 0, np.linspace(1, 3, size - 3), 9]
    hessian = curvature.Hessian.of(lambda: pk.sum(values * w * w) / 2, [w])
    found, vectors = hessian.eigh(top=1, bottom=2)
    close(found, [9, 0, -2])
    close(abs(vectors), np.eye(size)[:, [-1, 1, 0]], 1e-6)
    close(hessian.eigh(bottom=1, tol=1e-6, start=vectors[:, 2])[0], [-2], 1e-5)


def test_influence_predicts_refits():
    x, labels, w = normal(40, 3), normal(40, seed=3) > 0, pk.Variable(np.zeros(3))
    losses = lambda w, rows: -dist.Bernoulli(logits=x[rows] @ w).log_prob(labels[rows])
    train, test = slice(36), slice(36, None)

    def refit(extra):
        loss = lambda w: (1 / 36 + extra) @ losses(w, train) + 0.05 * w @ w
        return optim.minimize(loss, np.zeros(3)).x

    w.assign(refit(np.zeros(36)))
    hessian = curvature.Hessian(
        lambda x: dist.Bernoulli(logits=x @ w), [w], x[train], labels[train]
    )
    found = curvature.influence(hessian, *[(x[s], labels[s]) for s in (train, test)], damping=0.1)
    up, down = (losses(refit(h * np.eye(36)[7]), test) for h in (1e-5, -1e-5))
    assert found.shape == (36, 4)
    close(found[7], (up - down) / 2e-5, 1e-6)


def test_influence_keeps_rows_that_affect_each_other_together():
    x, y, w = normal(9, 3), normal(9, seed=3), pk.Variable(np.zeros(3))
    fisher = curvature.Fisher(lambda x: dist.Normal((x - x.mean(axis=0)) @ w), [w], x)
    centred = x - x.mean(axis=0)
    scores = y[:, None] * centred
    expected = -scores @ np.linalg.solve(centred.T @ centred / 9, scores.T)
    close(curvature.influence(fisher, (x, y), (x, y)), expected)


def test_a_convolution_read_in_place_is_still_a_layer():
    layer, x = nn.Conv2D(8, 2, 2, dtype="float64", seed=0), normal(2, 3, 2, 8)
    op = KFAC(lambda x: dist.Normal(layer(x)), layer.variables, x)
    assert "convolution" in op.explain()
    close(op.to_dense(), normal_fisher(layer, layer.variables, x))


@pytest.mark.slow
def test_padding_stays_out_of_the_factors_behind_attention():
    block, x = nn.TransformerBlock(4, 2, causal=True, dtype="float64", seed=0), normal(5, 4, 4)
    predict, real = lambda x: dist.Normal(block(x)), np.tile(np.arange(4) < 2, (5, 1))
    padded = KFAC(predict, block.variables, x, weights=real, estimator="exact")
    close(padded.to_dense(), KFAC(predict, block.variables, x[:, :2], estimator="exact").to_dense())


def test_a_mask_on_the_outputs_leaves_a_layer_exact():
    (w,), mask = variables((4, 3)), np.tile([1.0, 1.0, 0.0], (6, 1))
    found = KFAC(lambda x: dist.Normal(x @ w), [w], X, weights=mask, estimator="exact")
    close(found.to_dense(), np.kron(X.T @ X / 6, np.diag(mask[0])))


def test_repeated_eigenvalues_are_all_found():
    (w,), x = variables((30, 10)), normal(25, 30)
    values, vectors = curvature.Fisher(lambda x: dist.Normal(x @ w), [w], x).eigh(12, bottom=5)
    dense = np.kron(x.T @ x / 25, np.eye(10))
    close(values, np.linalg.eigvalsh(dense)[np.r_[-1:-13:-1, 4:-1:-1]])
    close(vectors.T @ vectors, np.eye(17), 1e-6)
    close(dense @ vectors, vectors * values, 1e-6)


def test_influence_under_a_mask():
    (w,), mask = variables((4, 3)), np.tile([1.0, 1.0, 0.0], (6, 1))
    masked = curvature.Hessian(lambda x: dist.Normal(x @ w), [w], X, Y, weights=mask)
    cut = curvature.Hessian(lambda x: dist.Normal((x @ w)[:, :2]), [w], X, Y[:, :2])
    rows = X, np.where(mask, Y, np.nan), mask
    expected = curvature.influence(cut, (X, Y[:, :2]), (X, Y[:, :2]), damping=0.1)
    close(curvature.influence(masked, rows, rows, damping=0.1), expected)
    with pytest.raises(ValueError, match=r"\(x, y, weights\)"):
        curvature.influence(masked, (X, Y), rows)
