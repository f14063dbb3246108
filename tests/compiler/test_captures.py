"""A compiled function sees every change to what it reads, and traces again only when it must."""

import array
import configparser
import contextvars
import dataclasses
import functools
import importlib
import operator
import os
import random
import sys
import types
import typing
from collections import ChainMap, OrderedDict, UserDict, deque

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import probkit as pk
from probkit.compiler.calling import guards

SIZE = 50_000


def follows(read, change):
    f = pk.jit(lambda x: x * read())
    before = read()
    assert f(1.0) == f(1.0) == before
    change()
    assert read() != before and f(1.0) == f(1.0) == read()


def put(key, value=5):
    return lambda holder: holder.__setitem__(key, value)


CONTAINERS = {
    "set": (lambda: {1}, sum, lambda c: c.add(3)),
    "deque": (lambda: deque([1, 2], 2), sum, lambda c: c.append(7)),
    "long list": (lambda: [1.0] * 999, sum, put(700)),
    "long dict": (lambda: dict.fromkeys(range(999), 1), lambda c: c[2 * 350], put(700)),
    "list in a long tuple": (
        lambda: (*range(99), [1]),
        lambda c: c[99][0],
        lambda c: put(0)(c[99]),
    ),
    "many lists": (lambda: [[1] for _ in range(3000)], lambda c: c[9][0], lambda c: put(0)(c[9])),
    "order": (
        lambda: OrderedDict(a=1, b=2),
        lambda c: next(iter(c.values())),
        lambda c: c.move_to_end("a"),
    ),
    "chain": (lambda: ChainMap({}, {"a": 1}), lambda c: c["a"], put("a")),
    "user dict": (lambda: UserDict(a=1), lambda c: c["a"], put("a")),
    "array": (lambda: array.array("d", [1, 2]), sum, put(1)),
    "bytes": (lambda: bytearray(2), sum, put(1)),
    "large array": (lambda: np.ones(SIZE), np.sum, put(12_345)),
    "by columns": (lambda: np.ones((SIZE, 2), order="F"), np.sum, put((12_345, 1))),
    "strided": (lambda: np.ones(3 * SIZE)[::3], np.sum, put(12_345)),
    "masked": (lambda: np.ma.ones(SIZE), np.sum, put(12_345, np.ma.masked)),
    "objects": (lambda: np.array([1, 2], object), np.sum, put(1)),
    "reshaped": (lambda: np.ones(SIZE), len, lambda c: c.resize((2, SIZE // 2), refcheck=False)),
    "sparse": (lambda: scipy.sparse.csr_array(np.eye(3)), lambda c: c.sum(), put((1, 1))),
    "rows": (lambda: scipy.sparse.lil_array(np.eye(3)), lambda c: c.sum(), put((1, 1))),
    "keys": (lambda: scipy.sparse.dok_array(np.eye(3)), lambda c: c.sum(), put((1, 1))),
    "coordinates": (
        lambda: scipy.sparse.coo_array(np.eye(3)),
        lambda c: c.toarray()[0, 0],
        lambda c: put(0, 1)(c.col),
    ),
    "row": (lambda: np.ones(3, "f8,M8[s]")[1], lambda c: c[0], lambda c: c.base["f0"].fill(5)),
    "ragged": (lambda: np.array([[1], []], object), lambda c: c[0][0], lambda c: put(0)(c[0])),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers(name):
    make, read, change = CONTAINERS[name]
    container = make()
    follows(lambda: read(container), lambda: change(container))


def test_views_of_containers():
    settings = {"a": 1}
    proxy, values, get = types.MappingProxyType(settings), settings.values(), settings.get
    for read in (lambda: proxy["a"], lambda: sum(values), lambda: get("a")):
        follows(read, lambda: settings.update(a=settings["a"] + 1))
    owner = np.ones(SIZE)
    (view := owner[:]).flags.writeable = False
    follows(lambda: view.sum(), lambda: put(7)(owner))


def test_tables():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"x": np.arange(5.0), "label": list("abcde")})
    column = table["x"].copy()
    follows(lambda: table["x"].sum(), lambda: put((3, "x"))(table.loc))
    follows(lambda: table.x.sum(), lambda: put("x", 7.0)(table))
    follows(lambda: len(table), lambda: put(9, [1.0, "f"])(table.loc))
    follows(lambda: column.to_numpy()[2], lambda: put(2)(column))


@dataclasses.dataclass
class Settings:
    first: float = 1.0
    second: float = 2.0

    def __iter__(self):
        yield self.second

    @functools.cached_property
    def cached(self):
        return self.first

    def method(self):
        return 1


class Forwarding:
    def __init__(self):
        self._inner = {"rate": 1}

    def __getattr__(self, name):
        try:
            return self._inner[name]
        except KeyError:
            raise AttributeError(name) from None


def _matched(settings):
    match settings:
        case Settings(_, value):
            return value


SECOND = operator.attrgetter("sec" + "ond")
READS = {
    "vars": lambda s: sum(vars(s).values()),
    "__dict__": lambda s: sum(s.__dict__.values()),
    "astuple": lambda s: sum(dataclasses.astuple(s)),
    "computed name": lambda s: getattr(s, "dnoces"[::-1]),
    "attrgetter": lambda s: SECOND(s),
    "pattern": _matched,
    "iteration": lambda s: sum(s),
    "equality": lambda s: 1 + (s == Settings()),
}


@pytest.mark.parametrize("name", READS)
def test_an_attribute_however_it_is_read(name):
    read, s = READS[name], Settings()
    follows(lambda: read(s), lambda: setattr(s, "second", 9.0))


def test_attributes_that_appear_and_methods_that_are_replaced(monkeypatch):
    s, forwarding, space = Settings(), Forwarding(), types.SimpleNamespace(a=1)
    follows(lambda: getattr(s, "third", 1), lambda: setattr(s, "third", 3))
    follows(lambda: s.method(), lambda: monkeypatch.setattr(Settings, "method", lambda _: 4))
    follows(lambda: s.method(), lambda: setattr(s, "method", lambda: 5))
    follows(lambda: s.cached, lambda: setattr(s, "cached", 6))
    follows(lambda: forwarding.rate, lambda: forwarding._inner.update(rate=2))
    follows(lambda: sum(vars(space).values()), lambda: setattr(space, "b", 2))
    follows(lambda: getattr(space, "c", 1), lambda: setattr(space, "c", 2))


@pytest.mark.parametrize("ask", [lambda x: getattr(x, "k", 1), lambda x: 1 + hasattr(x, "kk"[1])])
def test_an_attribute_that_is_added_to_anything(ask):
    for holder in (lambda: 0, functools.partial(abs), pk.jit(abs), pk.nn.Dense(1, 1), Settings()):
        follows(lambda x=holder: ask(x), lambda x=holder: setattr(x, "k", 3))


def test_an_attribute_whose_name_is_in_a_variable():
    name = "k"
    for x in (lambda: 0, Settings()):
        follows(lambda x=x: 1 + hasattr(x, name), lambda x=x: setattr(x, name, 3))
        follows(lambda x=x: getattr(x, name), lambda x=x: setattr(x, name, 4))


def test_objects_that_are_compared_whole():
    @dataclasses.dataclass
    class Pair:
        size: int = 1

    pair, others = Pair(), [Pair()]
    follows(lambda: 1 + (pair == Pair()), lambda: setattr(pair, "size", 2))
    follows(lambda: 1 + (pair == others[0]), lambda: setattr(pair, "size", 1))
    follows(lambda: 1 + (pair in others), lambda: setattr(pair, "size", 2))


def test_what_a_metaclass_holds_and_reads():
    class Registry(type):
        rate = 1
        doubled = property(lambda cls: 2 * cls.hidden)

    class Member(metaclass=Registry):
        hidden = 1

    member = Member()
    follows(lambda: Member.rate, lambda: setattr(Registry, "rate", 3))
    follows(lambda: type(member).rate, lambda: setattr(Registry, "rate", 4))
    follows(lambda: Member.doubled, lambda: setattr(Member, "hidden", 5))


def test_a_variable_that_is_frozen_or_thawed():
    layer = pk.nn.Dense(1, 1)
    slopes = pk.implicit_grad(lambda: pk.sum(layer.bias + layer.weight))
    for read in (lambda: len(layer.variables), lambda: len(slopes())):
        for wanted in (False, True):
            follows(read, functools.partial(setattr, layer.bias, "trainable", wanted))


def test_what_a_base_class_reads():
    class Base:
        weight = 1

        def __call__(self):
            return self.rate * type(self).weight

        def other(self):
            return 1

    class Derived(Base):
        def __call__(self):
            return 2 * super().__call__()

    derived = Derived()
    derived.rate = derived.weight = 1
    follows(derived, lambda: setattr(derived, "rate", 3))
    follows(derived, lambda: setattr(Base, "weight", 5))
    follows(lambda: derived.other(), lambda: setattr(Derived, "other", lambda _: 7))


def test_what_a_constructor_reads():
    scale = np.ones(1)

    class Base:
        def __init__(self):
            self.value = scale[0]

    class Derived(Base):
        def __init__(self):
            super().__init__()

    @dataclasses.dataclass
    class Record:
        def __post_init__(self):
            self.value = scale[0]

    record = Record()
    for make in (Base, Derived, Record, lambda: dataclasses.replace(record)):
        follows(lambda make=make: make().value, lambda: put(0, scale[0] + 1)(scale))


def test_a_constructor_causes_no_needless_trace():
    rate, traces = np.ones(1), []

    class Counter(Settings):
        def __init__(self):
            self.steps, self.rate = 0, rate[0]

        def method(self):
            traces.append(None)
            return self.rate * super().method()

    counter = Counter()
    held, made = pk.jit(lambda: counter.method()), pk.jit(lambda: Counter().rate + counter.method())
    assert held() == 1 and made() == 2
    counter.steps += 1
    assert made() == 2
    rate[0] = 5
    assert held() == 1 and len(traces) == 2


def test_what_the_methods_of_a_tree_of_arguments_read():
    weight = np.ones(1)

    class Point(typing.NamedTuple):
        x: float

        def log_prob(self, _):
            return -weight[0] * self.x

    class Own(pk.distributions.Exponential):
        def _log_prob(self, x):
            return -weight[0] * x

    class Given(pk.distributions.Exponential):
        def _log_prob(self, x):
            return self.rule(x)

    given = Given(1.0)
    given.rule = lambda x: -weight[0] * x
    for argument in (Point(1.0), Own(1.0), given):
        f = pk.jit(lambda laws: laws["first"].log_prob(1.0))
        for weight[0] in (2, 3):
            assert f({"first": argument}) == -weight[0]


def test_functions_context_variables_and_the_environment(monkeypatch):
    helper, rate = lambda k=1: k, contextvars.ContextVar("rate", default=1)
    follows(lambda: helper(), lambda: setattr(helper, "__defaults__", (2,)))
    follows(lambda: helper(), lambda: setattr(helper, "__code__", (lambda k: 3 * k).__code__))
    follows(lambda: rate.get(), lambda: rate.set(2))
    vectorised = np.vectorize(lambda k: k * rate.get())
    follows(lambda: vectorised(1), lambda: rate.set(3))
    follows(lambda: int(os.environ.get("RATE", "1")), lambda: monkeypatch.setenv("RATE", "2"))


def test_the_mappings_of_libraries_by_any_key(monkeypatch):
    key, environment, get = "PROBKIT_TEST.RATE", os.environ, os.getenv
    reads = [lambda: os.environ.get(key), lambda: environment.get(key), lambda: get(key)]
    for i, read in enumerate(reads):
        change = functools.partial(monkeypatch.setenv, key, str(i + 2))
        follows(lambda read=read: int(read() or 1), change)
    (parser := configparser.ConfigParser()).read_dict({"fit": {"rate": 1}})
    follows(lambda: parser.getint("fit", "rate"), lambda: parser.set("fit", "rate", "2"))


def test_an_attribute_that_is_not_read_may_change_freely():
    @dataclasses.dataclass
    class Trainer:
        rate: float
        steps: int
        traces: list

        def eval(self):
            return self.rate

        def loss(self, x):
            self.traces.append(None)
            return x * self.eval() * getattr(self, "scale", 1)

    trainer = Trainer(2.0, 0, [])
    f = pk.jit(trainer.loss)
    for _ in range(3):
        trainer.steps += 1
        assert f(1.0) == 2
    assert len(trainer.traces) == 1


def test_installed_code_is_followed_only_from_its_own_functions(tmp_path, monkeypatch):
    (tmp_path / "installed-1.dist-info").mkdir()
    (tmp_path / "installed.py").write_text("RATE = 1\nscaled = lambda x: x * RATE")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("installed")
    monkeypatch.setitem(sys.modules, "installed", sys.modules.pop("installed"))
    scaled, f = module.scaled, pk.jit(pk.grad(module.scaled))
    assert scaled.__code__ not in guards.Captures([lambda x: scaled(x)]).code and f(1.0) == 1
    module.RATE = 2
    assert f(1.0) == 2


def test_too_much_code_to_follow_warns(monkeypatch):
    monkeypatch.setattr(guards, "_MOST_FUNCTIONS", 1)
    with pytest.warns(RuntimeWarning, match="will not be seen"):
        pk.jit(lambda w: _sometimes(w, w))(np.ones(2))


def _loss(w, data):
    return pk.sum((data @ w) ** 2) / len(data)


def _closing_over(w, data):
    return pk.cond(w[0] > 0, lambda: pk.sum(data @ w), lambda: w[0])


def _looped(w, data):
    v = np.ones(2)
    for _ in range(2):
        v = (data @ v)[:2] * w
    return v


def _sometimes(w, data):
    return data @ w


def uses(data):
    """Functions of `w`, each with whether it takes nothing but views of the array."""
    holder = Settings(data)
    return {
        "product": (lambda w: data @ w, True),
        "transpose": (lambda w: data.T @ (data @ w), True),
        "lookup": (lambda w: pk.asarray(data)[:, 1][pk.astype(w, int) + 6], True),
        "attribute": (lambda w: pk.sum(w * holder.first, axis=0), True),
        "helper": (lambda w: pk.grad(_loss)(w, data), True),
        "branch": (lambda w: _closing_over(w, data), True),
        "scan": (lambda w: pk.scan(lambda c, row: (c + row * w, None), w, data)[0], True),
        "shape": (lambda w: w * data.shape[0] * len(data), True),
        "itself": (lambda w: pk.asarray(data), True),
        "mean too": (lambda w: data @ w + data.mean(), False),
        "one entry too": (lambda w: pk.add(data @ w, data[7, 1]), False),
        "folded": (lambda w: pk.log(data) @ w, False),
        "read back": (lambda w: w * pk.asarray(data)[7, 1].item(), False),
        "renamed": (lambda w: (other := data) @ w + other.sum(), False),
        "NumPy first": (lambda w: _looped(w, data), False),
        "NumPy once": (lambda w: _sometimes(w, data) - _sometimes(np.ones(2), data), False),
    }


@pytest.mark.parametrize("name", uses(None))
def test_a_large_array_edited_in_place(name):
    data, w, traces = np.ones((3000, 2)), pk.asarray([1.0, 2.0]), []
    use, by_reference = uses(data)[name]
    f = pk.jit(lambda w: (traces.append(None), use(w))[1])
    results = []
    for value in (1.0, 3.0, 4.0):
        data[7, 1] = data[1, 0] = value
        results.append((f(w), use(w).numpy()))
    for found, wanted in results:
        assert_allclose(found, wanted)
    assert len(traces) == (1 if by_reference and not sys.gettrace() else 3)


def test_references_under_tapes_and_other_compiled_functions():
    data, w = np.ones(SIZE), pk.Variable(1.0)
    inner = pk.jit(lambda w: pk.sum(data * w))
    outer = pk.jit(lambda w: inner(w) + pk.sum(w * data))
    assert inner(1.0) == SIZE and outer(1.0) == 2 * SIZE
    with pk.GradientTape() as tape:
        total = inner(w.value)
        data[7] = 2
        total += inner(w.value)
    assert tape.gradient(total, w) == 2 * SIZE + 1 and outer(1.0) == 2 * SIZE + 2


def test_a_tensor_that_the_function_keeps_does_not_change():
    data, kept = np.ones(SIZE), []
    pk.jit(lambda w: kept.append(pk.asarray(data)))(1.0)
    data[7] = 2
    assert kept[0][7] == 1


def test_a_draw_from_numpy_warns_that_it_is_frozen(recwarn):
    rng = np.random.default_rng(0)
    pk.jit(lambda x: x + pk.random.normal() + np.random.default_rng(1).normal())(1.0)
    pk.jit(lambda x: pk.callback(lambda v: v + rng.normal(), x, like=x))(1.0)
    assert not recwarn
    for noisy in (lambda x: x + rng.normal(), lambda x: x + np.random.normal()):
        with pytest.warns(RuntimeWarning, match="the same draw"):
            pk.jit(noisy)(1.0)


def test_a_draw_from_python_warns_that_it_is_frozen():
    own = random.Random(0).gauss
    for noisy in (lambda x: x + own(), lambda x: x + random.random()):
        with pytest.warns(RuntimeWarning, match="the same draw"):
            pk.jit(noisy)(1.0)


@pytest.mark.filterwarnings("error")
def test_the_next_item_of_an_iterator_warns_that_it_is_frozen():
    batches = (np.float64(i) for i in range(9))
    f = pk.jit(lambda x: x + pk.callback(lambda: next(batches), like=x))
    assert [f(0.0), f(0.0)] == [0, 1]
    with pytest.warns(RuntimeWarning, match="same item of the iterator batches"):
        pk.jit(lambda x: x + next(batches))(1.0)


@pytest.mark.parametrize(
    "line", ["from .settings import k", "from . import settings as s; k = s.k"]
)
def test_a_module_that_a_function_imports_from_its_package(line, tmp_path, monkeypatch):
    (package := tmp_path / f"package{len(line)}").mkdir()
    (package / "settings.py").write_text("k = 1")
    (package / "__init__.py").write_text(f"def read():\n {line}\n return k")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(package.name)
    follows(module.read, lambda: setattr(module.settings, "k", 3))


def test_an_object_that_is_a_key():
    weights = {(holder := Forwarding()): 2}
    follows(
        lambda: sum(k.rate * w for k, w in weights.items()), lambda: holder._inner.update(rate=3)
    )


def module_of(source):
    module = types.ModuleType("own")
    exec(source, vars(module))
    return module


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("def read():\n try: return k\n except NameError: return 1", "k = 5"),
        ("read = lambda: globals().get('k', 1)", "k = 5"),
        ("read = lambda: abs(-2)", "abs = float"),
        ("class C: pass\nread = lambda: getattr(C, 'k', 1)", "C.k = 5"),
        ("class C: pass\nc = C()\nread = lambda: getattr(c, 'k', 1)", "C.k = 5"),
        ("class C: __slots__ = 'k'\nc = C()\nread = lambda: getattr(c, 'k', 1)", "c.k = 5"),
        ("class B: k = 1\nclass C(B): pass\nread = lambda: C.k", "C.k = 5"),
        ("import types\nm = types.ModuleType('m')\nread = lambda: getattr(m, 'k', 1)", "m.k = 5"),
        ("import math as xp\nread = lambda: xp.remainder(5, 3)", "import numpy as xp"),
        ("from numpy import sin as f\nread = lambda: f(1)", "from numpy import cos as f"),
    ],
)
def test_a_name_that_is_defined_or_rebound_later(source, change):
    module = module_of(source)
    follows(module.read, lambda: exec(change, vars(module)))


