"""What a compiled function promises: signatures, variables, and no stale values."""

import functools
import gc
import itertools
import pickle
import sys
import types
import warnings
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from decimal import Decimal

import cloudpickle
import numpy as np
import pytest

import probkit as pk

X = np.array([0.5, -1.0, 2.0])
RATE = 2


def counted(f):
    """`f` compiled, and a list that grows with each trace."""
    traces = []

    def wrapped(*args, **kwargs):
        traces.append(None)
        return f(*args, **kwargs)

    return pk.jit(wrapped), traces


def test_one_trace_for_each_signature():
    f, traces = counted(lambda x, n, *, scale=1.0: x**n * scale)
    for args, scale, total in [
        ((X, 2), 1.0, 1),
        ((pk.asarray(-X), 2), 3.0, 1),
        ((X[::-1], 2), 3.0, 1),
        ((X, 3), 1.0, 2),
        ((X[:2], 3), 1.0, 3),
        ((X.astype(np.float32), 3), 1.0, 4),
        ((X, 1), 1.0, 5),
        ((X, True), 1.0, 6),
    ]:
        expected = np.asarray(args[0]) ** args[1] * scale
        np.testing.assert_allclose(f(*args, scale=scale).numpy(), expected, strict=True)
        assert len(traces) == total


@dataclass(frozen=True)
class Options:
    rate: object
    unseen: object = field(default=1, compare=False)

    @functools.cached_property
    def cached(self):
        return self.rate


class Scaled(pk.distributions.Exponential):
    def __init__(self, factor):
        super().__init__(1.0)
        self.factor = factor


def _in_a_cycle(rate):
    (options := Options(1, [rate])).unseen.append(options)
    return options


EQUAL = {
    "int and float": (Options, lambda p: p.rate, 2, 2.0),
    "zeros": (lambda k: Options(float(k)), lambda p: p.rate, "0", "-0"),
    "nested": (lambda k: Options((Options(k),)), lambda p: p.rate[0].rate, 1, 1.0),
    "not compared": (lambda k: Options(1, np.full(2, k)), lambda p: p.unseen[1], 2, 3),
    "cycle": (_in_a_cycle, lambda p: p.unseen[0], 2, 3),
    "set": (lambda k: frozenset([k]), max, 2, 2.0),
    "decimal": (Decimal, float, "0", "-0"),
    "key": (lambda k: {k: None}, max, 2, 2.0),
    "distribution": (Scaled, lambda p: p.factor, 2, 2.0),
}


@pytest.mark.parametrize(("make", "read", "first", "second"), EQUAL.values(), ids=EQUAL)
def test_static_values_that_are_equal_but_not_alike(make, read, first, second):
    f, traces = counted(lambda x, p: x * read(p))
    for k in (first, second) * 2:
        found, wanted = f(np.array(3), make(k)).numpy(), np.array(3) * read(make(k))
        assert (found.dtype, found.tobytes()) == (wanted.dtype, wanted.tobytes())
    assert len(traces) == 2


def test_a_cached_property_does_not_tell_static_values_apart():
    f, traces = counted(lambda x, p: x * p.cached)
    first = Options(2)
    assert [f(1.0, p) for p in (first, first, Options(2), Options(2))] == [2] * 4
    assert len(traces) == 2


def test_an_equal_static_argument_takes_the_place_of_one_that_was_changed():
    first, f = Options(1, [2]), pk.jit(lambda x, p: x * p.unseen[0])
    assert f(1.0, first) == 2
    first.unseen[0] = 3
    assert f(1.0, Options(1, [3])) == 3
    first.unseen[0] = 4
    assert f(1.0, first) == 4


def test_trees_keywords_none_and_methods():
    Pair = namedtuple("Pair", "a b")

    class Scaler:
        def __init__(self, k):
            self.k = k

        @pk.jit
        def apply(self, pair, *, mode):
            return {"y": Pair(pair.a * self.k, pair.b), "none": None, "n": len(mode)}

    assert Scaler(2).apply(Pair(1.5, None), mode="abc") == {"y": (3, None), "none": None, "n": 3}
    assert Scaler(4).apply(Pair(1.5, None), mode="abc")["y"].a == 6
    assert pk.jit(lambda: None)() is None
    assert pickle.loads(pickle.dumps(pk.jit(pk.sin)))(0.0) == 0


