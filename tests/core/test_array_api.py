"""The array functions against NumPy, eager and compiled."""

import numpy as np
import pytest

import probkit as pk

RNG = np.random.default_rng(0)
V, W = RNG.normal(size=7), RNG.normal(size=7)
M, T = RNG.normal(size=(3, 5)), RNG.normal(size=(2, 3, 4))
Z = V + 1j * W
TIES = np.array([2.0, np.nan, -1.0, 2.0, np.inf, -1.0, 2.0, np.nan])
INTS = RNG.integers(-5, 6, size=(3, 4)).astype(np.int16)
EMPTY = np.zeros((0, 3))

# Each takes the namespace, then the arrays.
CALLS = {
    "var": (lambda xp, x: xp.var(x, axis=(0, 2), correction=1, keepdims=True), T),
    "var complex": (lambda xp, x: xp.var(x), Z),
    "std int": (lambda xp, x: xp.std(x, axis=0), INTS),
    "mean": (lambda xp, x: xp.mean(x, axis=-1), INTS),
    "prod": (lambda xp, x: xp.prod(x, axis=(0, 2), keepdims=True), T),
    "prod empty": (lambda xp, x: xp.prod(x, axis=0), EMPTY),
    "prod bool": (lambda xp, x: xp.prod(x > -4, axis=0), INTS),
    "sum empty": (lambda xp, x: xp.sum(x, axis=0), EMPTY),
    "all empty": (lambda xp, x: xp.all(x, axis=0), EMPTY),
    "argmax": (lambda xp, x: xp.argmax(x), TIES),
    "argmin": (lambda xp, x: xp.argmin(x, axis=1, keepdims=True), INTS),
    "cumulative_sum": (lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True), INTS),
    "cumulative_prod": (lambda xp, x: xp.cumulative_prod(x, axis=1, include_initial=True), T),
    "cumulative_prod int": (lambda xp, x: xp.cumulative_prod(x, axis=0), INTS),
    "cumulative_prod empty": (lambda xp, x: xp.cumulative_prod(x, axis=0), EMPTY),
    "diff": (lambda xp, x: xp.diff(x, n=2, axis=0, prepend=1.0, append=x[:1]), M),
    "diff bool": (lambda xp, x: xp.diff(x > 0), V),
    "logaddexp": (lambda xp, x: xp.logaddexp(x[:, None], -x), np.array([-np.inf, 0, 1e3, np.inf])),
    "count_nonzero": (lambda xp, x: xp.count_nonzero(x, axis=1), INTS),
    "sort": (lambda xp, x: xp.sort(x, axis=1), T),
    "sort nan": (lambda xp, x: xp.sort(x), TIES),
    "sort empty": (lambda xp, x: xp.sort(x, axis=0), EMPTY),
    "argsort": (lambda xp, x: xp.argsort(x, stable=True), TIES),
    "searchsorted": (lambda xp, x, y: xp.searchsorted(xp.sort(x), y), V, M),
    "searchsorted left": (lambda xp, x: xp.searchsorted(xp.sort(x), x), TIES),
    "searchsorted right": (
        lambda xp, x: xp.searchsorted(x, x, side="right", sorter=xp.argsort(x)),
        TIES,
    ),
    "searchsorted empty": (lambda xp, x: xp.searchsorted(x[:0], x), V),
    "take": (lambda xp, x, i: xp.take(x, i % 3, axis=1), T, INTS),
    "take_along_axis": (lambda xp, x, i: xp.take_along_axis(x, i[None] % 2, axis=0), T, INTS),
    "roll": (lambda xp, x: xp.roll(x, (1, -6), axis=(0, 2)), T),
    "roll flat": (lambda xp, x: xp.roll(x, 2), M),
    "repeat": (lambda xp, x: xp.repeat(x, 2, axis=1), T),
    "repeat each": (lambda xp, x: xp.repeat(x, np.array([2, 0, 1]), axis=0), M),
    "tile": (lambda xp, x: xp.tile(x, (2, 1, 3)), M),
    "tile short": (lambda xp, x: xp.tile(x, 2), T),
    "meshgrid": (lambda xp, x: xp.stack(xp.meshgrid(x, x[:2], x[:3])), V),
    "meshgrid ij": (lambda xp, x: xp.stack(xp.meshgrid(x, x[:2], indexing="ij")), V),
    "linspace": (lambda xp, x, y: xp.linspace(x, y, 4), V, W),
    "linspace open": (lambda xp: xp.linspace(0, 1, 5, endpoint=False, dtype=np.float32),),
    "linspace one": (lambda xp: xp.linspace(2, 3, 1),),
    "tril": (lambda xp, x: xp.tril(x, k=-1), T),
    "triu bool": (lambda xp, x: xp.triu(x > 0, k=1), M),
    "pad": (lambda xp, x: xp.pad(x, ((1, 0), (2, 3)), constant_values=(7, 8)), M),
    "pad reflect": (lambda xp, x: xp.pad(x, 4, "reflect"), M),
    "diag": (lambda xp, x: xp.diag(x, 2) + xp.diag(x, -2), V),
    "diagonal": (lambda xp, x: xp.concat([xp.diag(x, k) for k in range(-4, 7)]), M),
    "diagonal tall": (lambda xp, x: xp.concat([xp.diag(x.T, k) for k in range(-6, 5)]), M),
    "trace": (lambda xp, x: xp.trace(x, 1, 0, 2), T),
    "swapaxes": (lambda xp, x: xp.swapaxes(x, -1, 0), T),
    "tensordot": (lambda xp, x: xp.tensordot(x, x, axes=([2, 0], [2, 0])), T),
    "tensordot count": (lambda xp, x, y: xp.tensordot(x.mT, y, axes=1), T, M),
    "vecdot": (lambda xp, x: xp.vecdot(x, xp.stack([x, x * x])), Z),
    "dot": (lambda xp, x: xp.dot(x, x.mT), T),
    "outer": (lambda xp, x, y: xp.outer(x, y), V, M),
    "matmul empty": (lambda xp, x: x.T @ x, EMPTY),
    "matmul int": (lambda xp, x: x @ x.T, INTS),
    "matmul bool": (lambda xp, x: (x > 0) @ (x.T < 0), INTS),
    "clip": (lambda xp, x: xp.clip(x, -1, 2), INTS),
    "sign": (lambda xp, x: xp.sign(x), Z),
    "methods": (lambda xp, x: x.transpose(2, 0, 1).cumsum(1).clip(-1, 1).std(0, ddof=1), T),
    "more methods": (lambda xp, x: x.round(1).flatten().repeat(2).take([0, 5]).conj(), M),
}