CACHES = {
    "global": ("c = None", "global c\n if c is None: c = 2\n return c", "c = 5"),
    "undefined": ("", "global c\n if 'c' not in globals(): c = 2\n return c", "c = 5"),
    "entry": ("c = {}", "return c.setdefault('k', 2)", "c['k'] = 5"),
    "other entry": ("c = {}", "return c.setdefault(0, 2) + c.get(1, 0)", "c[1] = 5"),
    "large": ("c = dict.fromkeys(range(99))", "return c.setdefault('k', 2)", "c['k'] = 5"),
    "list": ("c = []", "if not c: c.append(2)\n return c[0]", "c[0] = 5"),
    "array": ("c = {}", "return c.setdefault('k', np.ones(3)).sum()", "c['k'][1] = 5"),
    "large array": ("c = {}", "return c.setdefault('k', np.ones(9999)).sum()", "c['k'][1] = 5"),
    "property": ("class C: k = cached(lambda _: 2)\nc = C()", "return c.k", "c.k = 5"),
}


@pytest.mark.parametrize(("before", "body", "change"), CACHES.values(), ids=CACHES)
def test_a_cache_that_tracing_fills(before, body, change):
    imports = "import numpy as np\nfrom functools import cached_property as cached"
    module, traces = module_of(f"{imports}\n{before}\ndef read():\n {body}"), []
    f = pk.jit(lambda x: traces.append(None) or x * module.read())
    assert f(1.0) == f(1.0) == f(1.0) == (first := module.read()) and len(traces) == 2
    exec(change, vars(module))
    assert f(1.0) == f(1.0) == module.read() != first and len(traces) == 3