def test_a_dict_in_another_order_is_another_call():
    by_position = pk.jit(lambda first, **rest: pk.stack([*first.values(), *rest.values()]))
    for _ in range(2):
        assert by_position({"a": 1.0, "b": 2.0}, c=3.0, d=4.0).tolist() == [1, 2, 3, 4]
        assert by_position({"b": 2.0, "a": 1.0}, c=3.0, d=4.0).tolist() == [2, 1, 3, 4]
        assert by_position({"a": 1.0, "b": 2.0}, d=4.0, c=3.0).tolist() == [1, 2, 4, 3]


def test_no_call_takes_the_shortcut_of_another():
    def f(x=0, *rest, **options):
        leaves = [pk.asarray(np.float32(1)) * leaf for leaf in pk.core.tree.leaves((x, options))]
        return leaves, len(rest), type(x) in (list, dict)

    square, v = np.arange(4.0).reshape(2, 2), pk.Variable(X)
    arrays = [X, X[::-1], X[:2], X.astype(int), X.astype(">f8"), square, square.T, square[0, 0]]
    values = [*arrays, *map(pk.asarray, arrays), 1, 2, True, 1.0, 2.0, None, v, pk.Variable(-X)]
    values += [(X,), [X], (X, X), {"a": X}, {"b": -X}, {"a": X, "b": None}]
    calls = [((x,), {}) for x in values] + [((), {}), ((X, None), {}), ((X,), {"y": X})]
    compiled = pk.jit(f)
    with warnings.catch_warnings(action="ignore"):  # About so many traces.
        for pair in itertools.permutations(calls, 2):
            for args, kwargs in pair:
                (found, *rest), (expected, *others) = compiled(*args, **kwargs), f(*args, **kwargs)
                assert rest == others
                for a, b in zip(found, expected, strict=True):
                    assert (a.dtype, a.tolist()) == (b.dtype, b.tolist())


def test_results_share_no_memory_with_arguments_or_later_calls():
    source, v = X.copy(), pk.Variable(X)
    f = pk.jit(lambda x: (x, x[::-1], v.value, v.assign_add(x).value))
    first, view = f(source), np.asarray(v)
    source[:] = 1
    f(source)
    np.testing.assert_array_equal([*first, view], [X, X[::-1], X, 2 * X, 2 * X])


def test_variables_are_read_and_written_in_order():
    a, b, count = pk.Variable(1.0), pk.Variable(10.0), pk.Variable(0)
    inner = pk.jit(lambda v: v.assign(2 * v))

    @pk.jit
    def f(first, second):
        old = first.value
        first.assign(second)
        second.assign(old)
        inner(first)
        count.assign_add(1)
        return old, first.value, second.value

    assert f(a, b) == (1, 20, 1) and f(b, a) == (1, 40, 1) and f(a, a) == (1, 2, 2)
    assert (a, b, count) == (2, 40, 3) and count.dtype == pk.int64
    assert [id(v) for v in f.trace(a, b).variables] == [id(a), id(b), id(count)]


def test_a_call_that_raises_changes_no_variable():
    v = pk.Variable(X)
    f = pk.jit(lambda i: v.assign_add(1)[i])
    with pytest.raises(IndexError):
        f(np.array([3]))
    np.testing.assert_array_equal(v, X)


def test_a_variable_made_inside_lasts_for_one_call():
    kept = []

    @pk.jit
    def f(x):
        kept.append(v := pk.Variable(x))
        return v.assign_add(1) * 2

    assert [f(1.0), f(1.0), f(2.0)] == [4, 4, 6]
    with pytest.raises(TypeError, match="made inside jit"):
        kept[0].numpy()


def test_a_closed_over_tensor_can_be_differentiated_later():
    c = pk.asarray(3.0)
    f = pk.jit(lambda x: x * c * c)
    assert f(2.0) == 18
    with pk.GradientTape() as tape:
        tape.watch(c)
        y = pk.jit(lambda x: f(x))(2.0)
    assert tape.gradient(y, c) == 12 and f(2.0) == 18


def test_the_trace_describes_its_result():
    traced = pk.jit(lambda x: {"s": pk.sum(x), "p": x > 0}).trace(X)
    assert traced.output_shapes == {"s": (), "p": (3,)}
    assert traced.output_dtypes == {"s": pk.float64, "p": pk.bool}
    assert "sum" in str(traced) and "define" in traced.source("llvm")


def test_threads_share_a_function_and_its_variables():
    count = pk.Variable(0)
    f = pk.jit(lambda x: (count.assign_add(1), pk.sum(pk.sin(x)))[1])
    xs = [np.arange(k, k + 999.0) for k in range(200)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(f, xs))
    np.testing.assert_allclose(found, np.sin(xs).sum(1), atol=1e-10)
    assert count == 200


# Each gives a function that multiplies by 2, and a way to make it multiply by 5.
STALE = {}


