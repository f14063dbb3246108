"""Trees come back as they went in, or go into live variables."""

import collections
import datetime
import decimal
import pickle

import numpy as np
import pytest
import safetensors.numpy

import probkit as pk
from probkit import distributions as dist
from probkit.core.dtypes import SUPPORTED

Point = collections.namedtuple("Point", "x y")


@pytest.fixture
def again(path):
    def round_trip(obj, **options):
        pk.save(path, obj)
        return pk.load(path, **options)

    return round_trip


def test_plain_values_keep_their_types(again):
    values = [None, True, 1, -(2**70), 0.1, -0.0, 1.0, float("nan"), -float("inf"), 1 - 2j, b"\0"]
    values += ["", 'é\n"\\', "\ud800", (), [], {}, {1}, frozenset("a"), Point(1, (2,))]
    values += [np.float32(1.1), np.uint64(2**64 - 1), np.True_, np.str_("a"), np.complex64(1j)]
    values += [datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), datetime.timedelta(2)]
    values += [decimal.Decimal("1.10"), collections.OrderedDict(b=1, a=2)]
    values += [{1: 0, "1": 1, None: 2, (1, "a"): 3, 2.5: 4, "type": "array"}]
    loaded = again(values)
    assert repr(loaded) == repr(values) and list(map(type, loaded)) == list(map(type, values))


@pytest.mark.parametrize(
    "dtype", [*sorted(map(str, SUPPORTED)), "U3", "S2", "M8[s]", "m8[D]", ">f8"]
)
def test_arrays_of_every_dtype_and_layout(again, dtype):
    block = np.arange(24).reshape(2, 3, 4).astype(dtype)
    arrays = [block, block.T, block[:, ::-2], block[:0], block[1, 1, 1, ...]]
    arrays.append(np.broadcast_to(block[0, 0], (2, 4)))
    for loaded, array in zip(again(arrays), arrays, strict=True):
        assert type(loaded) is np.ndarray and loaded.flags.writeable
        np.testing.assert_array_equal(
            loaded, array.astype(array.dtype.newbyteorder("=")), strict=True
        )
    if block.dtype in SUPPORTED:
        loaded = again(pk.asarray(block).mT)
        assert type(loaded) is pk.Tensor
        np.testing.assert_array_equal(loaded.numpy(), block.mT, strict=True)


def test_variables_slices_and_generators(again):
    shared, generator = pk.Variable([1.0], name="w", trainable=False), pk.random.Generator(3)
    pk.random.normal((), seed=generator)
    slices = pk.IndexedSlices([1.0, 2.0], [2, 2], (3,))
    a, b, sparse, stream, words = again(
        [shared, shared, slices, generator, np.array(["a", 1], object)]
    )
    assert a is b and (a.name, a.trainable, float(a[0])) == ("w", False, 1.0)
    assert repr(sparse) == repr(slices) and words.tolist() == ["a", 1]
    assert pk.random.normal((), seed=stream) == pk.random.normal((), seed=generator)


def test_a_named_tuple_whose_class_is_gone(again):
    loaded = again(collections.namedtuple("Local", "a b")(1, 2))
    assert (type(loaded).__name__, loaded.a, loaded.b) == ("Local", 1, 2)


def test_safetensors_reads_the_arrays_by_path(path):
    pk.save(path, {"a": {"b": np.ones(2)}, "a.b": np.zeros(3, "f2"), "__metadata__": pk.ones(1)})
    arrays = safetensors.numpy.load_file(path)
    assert len(arrays) == 3 and arrays["a.b"].tolist() == [1, 1]


def test_distributions(again):
    b = dist.bijectors
    laws = [
        dist.StudentT(3, pk.ones(2, dtype="float32"), allow_nan_stats=False),
        dist.Bernoulli(logits=0.3),
        dist.Mixture([0.3, 0.7], [dist.Normal(), dist.Truncated(dist.Cauchy(0, 1), low=-1)]),
        dist.Independent(dist.Gamma([1, 2]), 1),
        dist.Transformed(dist.Normal(), [b.Exp(), b.Affine(1.0, 2.0)]),
        dist.Transformed(dist.Normal(), dist.interval(1, 3)),
        dist.Transformed(
            dist.Independent(dist.Normal([0, 1])), dist.Independent(dist.Gamma([1, 2])).support
        ),
        dist.MultivariateNormal([0, 1], covariance=np.eye(2)),
        dist.VectorExponentialDiag([0, 1], scale_identity_multiplier=2.0),
        dist.LKJCholesky(3, 2.0),
        dist.LinearGaussianStateSpace(
            3, [[0.5]], [[1.0]], [[1.0]], [[1.0]], initial_covariance=[[1.0]]
        ),
    ]
    for loaded, law in zip(again(laws), laws):
        x = law.sample(seed=0)
        assert type(loaded) is type(law) and loaded.allow_nan_stats == law.allow_nan_stats
        np.testing.assert_array_equal(
            loaded.log_prob(x).numpy(), law.log_prob(x).numpy(), strict=True
        )
    loc = pk.Variable(0.0)
    again(dist.Normal(pk.Variable(4.0)), into=dist.Normal(loc))
    assert float(loc) == 4


