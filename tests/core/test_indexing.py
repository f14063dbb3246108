"""Indexing and updates against NumPy, on random keys."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import probkit as pk


@st.composite
def arrays_and_keys(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    lookup = draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    key, axis, dots = [], 0, False
    for kind in draw(st.lists(st.sampled_from("ssiiaaamn.bl"), max_size=5)):
        if kind in "nb":
            key.append(None if kind == "n" else draw(st.booleans()))
        elif axis == len(shape) or (kind == "." and dots):
            continue
        elif kind == ".":
            key.append(...)
            axis, dots = draw(st.integers(axis, len(shape))), True
        elif kind == "m":
            lengths = shape[axis : axis + draw(st.integers(1, 2))]
            key.append(rng.random(lengths) < 0.6)
            axis += len(lengths)
        else:
            n, axis = shape[axis], axis + 1
            if kind == "s" or not n:
                key.append(draw(st.slices(n + 1)))
            elif kind == "i":
                key.append(draw(st.integers(-n, n - 1)))
            else:
                index = rng.integers(-n, n, lookup[draw(st.integers(0, 1)) :], np.int32)
                key.append(index.tolist() if kind == "l" and index.ndim < 2 else index)
    return rng.normal(size=shape), tuple(key)


@pytest.mark.slow
@settings(max_examples=300)
@given(arrays_and_keys())
def test_reading_writing_and_gradients_match_numpy(example):
    x, key = example
    try:
        expected = np.asarray(x[key])
    except IndexError:
        with pytest.raises(IndexError):
            pk.asarray(x)[key]
        return
    found, pull = pk.vjp(lambda x: x[key], x)
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)
    values = np.arange(1.0, expected.size + 1).reshape(expected.shape)
    places = np.asarray(np.arange(x.size).reshape(x.shape)[key]).ravel()
    summed = np.bincount(places, values.ravel(), x.size).reshape(x.shape)
    np.testing.assert_array_equal(pull(values)[0], summed)
    np.testing.assert_allclose(pk.asarray(x).at[key].add(values), x + summed, atol=1e-12)
    replaced = x.copy()
    replaced[key] = 2 * expected
    np.testing.assert_array_equal(pk.asarray(x).at[key].set(2 * expected), replaced)


def test_the_last_of_repeated_sets_stays_and_takes_the_gradient(maybe_jit):
    f = maybe_jit(lambda v, i: pk.zeros(2).at[i].set(v))
    v, i = np.array([1.0, 2.0, 3.0]), np.array([0, 1, 0])
    assert f(v, i).tolist() == [3, 2]
    assert pk.grad(lambda v: pk.sum(f(v, i)))(v).tolist() == [0, 1, 1]


def test_a_traced_mask_can_set_or_add_one_value(maybe_jit):
    f = maybe_jit(lambda x: x.at[x < 0].set(0).at[x[:, 0] > 0].add(np.array([10, 20])))
    assert f(pk.asarray([[1.0, -2.0], [-3.0, 4.0]])).tolist() == [[11, 20], [0, 4]]


USES = {
    "read": lambda x, i: x[i],
    "unused": lambda x, i: (x[i], x)[1],
    "second axis": lambda x, i: x[None][:, i],
    "take": lambda x, i: pk.take(x, i),
    "take_along_axis": lambda x, i: pk.take_along_axis(x, i),
    "set": lambda x, i: x.at[i].set(0),
    "add": lambda x, i: x.at[i].add(1),
    "gradient": lambda x, i: pk.grad(lambda x: pk.sum(x[i]))(x),
    "vmap": lambda x, i: pk.vmap(lambda j: x[j])(i),
    "scan": lambda x, i: pk.scan(lambda c, j: (c + x[j], None), 0.0, i)[0],
}


@pytest.mark.parametrize("name", USES)
def test_an_index_out_of_range_raises(name, maybe_jit):
    f, x = maybe_jit(USES[name]), pk.asarray([10.0, 20.0, 30.0])
    for bad in (3, -4, 2**40, -(2**63)):
        with pytest.raises(IndexError, match=f"index {bad} is out of range"):
            f(x, pk.asarray([1, 2, bad]))
    assert np.isfinite(f(x, pk.asarray([1, 2, -3])).numpy()).all()


@pytest.mark.parametrize(
    "key",
    [3, -4, (0, 0), 1.0, "a", np.array([0.0]), np.array([True]), np.array([2**63], np.uint64)],
)
def test_bad_keys(key, maybe_jit):
    with pytest.raises(IndexError):
        maybe_jit(lambda x: x[key])(pk.asarray([10, 20, 30]))