def stale(make):
    STALE[make.__name__] = make


def _rebind_global():
    global RATE
    RATE = 5


def _helper(x):
    return x * RATE


@stale
def a_global():
    return lambda x: x * RATE, _rebind_global


@stale
def a_global_in_a_helper():
    return lambda x: _helper(x), _rebind_global


@stale
def a_global_in_a_loop_body():
    return lambda x: pk.scan(lambda c, _: (c * RATE, None), x, length=1)[0], _rebind_global


@stale
def a_global_under_transforms():
    return pk.grad(pk.jit(lambda x: pk.sum(pk.vmap(_helper)(x[None]) * x / 2))), _rebind_global


@stale
def a_global_in_a_custom_rule():
    f = pk.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (g * x * RATE,))
    return pk.grad(pk.jit(lambda x: f(x))), _rebind_global


@stale
def a_global_in_a_partial():
    return functools.partial(lambda f, x: f(x), _helper), _rebind_global


@stale
def a_global_of_a_module():
    module = sys.modules[__name__]
    return lambda x: x * module.RATE, _rebind_global


def _closure(old, new, use=lambda k: k):
    def make():
        k = old

        def rebind():
            nonlocal k
            k = new

        return lambda x: x * use(k), rebind

    return make


STALE["a_closed_over_int"] = _closure(2, 5)
STALE["a_closed_over_float"] = _closure(2.0, 5.0)
STALE["a_closed_over_numpy_scalar"] = _closure(np.float32(2), np.float32(5))
STALE["a_closed_over_array"] = _closure(np.array(2.0), np.array(5.0))
STALE["a_closed_over_tensor"] = _closure(pk.asarray(2.0), pk.asarray(5.0))
STALE["a_closed_over_variable"] = _closure(pk.Variable(2.0), pk.Variable(5.0))
STALE["a_closed_over_none"] = _closure(None, 5, lambda k: k or 2)
STALE["a_closed_over_function"] = _closure(lambda: 2, lambda: 5, lambda k: k())


@stale
def a_dict_entry():
    settings = {"model": {"rate": 2}}
    return lambda x: x * settings["model"]["rate"], lambda: settings["model"].update(rate=5)


@stale
def a_new_dict_entry():
    settings = {}
    return lambda x: x * settings.get("rate", 2), lambda: settings.update(rate=5)


@stale
def a_list():
    terms = [1, 1]
    return lambda x: x * sum(terms), lambda: terms.append(3)


@stale
def an_array_changed_in_place():
    rates = np.full(100, 2.0)
    return lambda x: x * rates[37], lambda: rates.__setitem__(37, 5)


@stale
def a_large_array_changed_in_place():
    rates = np.full(100_000, 2.0)
    return lambda x: x * rates[37], lambda: rates.fill(5)


@stale
def a_namespace():
    settings = types.SimpleNamespace(rate=2)
    return lambda x: x * settings.rate, lambda: setattr(settings, "rate", 5)


@dataclass(slots=True)
class Settings:
    rate: float = 2

    @property
    def doubled(self):
        return 2 * self.rate

    def __call__(self, x):
        return x * self.doubled / 2


@stale
def a_callable_object():
    settings = Settings()
    return settings, lambda: setattr(settings, "rate", 5)


@stale
def a_bound_method():
    settings = Settings()
    return settings.__call__, lambda: setattr(settings, "rate", 5)


@stale
def a_class_attribute():
    class Config:
        rate = 2

    return lambda x: x * Config.rate, lambda: setattr(Config, "rate", 5)


@pytest.mark.parametrize("name", STALE)
@pytest.mark.parametrize("nested", [False, True])
def test_the_next_call_uses_what_was_rebound(name, nested, monkeypatch):
    monkeypatch.setitem(globals(), "RATE", 2)
    plain, rebind = STALE[name]()
    inner = pk.jit(plain)
    f = pk.jit(lambda x: inner(x)) if nested else inner
    assert f(1.0) == f(1.0) == 2
    rebind()
    assert f(1.0) == 5


def test_the_gradient_of_a_compiled_function_uses_what_was_rebound(monkeypatch):
    monkeypatch.setitem(globals(), "RATE", 2)
    slopes = [pk.grad(pk.jit(_helper)), pk.grad(pk.jit(STALE["a_global_in_a_loop_body"]()[0]))]
    assert [slope(1.0) for slope in slopes] == [2, 2]
    _rebind_global()
    assert [slope(1.0) for slope in slopes] == [5, 5]


