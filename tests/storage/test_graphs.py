"""Graphs and supports in files."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import probkit as pk
from probkit import distributions as dist
from probkit.core import tree
from probkit.core.catalogue import INTERNAL
from probkit.core.ops.elementwise import Elementwise
from probkit.core.ops.lookup import gather_p
from probkit.core.primitive import PRIMITIVES
from probkit.core.tracing import trace_graph
from probkit.distributions import supports
from probkit.storage import container, graphs, signatures
from tests.core import conformance
from tests.distributions import families

CASES = [c for c in conformance.all_cases() if c.primitive not in ("callback", "custom_vjp")]


def traced(function, *args):
    return trace_graph(lambda *xs: tree.leaves(function(*xs)), map(pk.asarray, args))


def assert_survives(path, function, *args, run=True):
    graph = traced(function, *args)
    pk.save(path, {"graph": graph})
    loaded = pk.load(path)["graph"]
    steps = lambda g: [n.primitive for n in g.walk() if n.primitive.name != "valid_index"]
    assert steps(loaded) == steps(graph)
    if run:
        arrays = [np.asarray(x) for x in args]
        for ours, theirs in zip(loaded.interpret(*arrays), graph.interpret(*arrays), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    return loaded


@pytest.mark.slow
def test_every_primitive_and_its_gradient(path, monkeypatch):
    monkeypatch.setenv("PROBKIT_JIT", "0")
    for case in CASES:
        both = lambda *xs, case=case: (case.function(*xs), conformance.gradient(case)(*xs))
        assert_survives(path, both, *case.args)


def test_no_primitive_of_probkit_is_left_out():
    ours = {case.primitive for case in conformance.all_cases()} - {"callback"}
    for name in ours | set(INTERNAL):
        assert signatures.signature_named(name).primitive is (INTERNAL | PRIMITIVES)[name]


@pytest.mark.slow
@pytest.mark.parametrize("case", families.CASES, ids=lambda case: case.name)
def test_every_method_of_every_family(case, path):
    def methods(key, *args):
        law = case.make(*args)
        x = law.sample(2, seed=key)
        found = [x, law.log_prob(x), pk.grad(lambda a: pk.sum(case.make(*a).log_prob(x)))(args)]
        calls = [law.mean, law.variance, law.entropy]
        if case.scalar:
            calls += [lambda: (law.log_cdf(x), law.log_sf(x), law.cdf(x), law.quantile(0.3))]
        for call in calls:
            try:
                found.append(call())
            except NotImplementedError:
                continue
        return found

    assert_survives(path, methods, 3, *[np.asarray(x, float) for x in case.args], run=False)


def test_a_fresh_process_draws_and_differentiates_the_same(path):
    def function(key, a):
        draws = dist.Gamma(a, 1.0).sample(3, seed=key), pk.random.uniform(2, seed=key)
        slope = pk.grad(lambda a: pk.special.gammainc(a, 2.0))(a)
        return *draws, slope, dist.StudentT(a).log_prob(1.0), pk.random.permutation(4, seed=key)

    assert_survives(path, function, 3, 2.5)
    script = (
        "import sys, numpy as np, probkit as pk; graph = pk.load(sys.argv[1])['graph']\n"
        "pk.save(sys.argv[1], graph.interpret(np.array(3), np.array(2.5)))"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    conformance.assert_close(pk.load(path), function(pk.asarray(3), pk.asarray(2.5)))


def test_constants_stay_small_and_weak(path):
    wide = pk.broadcast_to(pk.arange(3.0), (10**5, 3))
    loaded = assert_survives(path, lambda x: (x * wide, x + wide, 2.0), 1.5)
    assert path.stat().st_size < 2000
    assert loaded.outputs[2]._weak


def test_python_code_is_refused_by_name(path):
    def halved(_, g):
        return (g / 2,)

    ruled = pk.custom_vjp(lambda x: x)
    ruled.defvjp(lambda x: (x, None), halved)
    impostor = Elementwise("gammainc", "", np.cbrt, None, register=False)
    causes = {
        "callback sort": lambda x: pk.callback(np.sort, x, like=x),
        "rule .*halved": lambda x: pk.cond(x[0] > 0, ruled, pk.sin, x),
        "primitive 'gammainc'": impostor,
    }
    for cause, function in causes.items():
        with pytest.raises(graphs.NeedsPython, match=cause):
            pk.save(path, traced(function, np.ones(2)))
    assert not path.exists()


def test_a_quantile_keeps_its_value_and_refuses_its_derivative(path):
    loaded = assert_survives(path, lambda a: dist.Gamma(a, 1.0).quantile(0.3), 2.0)
    with pytest.raises(TypeError, match="graph from a file"):
        pk.grad(lambda a: loaded(a)[0])(pk.asarray(2.0))


def test_an_unproved_index_is_checked_in_a_compiled_loop(path):
    def total(x, rows):
        return pk.scan(lambda s, i: (s + gather_p(x, i), None), 0.0, rows)[0]

    loaded = assert_survives(path, total, np.arange(3.0), np.ones(10**4, int))
    with pytest.raises(IndexError):
        loaded.interpret(np.arange(3.0), np.full(10**4, 10**9))
    pk.save(path, loaded)
    assert str(pk.load(path)) == str(loaded)


def _workload(x, i):
    steps = pk.scan(lambda s, row: (s + row[::-1], s[1:]), x[0], x)[1]
    chosen = pk.cond(i > 0, lambda: x[i] @ x, lambda: x.at[1:, 0].set(2.0).sum(0))
    return steps, chosen, x[np.array([2, 0])], pk.linalg.solve(x, chosen), pk.concat([x, x.T])


def _places(node):
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(item, list | dict):
            yield from _places(item)


def test_an_edited_graph_is_refused_or_runs_as_it_says(path):
    args = np.eye(3) + 0.1, np.array(1)
    pk.save(path, traced(_workload, *args))
    content, arrays = container.read(str(path))
    rng, refused = np.random.default_rng(0), 0
    edits = [-7, -1, 0, 1, 2, 3, 5, 2**40, 2**63, None, True, "int64", "gather", "scan", [], [1]]
    for _ in range(200):
        edited = copy.deepcopy(content)
        places = [(node, key) for node, key in _places(edited) if key not in ("type", "fields")]
        node, key = places[rng.integers(len(places))]
        node[key] = edits[rng.integers(len(edits))]
        container.write(str(path), edited, arrays)
        try:
            graph = pk.load(path)
        except ValueError:
            refused += 1
            continue
        try:
            outputs = graph.interpret(*args)
        except (IndexError, np.linalg.LinAlgError):
            continue
        assert [(y.shape, y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in graph.outputs]
    assert refused > 120


def test_a_constant_index_out_of_range_and_a_prying_message_are_refused(path):
    pk.save(path, traced(lambda x: x[np.array([2, 0])], np.ones(3)))
    content, arrays = container.read(str(path))
    for index in (3, -1):
        container.write(str(path), content, dict.fromkeys(arrays, np.array([index, 0])))
        with pytest.raises(ValueError, match="out of range"):
            pk.load(path)
    prying = lambda x: pk.core.ops.check(x > 0, ValueError, "{0.__class__}", x)
    with pytest.raises(ValueError, match="check does not suit"):
        pk.save(path, traced(prying, 1.0))


def test_supports(path):
    named = [getattr(dist, k) for k in dist.__all__ if isinstance(getattr(dist, k), dist.Support)]
    made = [dist.interval(2, 4.5), supports.ProductSupport(dist.interval(np.arange(2.0), None), 1)]
    pk.save(path, [named, made])
    same, (bounded, product) = pk.load(path)
    assert all(a is b for a, b in zip(same, named, strict=True))
    assert bounded == made[0]
    assert product.contains(np.array([[0.5, 0.5], [0.5, 1.5]])).tolist() == [False, True]
    with pytest.raises(TypeError, match="particular to one distribution"):
        pk.save(path, dist.Truncated(dist.Normal(), 0, 1).support)