def twins(before, body):
    """One function twice, with globals of its own: as it is, and compiled."""
    start = "import numpy as np, types\ns = types.SimpleNamespace(k=2.0)"
    source = f"{start}\n{before}\ndef f(x):\n global k\n {body}"
    plain, other = module_of(source), module_of(source)
    other.f = pk.jit(other.f)
    return plain, other


SETTLING = {
    "clipped": ("k = 7.0", "k = min(k, 5.0)\n return x * k", "k = 3.0"),
    "flag": ("k = True", "y = x * (2 if k else 3)\n k = False\n return y", "k = True"),
    "first call": ("k = None", "y = x if k is None else x * k\n k = 4\n return y", "k = 6"),
    "used up": ("k = [2, 3]", "return x * (k.pop() if k[1:] else k[0])", "k[0] = 9"),
    "attribute": ("", "y = x * s.k\n s.k = 1.0\n return y", "s.k = 8.0"),
    "array": ("k = np.arange(3.0)", "y = x * k.sum()\n k[1] = 7\n return y", "k[1] = 2"),
    "large array": ("k = np.ones(9999)", "y = x * k.sum()\n k[1] = 7\n return y", "k[1] = 2"),
    "own update": (
        "class C:\n def update(self, x): return x * self.n\nc = C(); c.n = 2; k = 0",
        "k += 1\n return c.update(x)",
        "c = C(); c.n = 3",
    ),
    "in turn": ("k = 0", "if k: s.k = 5\n k = 1\n return x * s.k", "k = 0; s.k = 1"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("before", "body", "change"), SETTLING.values(), ids=SETTLING)
def test_a_place_that_is_read_and_overwritten_gives_what_python_does(before, body, change):
    def results(module):
        first = [float(module.f(1.0)) for _ in range(4)]
        exec(change, vars(module))
        return first + [float(module.f(1.0)) for _ in range(4)]

    plain, compiled = twins(before, body)
    assert results(compiled) == results(plain)


ADVANCING = {
    "k": ("k = 1", "k += 1\n return x * k"),
    "s.k": ("", "s.k *= 2\n return x * s.k"),
    "the length of k": ("k = []", "k.append(1)\n return x * len(k)"),
    "the contents of k": ("k = np.ones(9999)", "k[0] += 1\n return x * k[0]"),
    "self.n": (
        "class C:\n n = 0\n def update(self): self.n += 1; return self.n\nu = C().update",
        "return x * u()",
    ),
    "k.n": (
        "class C:\n def update(self): self.n += 1; return self.n\nk = C()\nk.n = 0",
        "return x * k.update()",
    ),
}


@pytest.mark.parametrize("name", ADVANCING)
def test_a_state_that_each_call_advances_warns(name):
    plain, compiled = twins(*ADVANCING[name])
    assert compiled.f(1.0) == plain.f(1.0)
    with pytest.warns(RuntimeWarning, match=f"reads {name} and changes it each time"):
        assert compiled.f(1.0) == plain.f(1.0)


def test_a_traced_state_that_is_kept_outside_raises():
    _, compiled = twins("", "s.k = s.k * x\n return s.k")
    assert compiled.f(3.0) == 6
    with pytest.raises(TypeError, match="escaped"):
        compiled.f(3.0)


WRITTEN = {
    "count": ("k = 0", "k += 1"),
    "attribute": ("", "s.k += 1; s.k = s.k + 1"),
    "entry": ("k = {'n': 0}", "k['n'] += 1"),
    "log": ("k = []", "k.append(x)"),
    "large log": ("k = np.zeros(9999)", "k[0] += 1"),
    "temporary": ("", "s.k = np.ones(1)\n if x.ndim: x = x * s.k"),
    "side result": ("def g(x): s.k = x / 2", "g(x)\n x = s.k * 2"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITTEN)
def test_a_place_that_is_only_written_is_not_watched(name):
    before, body = WRITTEN[name]
    _, module = twins(f"traces = []\n{before}", f"traces.append(0)\n {body}\n return x")
    for x in [np.ones(1), np.ones(2)] * 3:
        assert_allclose(module.f(x), x)
    assert len(module.traces) == 2 + (name == "side result")