def test_a_static_argument_that_was_changed():
    class Config:
        rate = 2

    config, f = Config(), pk.jit(lambda x, config: x * config.rate)
    assert f(1.0, config) == 2
    config.rate = 5
    assert f(1.0, config) == 5


def test_what_has_not_changed_is_not_traced_again():
    floor, calls, v = 0.5, 0, pk.Variable(1.0)

    @pk.jit
    def f(x):
        nonlocal calls
        calls += 1
        return pk.where(x > 0, x * v, floor)

    for k in range(3):
        floor = float("0.5")
        v.assign(k)
        assert f(2.0) == 2 * k
    assert calls == 1


def _rebinding():
    settings = {"rate": 0}
    f = pk.jit(lambda x: x * settings["rate"])
    return lambda n: (settings.update(rate=n), f(X))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda f: lambda n: f(X, np.ones(n)),
            r"shape or dtype of argument \[1\].*\(9,\).*\(10,\)",
        ),
        (lambda f: lambda n: f(X, y={"a": np.ones(n)}), r"shape or dtype of argument \['y'\]"),
        (lambda f: lambda n: f(X, n), r"static value of argument \[1\]"),
        (lambda f: lambda n: f(X, [1.0] * n), "structure"),
        (lambda f: _rebinding(), r"settings\['rate'\]"),
    ],
)
def test_a_retracing_storm_gives_one_warning_that_says_why(make, reason):
    call = make(pk.jit(lambda x, y: x))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        for n in range(1, 13):
            call(n)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_few_signatures_used_in_turn_give_no_warning():
    f = pk.jit(lambda x: x)
    with warnings.catch_warnings(action="error"):
        for n in range(30):
            assert f(np.ones(n % 3)).shape == (n % 3,)


def test_a_dropped_function_lets_go_of_what_it_captured():
    v = pk.Variable(X)
    f, gone = pk.jit(lambda x, v=v: pk.sum(x * v)), weakref.ref(v)
    assert f(X) == 5.25 and pk.grad(f)(X).tolist() == X.tolist()
    del f, v
    gc.collect()
    assert gone() is None


def _control_flow(w, data):
    total = pk.scan(lambda c, row: (pk.tanh(c + row @ w), None), 0.0, data)[0]
    total = pk.while_loop(lambda c: c < 3, lambda c: c + 1 + pk.sum(data * w) ** 2, total)
    return pk.cond(total > 0, lambda: total * data[pk.astype(w[0], int), 0], lambda: total)


@pytest.mark.parametrize(
    "loss",
    [lambda w, data: pk.sum(pk.abs(pk.exp(1j * (data @ w)))), _control_flow],
    ids=["calls into Python", "control flow"],
)
def test_a_dropped_function_frees_its_data_with_no_collection(loss):
    gc.disable()
    try:
        data = pk.asarray(np.random.default_rng(0).random((300, 3)))
        f, gone = pk.jit(functools.partial(loss, data=data)), weakref.ref(data._data)
        f(X), f(X), pk.grad(f)(X), pk.vmap(f)(X[None])
        del f, data
        assert gone() is None
    finally:
        gc.enable()


@pk.jit
@pk.grad
def _decorated(x):
    return x**3


class Holder:
    @pk.jit
    def doubled(self, x):
        return 2 * x


def test_a_decorated_function_pickles_by_name_or_by_value():
    assert pickle.loads(pickle.dumps(_decorated)) is _decorated
    assert pickle.loads(pickle.dumps(Holder().doubled))(2.0) == 4
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        copy = pickle.loads(cloudpickle.dumps(_decorated))
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    assert copy is not _decorated and copy(2.0) == 12


def test_branching_on_a_traced_value_points_at_the_line_and_the_cure():
    def f(x):
        if x > 0:
            return x

    with pytest.raises(TypeError, match=r"(?s)test_jit.py:\d+\n +if x > 0:.*pk.cond"):
        pk.jit(f)(1.0)


def test_bad_input():
    kept = []
    pk.jit(lambda x: kept.append(x))(X)
    for use in (pk.sin, np.asarray, pk.jit(pk.sin), pk.jit(lambda x: kept[0]), pk.Variable):
        with pytest.raises(TypeError, match="escaped from jit"):
            use(kept[0])
    with pytest.raises(TypeError, match="neither a tensor nor hashable"):
        pk.jit(lambda x: x)({1, 2})
    with pytest.raises(TypeError, match="must return tensors"):
        pk.jit(lambda: "text")()
    with pytest.raises(TypeError, match="needs a function"):
        pk.jit(3)
    with pytest.raises(TypeError, match="convert the values to numbers"):
        pk.jit(lambda x: x)(np.array(["a"]))
