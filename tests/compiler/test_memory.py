"""Long runs leave memory flat."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import probkit as pk

STATM = Path("/proc/self/statm")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not STATM.exists(), reason="needs Linux")]


def growth(work, warm_up, repeats):
    """The resident bytes and Python objects that calls of `work` leave behind, after a warm-up."""
    levels = []
    for count in (warm_up, repeats):
        for i in range(count):
            work(i)
        gc.collect()
        resident = int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        levels.append((resident, len(gc.get_objects())))
    return np.subtract(levels[1], levels[0])


def in_new_process(function, *args):
    """Other tests leave threads behind, whose memory would be counted here."""
    code = f"from tests.compiler.test_memory import *; {function.__name__}(*{args!r})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_ten_thousand_training_steps(compiled):
    in_new_process(train, compiled)


def test_a_thousand_compiled_and_dropped_functions():
    in_new_process(compile_and_drop)


def train(compiled):
    maybe_jit = pk.jit if compiled else lambda f: f
    x = pk.asarray(np.random.default_rng(0).normal(size=(200, 5)))
    w = pk.Variable(np.ones(5))

    @maybe_jit
    def step(x):
        with pk.GradientTape() as tape:
            loss = pk.mean((x @ w) ** 2)
        w.assign_sub(0.001 * tape.gradient(loss, w))
        return loss

    resident, objects = growth(lambda _: step(x), 100, 10_000)
    assert resident < 2**20 and objects < 100 and step(x) < 1e-10, (resident, objects)


def compile_and_drop():
    def work(i):
        data = np.full(10_000, float(i))
        assert pk.jit(lambda x: pk.sum(x * data))(2.0) == 20_000 * i

    resident, objects = growth(work, 100, 1000)
    assert resident < 8 * 2**20 and objects < 500, (resident, objects)
