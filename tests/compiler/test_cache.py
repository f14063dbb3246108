"""Compiled code on disk: what a hit spares, and that nothing there can make an answer wrong."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit.compiler import Jit, cache
from probkit.compiler.calling import stages
from probkit.compiler.llvm import machine
from probkit.core import native
from probkit.core.control.pointwise import AUTOMATIC, pointwise

pytestmark = pytest.mark.skipif(not native.enabled(), reason="nothing is compiled")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
X = np.linspace(0.1, 2, 50)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    pk.jit(pk.negative)(1.0)  # The self-test runs once in a process.
    monkeypatch.setenv("PROBKIT_CACHE_DIR", str(tmp_path / "cache"))
    machine.object_file.cache_clear()
    return tmp_path / "cache"


@pytest.fixture
def lowered(monkeypatch):
    """A list that grows with each graph that is lowered."""
    calls, lower = [], stages.lower
    monkeypatch.setattr(stages, "lower", lambda *args: calls.append(None) or lower(*args))
    return calls


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)


def test_a_hit_lowers_nothing_and_keeps_constants_checks_and_layouts(lowered):
    table = pk.asarray(np.arange(600.0).reshape(20, 30)).T[::-2]

    def f(x, i):
        return table[i] * pk.sum(pk.exp(x)), pk.abs(1j * x)

    for _ in range(2):
        for x in (X, np.repeat(X, 2)[::2]):
            compiled = pk.jit(f)
            row, sizes = compiled(x, np.array(3))
            assert_allclose(row, table.numpy()[3] * np.exp(X).sum())
            assert_allclose(sizes, X)
            with pytest.raises(IndexError, match="index 15 is out of range"):
                compiled(x, np.array(15))
        assert len(lowered) == 2


def test_another_constant_or_variable_is_another_program():
    a, b = pk.Variable(1.0), pk.Variable(10.0)
    for scale in (2.0, 3.0, -0.0, 0.0):
        assert pk.jit(lambda x, c=scale: x * c)(1.0).numpy().tobytes() == np.array(scale).tobytes()
    pk.jit(lambda: a.assign(a + b))()
    pk.jit(lambda: b.assign(a + b))()
    assert (a.item(), b.item()) == (11, 21)


def test_users_code_is_never_recalled_by_name():
    for power in (2, 3):
        f = pointwise("mine", "", lambda x, n=power: x**n, AUTOMATIC, register=False)
        assert pk.jit(pk.grad(f))(2.0) == power * 2 ** (power - 1)
        call = lambda x, n=power: pk.callback(lambda v: v**n, x, like=x)
        assert pk.jit(call)(2.0) == 2**power


def test_large_captured_data_stay_off_the_disk(folder):
    data = pk.asarray(np.random.default_rng(0).random(100_000))
    assert_allclose(pk.jit(lambda x: pk.sum(x * data))(2.0), 2 * data.numpy().sum())
    assert 0 < sum(cache.sizes()) < 50_000


def test_a_key_spares_tracing():
    traces = []

    def f(x, *, n):
        traces.append(n)
        return {"slope": pk.grad(lambda x: pk.sum(x**n))(x), "none": None}

    for _ in range(2):
        for x, n in [(X, 2), (X, 3), (X[:9], 3), (X[::-1], 3)]:
            found = Jit(f, key="powers")(x, n=n)
            assert_allclose(found["slope"], n * x ** (n - 1))
        assert len(traces) == 4
    keyed = Jit(f, key="powers")
    assert_allclose(keyed(X, n=2)["slope"], 2 * X)
    assert_allclose(pk.grad(lambda x: pk.sum(keyed(x, n=2)["slope"]))(X), 2)
    assert Jit(lambda x, n: {"slope": x}, key="other")(X, n=2)["slope"][0] == X[0]
    v = pk.Variable(1.0)
    with pytest.raises(TypeError, match="no Variable"):
        Jit(lambda: v + 1, key="variable")()


def test_a_patient_function_compiles_once_that_pays(lowered):
    f = lambda x: (pk.sum(pk.sin(x) * x), x)
    patient, source = Jit(f, key="patient", patient=True), X.copy()
    total, same = patient(source)
    source[:] = 0
    assert_allclose(same, X)
    assert not lowered
    for _ in range(3000):
        assert abs(patient(X)[0].item() - total.item()) < 1e-12
    assert len(lowered) == 1
    assert_allclose(Jit(lambda x: 1 / 0, key="patient", patient=True)(X)[0], total)
    Jit(lambda x: pk.sum(pk.exp(x[:, None] - x)), patient=True)(np.zeros(5000))
    assert len(lowered) == 2


@pytest.mark.parametrize("damage", ["empty", "torn", "flipped", "swapped"])
def test_a_damaged_entry_is_rebuilt(damage, folder, lowered):
    functions = [lambda x: x + 1, lambda x: x * 3]
    run = lambda: [Jit(f, key=i)(5.0).item() for i, f in enumerate(functions)]
    run()
    paths = entries(folder)
    texts = [path.read_bytes() for path in paths]
    for path, text, other in zip(paths, texts, texts[1:] + texts[:1]):
        flipped = text[:-40] + bytes([text[-40] ^ 1]) + text[-39:]
        path.write_bytes(dict(empty=b"", torn=text[:-9], flipped=flipped, swapped=other)[damage])
    machine.object_file.cache_clear()
    assert run() == [6, 15] and len(lowered) == 4
    assert run() == [6, 15] and len(lowered) == 4


def test_another_processor_or_installation_misses(monkeypatch, lowered):
    run = lambda: Jit(lambda x: x + 1, key="one")(1.0)
    run()
    target = machine.target()._replace(llvm=(99,))
    monkeypatch.setattr(machine, "target", lambda: target)
    assert run() == 2 and len(lowered) == 2
    monkeypatch.setattr(cache, "_installation", lambda: "a later release")
    assert run() == 2 and len(lowered) == 3


def test_a_disk_that_cannot_be_written_costs_only_time(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        assert pk.jit(lambda x: x + 7)(1.0) == 8 and not entries(folder)
    (folder / "file").touch()
    monkeypatch.setenv("PROBKIT_CACHE_DIR", str(folder / "file" / "inside"))
    assert pk.jit(lambda x: x + 8)(1.0) == 9


@posix
def test_a_user_with_no_home_has_no_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME", "PROBKIT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert pk.jit(lambda x: x + 9)(1.0) == 10 and not [*tmp_path.iterdir()]
    assert "no home" in cache.obstacle()


class Outdated:
    def __reduce__(self):
        return int, ("what a later library cannot read",)


def test_an_entry_that_cannot_be_rebuilt_is_a_miss():
    assert cache.store("key", Outdated()) and cache.load("key") is None


@posix
def test_what_others_can_write_is_not_used(folder):
    assert cache.store("key", 1) and folder.stat().st_mode & 0o777 == 0o700
    for path, mode in [(folder, 0o770), (folder, 0o1707), (entries(folder)[0], 0o666)]:
        path.chmod(mode)
        assert cache.load("key") is None
        assert path != folder or not cache.store("other", 2)
        path.chmod(0o700)
        assert cache.load("key") == 1


def test_the_size_is_capped_and_the_unused_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "LARGEST", 64_000)
    cache.store("favourite", bytes(1000))
    for i in range(150):
        assert cache.store(i, bytes(1000))
        os.utime(cache._path(i), (i, i))
    assert 30_000 < sum(cache.sizes()) <= 64_000 and cache.load("favourite")
    assert not cache.store("huge", bytes(64_000))


def test_clearing_leaves_other_files_alone(folder, monkeypatch):
    cache.store("key", 1)
    (mine := entries(folder)[0].with_name("notes.txt")).touch()
    mine.with_name("copy.probkit").mkdir()
    cache.clear()
    assert entries(folder) == [mine]
    monkeypatch.setenv("PROBKIT_CACHE_DIR", "")
    assert not cache.store("key", 1) and cache.folder() is None


WORK = """
import sys
import numpy as np
import probkit as pk
from probkit.compiler import Jit

