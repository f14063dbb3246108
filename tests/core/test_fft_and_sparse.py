"""Fourier transforms against NumPy's, and sparse products against dense ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import probkit as pk
from probkit import distributions as dist
from probkit.testing import check_grads

RNG = np.random.default_rng(0)
REAL = RNG.normal(size=(3, 4, 5))
COMPLEX = REAL + 1j * RNG.normal(size=REAL.shape)
DENSE = RNG.normal(size=(6, 4)) * (RNG.random((6, 4)) < 0.4)


@pytest.mark.parametrize("name", pk.fft.__all__[:10])
def test_transforms(name):
    x = REAL if name in ("rfft", "rfftn", "ihfft") else COMPLEX
    if name.endswith("n"):
        choices = [
            {},
            {"axes": (2, 0)},
            {"s": (3, 7), "axes": (0, 1)},
            {"s": (-1, 2), "axes": (2, 1)},
        ]
    else:
        choices = [{}, {"n": 1}, {"n": 7, "axis": 0}, {"n": 4, "axis": -2}]
    for options, norm in zip(choices, ["backward", "ortho", "forward", "ortho"]):
        ours, theirs = (
            getattr(module, name)(x, norm=norm, **options) for module in (pk.fft, np.fft)
        )
        assert_allclose(ours.numpy(), theirs, atol=1e-13, strict=True)
    single = x.astype(np.float32 if x is REAL else np.complex64)
    assert getattr(pk.fft, name)(single).dtype == getattr(np.fft, name)(single).dtype


def test_frequencies_and_shifts():
    for n in 1, 4, 5:
        assert_allclose(pk.fft.fftfreq(n, d=0.1), np.fft.fftfreq(n, 0.1))
        assert_allclose(pk.fft.rfftfreq(n, d=0.1), np.fft.rfftfreq(n, 0.1))
    assert_allclose(pk.fft.fftshift(REAL), np.fft.fftshift(REAL))
    assert_allclose(pk.fft.ifftshift(REAL, axes=2), np.fft.ifftshift(REAL, 2))
    with pytest.raises(ValueError, match="norm must be"):
        pk.fft.fft(REAL, norm="unit")
    with pytest.raises(TypeError, match="use fft"):
        pk.fft.rfft(COMPLEX)


def test_a_model_convolves_by_transforms():
    t = np.arange(16)
    blur = lambda xp, rate, x: xp.fft.irfft(xp.fft.rfft(x) * xp.fft.rfft(xp.exp(-rate * t)))
    x = RNG.normal(size=16)

    def model(m, x, y):
        m.observe("y", dist.Normal(blur(pk, m.param("rate", support=dist.positive), x), 1), y)

    assert_allclose(
        pk.Model(model, {"x": x, "y": blur(np, 0.3, x)}).fit().params["rate"], 0.3, rtol=1e-6
    )


@pytest.mark.parametrize(
    "kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.lil_array]
)
def test_sparse_products(kind):
    matrix = kind(DENSE)
    for shape in (4,), (4, 2), (3, 4, 2):
        x = pk.asarray(RNG.normal(size=shape))
        y = x.mT if x.ndim > 1 else x
        assert type(matrix @ x) is pk.Tensor
        assert_allclose(pk.jit(lambda x: matrix @ x)(x), DENSE @ x.numpy())
        assert_allclose(y @ matrix.T, y.numpy() @ DENSE.T)
    check_grads(lambda x: pk.sin(matrix @ x), (x,))
    assert_allclose(pk.vmap(lambda x: pk.matmul(matrix, x))(x), DENSE @ x.numpy())
    weights = pk.Variable(np.ones(4))
    with pk.GradientTape() as tape:
        total = pk.sum(matrix @ weights)
    assert_allclose(tape.gradient(total, weights), DENSE.sum(0))
    with pytest.raises(ValueError, match=r"shapes \(6, 4\) and \(6,\)"):
        matrix @ pk.ones(6)


def test_compiled_code_sees_a_sparse_matrix_change():
    matrix = sparse.csr_array(DENSE)
    product = pk.jit(lambda x: matrix @ x)
    product(np.ones(4))
    matrix.data *= 2
    assert_allclose(product(np.ones(4)), 2 * DENSE.sum(1))


def counts(m, x, y):
    effects = m.latent(
        "effects", dist.Normal(0, m.param("spread", dist.HalfNormal(1))), shape=x.shape[1]
    )
    m.observe("y", dist.Poisson(log_rate=m.param("mean") + x @ effects), y)


@pytest.mark.slow
def test_a_sparse_matrix_is_data_by_row(tmp_path):
    x = RNG.normal(size=(60, 8)) * (RNG.random((60, 8)) < 0.2)
    y = RNG.poisson(np.exp(1 + x @ np.linspace(-0.7, 0.7, 8))).astype(float)
    y[3] = np.nan
    dense, thin = (
        pk.Model(counts, {"x": z, "y": y}, missing="drop").fit() for z in (x, sparse.csr_matrix(x))
    )
    assert_allclose(thin.log_likelihood, dense.log_likelihood)
    for new in np.eye(8)[:3], np.ones((2, 8)):
        assert_allclose(
            thin.predict({"x": sparse.csr_array(new)})["y"],
            dense.predict({"x": new})["y"],
            rtol=1e-6,
        )
    pk.save(tmp_path / "fit.pk", thin)
    found = pk.load(tmp_path / "fit.pk").predict({"x": sparse.csr_array(x[:5])})["y"]
    assert_allclose(found, dense.predict({"x": x[:5]})["y"], rtol=1e-6)
    with pytest.raises(ValueError, match="sparse matrix of 8 columns"):
        thin.predict({"x": sparse.eye_array(3, 7)})


def test_sparse_data_keep_scipys_methods_and_may_have_long_rows():
    def model(m, x, y):
        beta = m.param("beta", shape=x.shape[0])
        assert x.sum() == matrix.sum() and x[:, :1].shape == (x.shape[0], 1)
        m.observe("y", dist.Normal(beta @ x + x.T @ beta, 1), y)

    matrix = sparse.csr_array(DENSE.T)
    fit = pk.Model(model, {"x": matrix, "y": 2 * DENSE @ np.arange(4)}).fit()
    assert_allclose(fit.params["beta"], np.arange(4), atol=1e-6)

    def line(m, x, y):
        m.observe("y", dist.Normal(x @ (m.param("slope") * pk.ones(3000)), 1), y)

    long = sparse.vstack([np.ones((1, 3000)), sparse.eye_array(3000)])
    assert_allclose(pk.Model(line, {"x": long, "y": 2 * long.sum(1)}).fit().params["slope"], 2)