@pytest.mark.parametrize("name", CALLS)
def test_agrees_with_numpy(name, maybe_jit):
    call, *arrays = CALLS[name]
    with np.errstate(invalid="ignore"):
        expected = call(np, *arrays)
    found = maybe_jit(lambda *xs: call(pk, *xs))(*map(pk.asarray, arrays))
    assert type(found) is pk.Tensor
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-12, atol=1e-14, strict=True)


@pytest.mark.parametrize(
    "name",
    ["var", "var complex", "prod", "cumulative_prod", "diff", "sort", "roll", "repeat each", "tile"]
    + ["linspace", "pad", "pad reflect", "diag", "trace", "tensordot", "vecdot", "sign"],
)
def test_derivatives(name):
    call, *arrays = CALLS[name]
    pk.testing.check_grads(lambda *xs: call(pk, *xs), arrays)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("bij,bjk->bki", [(5, 2, 3), (5, 3, 4)]),
        ("...i,...i->...", [(4, 1, 3), (2, 3)]),
        ("i...j,j...->i...", [(2, 5, 3), (3, 1)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
        ("i,j->ij", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("ni,ij,nj->n", [(4, 3), (3, 3), (4, 3)]),
        ("ab,bc,cd,xy->da", [(2, 3), (3, 4), (4, 5), (2, 2)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(subscripts, shapes):
    arrays = [RNG.normal(size=shape) for shape in shapes]
    found = pk.einsum(subscripts, *arrays).numpy()
    np.testing.assert_allclose(found, np.einsum(subscripts, *arrays), rtol=1e-12, strict=True)


def test_the_standards_main_namespace_is_complete():
    names = """abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype
    atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift
    bitwise_xor broadcast_arrays broadcast_to can_cast ceil clip concat conj copysign cos cosh
    count_nonzero cumulative_prod cumulative_sum diff divide e empty empty_like equal exp
    expand_dims expm1 eye finfo flip floor floor_divide from_dlpack full full_like greater
    greater_equal hypot iinfo imag inf isdtype isfinite isinf isnan less less_equal linspace log
    log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul
    matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply nan negative newaxis
    nextafter nonzero not_equal ones ones_like permute_dims pi positive pow prod real reciprocal
    remainder repeat reshape result_type roll round searchsorted sign signbit sin sinh sort sqrt
    square squeeze stack std subtract sum take take_along_axis tan tanh tensordot tile tril triu
    trunc unique_all unique_counts unique_inverse unique_values unstack var vecdot where zeros
    zeros_like"""
    assert set(names.split()) <= set(pk.__all__)
    assert pk.ones(2).__array_namespace__() is pk
    assert pk.__array_namespace_info__().dtypes(kind="complex floating").keys() == {
        "complex64",
        "complex128",
    }
    assert (pk.ones(2, dtype=pk.float32) * pk.finfo(pk.float64).eps).dtype == pk.float32
    assert pk.iinfo(pk.asarray(INTS)).max == 32767
    assert pk.can_cast(pk.int8, pk.int16) and not pk.can_cast(pk.ones(1), pk.float32)


def test_descending_sorts_are_stable():
    assert pk.argsort([1, 3, 1, 3], descending=True).tolist() == [1, 3, 0, 2]


def test_shapes_that_depend_on_data():
    x = pk.asarray([[3.0, 0.0], [1.0, 3.0]])
    for ours, theirs in zip(pk.unique_all(x), np.unique_all(x.numpy())):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    assert [i.tolist() for i in pk.nonzero(x)] == [[0, 1, 1], [0, 0, 1]]
    assert len(pk.unique_values([np.nan, np.nan])) == 2
    for f in (pk.nonzero, pk.unique_counts, lambda x: x[x > 0]):
        with pytest.raises(TypeError, match="shape depends"):
            pk.jit(f)(x)


def test_segment_sum(maybe_jit):
    grouped = maybe_jit(lambda x, ids: pk.segment_sum(x, ids, 4))
    np.testing.assert_allclose(
        grouped(M, np.array([2, 0, 2])), [M[1], 0 * M[0], M[0] + M[2], 0 * M[0]]
    )
    for bad in (4, -1):
        with pytest.raises(IndexError, match=f"segment id {bad} "):
            grouped(M, np.array([0, bad, 1]))


def test_band_part(maybe_jit):
    band = maybe_jit(pk.band_part)
    np.testing.assert_array_equal(band(T, 1, -1), np.triu(T, -1))
    np.testing.assert_array_equal(band(T, np.array(0), np.array(2)), np.tril(np.triu(T), 2))


def test_float16_accumulates_in_float32(maybe_jit):
    def sums(x, ids):
        spread = pk.grad(lambda w: pk.sum(w * x))(x[0])
        looked_up = pk.grad(lambda w: pk.sum(w[ids]))(x[:1])[0]
        summaries = [pk.sum(x), x @ x, pk.cumulative_sum(x)[-1], pk.einsum("i,i", x, x)]
        return pk.stack(
            [*summaries, pk.vecdot(x, x), pk.segment_sum(x, ids, 1)[0], spread, looked_up]
        )

    found = maybe_jit(sums)(pk.ones(5000, dtype=pk.float16), np.zeros(5000, int))
    np.testing.assert_array_equal(found.numpy(), np.full(8, 5000, np.float16), strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.einsum("ij,jk", M, M), ValueError, "'j' lengths 5 and 3"),
        (lambda: pk.einsum("ijk", M), ValueError, "does not fit"),
        (lambda: pk.einsum("i->ij", V), ValueError, "invents"),
        (lambda: pk.tensordot(M, M, axes=1), ValueError, "cannot pair"),
        (lambda: pk.vecdot(V, M), ValueError, "one length"),
        (lambda: pk.pad(M, -1), ValueError, "pad_width"),
        (lambda: pk.repeat(V, [1, 2]), ValueError, "one count, or 7"),
        (lambda: pk.tril(V), ValueError, "needs a matrix"),
        (lambda: pk.sort(Z), TypeError, "complex128"),
        (lambda: pk.take_along_axis(V, [7]), IndexError, "out of range"),
        (lambda: pk.segment_sum(M, [0, 1]), ValueError, "leading axes"),
        (lambda: pk.max(EMPTY, axis=0), ValueError, "length 0"),
        (lambda: pk.add(V, M), ValueError, r"\(7,\) and \(3, 5\)"),
        (lambda: pk.asarray(["a"]), TypeError, "numbers"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("order", "CF")
def test_a_long_float32_mean_does_not_drift(order):
    x = np.full((300_000, 2), 1000.1, np.float32, order)
    np.testing.assert_allclose(pk.mean(pk.asarray(x, copy=False), 0), [1000.1] * 2, 1e-6)
