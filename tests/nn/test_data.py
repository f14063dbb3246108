"""Batches, and stratified samples."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probkit as pk
from probkit import nn


def test_batches_cover_each_row_once_and_keep_rows_together():
    x = np.arange(10)
    found = list(nn.batches(x, {"twice": pk.asarray(2 * x)}, list(range(10)), size=4, seed=0))
    assert [len(a) for a, _, _ in found] == [4, 4, 2]
    assert sorted(np.concatenate([a for a, _, _ in found])) == list(x)
    for a, b, c in found:
        assert_array_equal(b["twice"], 2 * a)
        assert_array_equal(c, a)


def test_seeds_and_epochs():
    order = lambda seed, **options: np.array(
        list(itertools.islice(nn.batches(np.arange(50), size=20, seed=seed, **options), 6))
    )
    first, rng = order(0, drop_last=True, epochs=None), pk.random.Generator(0)
    assert first.shape == (6, 20) and (first[0] != first[2]).any()
    assert_array_equal(order(0, drop_last=True, epochs=2), first[:4])
    assert (order(rng, drop_last=True) != order(rng, drop_last=True)).any()


def test_bad_batches_raise_at_once():
    with pytest.raises(ValueError, match=r"3 in \[0\], 4 in \[1\]"):
        nn.batches(np.ones(3), np.ones(4), size=2)
    with pytest.raises(ValueError, match="size"):
        nn.batches(np.ones(3), size=0)
    with pytest.raises(ValueError, match="no batch"):
        nn.batches(np.ones(3), size=4, drop_last=True)


def test_stratified_sample_meets_its_proportions():
    labels, rng = np.repeat([0, 1, 2, 3], [90, 8, 2, 5]), pk.random.Generator(0)
    data, counts = {"row": np.arange(105), "more": (np.arange(105.0)[:, None],)}, []
    for _ in range(200):
        batch, y = nn.stratified_sample(data, labels, [0.25, 0.35, 0.4, 0, 0], 10, seed=rng)
        assert_array_equal(labels[batch["row"]], y)
        assert_array_equal(batch["more"][0][:, 0], batch["row"])
        assert len(set(batch["row"][y < 2])) == 6
        counts.append(np.bincount(y, minlength=4))
    assert np.abs(np.array(counts) - [2.5, 3.5, 4, 0]).max() == 0.5
    assert_allclose(np.mean(counts, axis=0), [2.5, 3.5, 4, 0], atol=0.12)


def test_stratified_sample_by_name():
    x, y = nn.stratified_sample([1, 2, 3], ["a", "b", "a"], {"a": 0, "b": 1}, 2)
    assert (x.tolist(), y.tolist()) == ([2, 2], ["b", "b"])


@pytest.mark.parametrize(
    ("labels", "proportions", "message"),
    [
        ([0, 0, 2], [0.5, 0.25, 0.25], "class 1 has a target share of 0.25 but no examples"),
        ([0, 1, 2], [0.5, 0.5], "label 2 in row 2 is out of range"),
        ([0, 1, 1], [0.5, 0.6], "sum to 1"),
        ([0, 1, 1], [1.5, -0.5], "non-negative"),
        ([0, 1], [0.5, 0.5], "same number of rows"),
    ],
)
def test_bad_strata(labels, proportions, message):
    with pytest.raises(ValueError, match=message):
        nn.stratified_sample(np.ones(3), labels, proportions, 4)