x = np.linspace(0.5, 2, 400_000)
for k in np.random.default_rng(int(sys.argv[1])).permutation(int(sys.argv[2])).tolist():
    def f(x):
        square = pk.reshape(x[:4900], (70, 70))
        factor = pk.linalg.cholesky(square @ square.T + pk.eye(70))
        return pk.sum(pk.log(x + k)) + pk.sum(pk.exp(x[:9])) + factor[0, 0]
    wanted = np.log(x + k).sum() + np.exp(x[:9]).sum() + np.sqrt(x[:70] @ x[:70] + 1)
    assert abs(Jit(f, key=k)(x).item() / wanted - 1) < 1e-12
    print(k, flush=True)
print("probkit.compiler.loops.lower" in sys.modules)
"""


def test_another_process_loads_threads_lapack_and_shared_functions():
    outputs = [python(WORK, 0, 1).communicate()[0].split() for _ in range(2)]
    assert outputs == [[b"0", b"True"], [b"0", b"False"]]


@pytest.mark.slow
def test_code_that_shares_functions_loads_in_any_order():
    work = """
import sys, numpy as np, probkit as pk
from scipy import special
x = np.linspace(0.5, 2, 9)
for k in map(int, sys.argv[1]):
    f = lambda x, xp, s: [xp.log(x), s.gammaln(x), xp.log(x) + s.gammaln(x) + xp.sin(x)][k]
    assert np.allclose(pk.jit(lambda x: f(x, pk, pk.special))(x), f(x, np, special))
"""
    for order in ("012", "2", "10", "21"):
        assert python(work, order).wait() == 0


@pytest.mark.slow
def test_processes_killed_while_filling_one_cache_leave_it_right():
    workers = [python(WORK, seed, 12) for seed in range(4)]
    for i, worker in enumerate(workers[:3]):
        worker.stdout.readline()
        time.sleep(0.013 * i)
        worker.kill()
    for worker in workers:
        worker.communicate()
    last = python(WORK, 9, 12)
    assert len(last.communicate()[0].split()) == 13
    assert workers[3].returncode == last.returncode == 0