def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path):
    pk.save(path, 1)
    loop = []
    loop.append(loop)
    with pytest.raises(TypeError, match=r"function at \['a'\]\[1\]"):
        pk.save(path, {"a": [0, lambda: 0]})
    for odd in (np.zeros(1, "i4,i4"), np.ma.masked_all(2), pickle):
        with pytest.raises(TypeError, match="cannot save"):
            pk.save(path, odd)
    with pytest.raises(ValueError, match="contains itself"):
        pk.save(path, loop)
    with pytest.raises(TypeError, match="path first"):
        pk.save({"a": 1}, path)
    with pytest.raises(TypeError, match="inside jit"):
        pk.jit(lambda x: pk.save(path, x))(1.0)
    assert pk.load(path) == 1


def test_the_deepest_tree_that_saves_also_loads(again):
    tree = np.ones(1)
    for _ in range(128):
        tree = {"a": tree}
    assert again(tree) == tree


def test_into_a_tree(again):
    w, generator = pk.Variable([0.0, 0.0]), pk.random.Generator(0)
    live = {"w": w, "rng": generator, "losses": [], "best": pk.zeros(1), "any": None}
    saved = {"w": pk.ones(2), "rng": pk.random.Generator(5), "losses": [2.0, 1.0], "epoch": 2}
    assert again(saved | {"best": pk.ones(1), "any": np.ones(3)}, into=live) is live
    assert live["w"] is w and w.numpy().tolist() == [1, 1] and int(generator.state) == 5
    assert (live["losses"], live["epoch"], float(live["best"][0])) == ([2.0, 1.0], 2, 1)


@pytest.mark.parametrize(
    ("saved", "live", "expected"),
    [("ab", "ba", [1, 0]), ("ab", "--", [0, 1]), ("aab", "baa", [2, 0, 1]), ("-b", "b-", [1, 0])],
)
def test_lists_of_variables_match_by_name_and_then_position(again, saved, live, expected):
    make = lambda names: [pk.Variable(i, name=n.strip("-") or None) for i, n in enumerate(names)]
    assert [int(v) for v in again(make(saved), into=make(live))] == expected


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ({"b": np.ones(3)}, r"\['b'\].*shape \(3,\) in the file, not \(2,\)"),
        ({"b": np.ones(2, "f4")}, "dtype float32 in the file"),
        ({"b": "text"}, "holds a str, not a Variable"),
        ({"b": pk.random.Generator(0)}, "holds a Generator"),
        ({}, "the file lacks 'b'"),
        ({"b": np.ones(2), "c": np.ones(2)}, "only the file has 'c'"),
    ],
)
def test_a_load_that_fails_changes_nothing(again, last, words):
    live = {"epoch": 0, "a": pk.Variable(0.0), "b": pk.Variable([0.0, 0.0])}
    with pytest.raises(ValueError, match=words):
        again({"epoch": 1, "a": pk.ones(())} | last, into=live)
    assert live["epoch"] == float(live["a"]) == 0


def test_one_variable_cannot_take_two_values(again):
    w = pk.Variable(0.0)
    with pytest.raises(ValueError, match="two values"):
        again({"a": pk.Variable(1.0), "b": pk.Variable(2.0)}, into={"a": w, "b": w})


def test_a_distribution_with_gaps_loads_into_its_like(again):
    def law(noise):
        noise = pk.Variable(noise)
        views = {"measurements": [1, np.nan], "measurement_covariance": 1}
        return dist.LinearGaussianStateSpace(2, 1, 1, 1, noise, **views), noise

    live, noise = law(1.0)
    again(law(2.0)[0], into=live)
    assert noise.item() == 2
