"""NUTS against Stan, nutpie and NumPyro: 2 chains of 1,000 warm-up iterations and 1,000 draws.

Of the twelve models, kidiq, diamonds and radon are normal regressions. The horseshoe (logistic, 100
rows by 40), stochastic volatility (300 steps) and item response (100 people by 12 items) have
simulated data, and the others posteriordb's; drive is a hidden Markov model. All run in float64,
with their chains in parallel. Stan's compiler has its optimisations on, for this processor, and
nutpie runs PyMC's models through Numba. Those two and NumPyro get hierarchical priors non-centred
by hand. So does probkit for eight schools and the Gaussian process, and its warm-up then chooses
its own centring. For the ODE, nutpie and NumPyro take fixed Runge-Kutta steps, and the others adapt
theirs.

*ESS per second* is the smallest bulk ESS of the numbers that both sides report, over the time of a
whole call once compiled: warm-up included, and for probkit its diagnostics too. probkit's warm-up
takes one step an iteration while a chain has nothing to learn, which is up to 42% of it. Each rival
has one run with its diagonal metric, and one with its dense (up to 50 unknowns) or low-rank one.
The best of those has up to four more, as time allows, and probkit has as many; the figures are the
medians. Their posterior means are checked to agree. A run is stopped once it could not be the best
with an effective draw for each draw, or at a time limit. It is then credited with just that.

*Cold start* runs from launching Python to holding the draws, with no compiled code on disk. *Warm
cache* is the same script again, with what the first run left: in probkit's cache, and in JAX's
persistent compilation cache, set to keep everything. They take every third model.

PROBKIT_NUTPIE_PYTHON names an interpreter with PyMC, nutpie and CmdStanPy, if this one has not got
them, and CMDSTAN names CmdStan's folder. The rivals' compiled models are kept in build/rivals.
PROBKIT_MODELS picks some models, as in `kidiq,radon`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Comparison
from benchmarks.posteriors import KEPT, RACED, SIZES, STOPPED
from probkit.infer.sampling.diagnostics import diagnose

# The likelier winners come first, since the best so far sets the others' time limit.
RIVALS = [("nutpie", "diagonal"), ("nutpie", "low rank"), ("Stan", "dense"), ("Stan", "diagonal")]
RIVALS += [("NumPyro", "dense"), ("NumPyro", "diagonal")]
LARGE = {"radon", "horseshoe", "volatility", "item_response"}  # Too many unknowns to be dense.
PATIENCE = float(os.environ.get("PROBKIT_PATIENCE", 8))  # Seconds for one run.
REPEATS, REPEATING = 4, 4.0  # The most further runs of the best rival, and their seconds in all.
TOTAL = SIZES["chains"] * SIZES["draws"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def launch(library, caches, *model):
    """A library's process, with its compiled code in the folder `caches`."""
    python = sys.executable
    if library in ("nutpie", "Stan"):
        python = os.environ.get("PROBKIT_NUTPIE_PYTHON", python)
    environment = os.environ | {
        "PROBKIT_CACHE_DIR": f"{caches}/probkit",
        "JAX_COMPILATION_CACHE_DIR": f"{caches}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        # Numba compiles nutpie's functions. PyMC's helpers need not wait for a C++ compiler too.
        "PYTENSOR_FLAGS": f"cxx=,base_compiledir={caches}/pytensor",
    }
    command = [python, "-m", "benchmarks.posteriors", library, *model]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, **PIPES)


def script(library, caches, name):
    """The seconds from launching a process to its draws."""
    start = time.time()
    return float(launch(library, caches, name).communicate()[0]) - start


def scripts(names):
    warm = []
    for name in names:
        with tempfile.TemporaryDirectory() as caches:
            both = lambda name=name: [script(x, caches, name) for x in ("probkit", "NumPyro")]
            yield Comparison(f"{name}, cold start", "NumPyro", *both(), target=5, cache="empty")
            warm.append(both())
        yield Comparison(f"{name}, warm cache", "NumPyro", *warm[-1])
    means = map(statistics.geometric_mean, zip(*warm))
    yield Comparison("Warm cache, geometric mean", "NumPyro", *means, target=20)


class Run(NamedTuple):
    """Its seconds, and its draws by name; or None for them, if it was stopped."""

    seconds: float
    draws: dict | None

    def series(self, beside):
        """The numbers that another run has too, shaped (numbers, chains, draws)."""
        shared = [self.draws[key] for key in sorted(self.draws.keys() & beside.draws.keys())]
        return np.concatenate([np.moveaxis(x.reshape(*x.shape[:2], -1), 2, 0) for x in shared])

    def rate(self, beside):
        if not self.draws:
            return TOTAL / self.seconds
        series = self.series(beside if beside.draws else self)
        return np.nanmin(diagnose(series).ess_bulk) / self.seconds


class Library:
    """A process that samples on request. See `benchmarks.posteriors.__main__`."""

    def __init__(self, name, caches, scratch):
        self._launch = lambda: launch(name, caches)
        self._process, self._path = self._launch(), f"{scratch}/{name}.npz"

    def ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def answer(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        if self._process.wait() != STOPPED:
            raise subprocess.CalledProcessError(self._process.returncode, self._process.args)
        self._process = self._launch()
        self.ask(RACED[0], "diagonal")  # So that its start disturbs no other's run.
        return self.answer()

    def run(self, name, metric, seed, patience=PATIENCE):
        self.ask(name, metric, seed, patience, self._path)
        seconds = self.answer()
        return Run(patience, None) if seconds is None else Run(seconds, dict(np.load(self._path)))

    def close(self):
        self._process.kill()
        self._process.wait()


def check(ours, theirs):
    """Raise unless two runs' means agree, where the rival has mixed."""
    a, b = ours.series(theirs), theirs.series(ours)
    gaps = np.abs(a.mean(axis=(1, 2)) - b.mean(axis=(1, 2))) / a.std(axis=(1, 2)).clip(1e-12)
    spread = np.maximum(b.std(axis=(1, 2)) / a.std(axis=(1, 2)).clip(1e-12), 1)
    assert diagnose(b).ess_bulk.min() < 100 or np.all(gaps < 0.5 * spread), "the posteriors differ"


def race(libraries, name):
    rivals = [rival for rival in RIVALS if rival[1] != "dense" or name not in LARGE]
    for library, metric in rivals:  # They compile side by side.
        libraries[library].ask(name, metric)
    first = libraries["probkit"].run(name, None, 0)
    for library, _ in rivals:
        libraries[library].answer()

    trials, rates = {}, {}
    for rival in rivals:
        finished = [rates[other] for other, run in trials.items() if run.draws]
        hopeless = 0.5 + TOTAL / max(finished, default=1e-9)  # It allows for Stan's start.
        trials[rival] = libraries[rival[0]].run(name, rival[1], 0, min(hopeless, PATIENCE))
        rates[rival] = trials[rival].rate(first)
        if trials[rival].draws:
            check(first, trials[rival])
    library, metric = best = max(rates, key=rates.get)
    seeds = range(1 + min(REPEATS, int(REPEATING / trials[best].seconds)))
    theirs = [trials[best], *[libraries[library].run(name, metric, seed) for seed in seeds[1:]]]
    ours = [libraries["probkit"].run(name, None, seed) for seed in seeds]
    pairs = [(a.rate(b), b.rate(a)) for a, b in zip(ours, theirs)]
    stopped = not all(run.draws for run in theirs)
    return f"{library}, {metric}", *map(statistics.median, zip(*pairs)), stopped


def speeds(names):
    found, scale = [], {"unit": "ESS/s", "higher_is_better": True}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        caches = dict.fromkeys(["nutpie", "Stan", "NumPyro"], KEPT) | {"probkit": scratch}
        libraries = {
            x: stack.enter_context(closing(Library(x, caches[x], scratch))) for x in caches
        }
        for name in names:
            rival, *rates, bound = race(libraries, name)
            found.append(
                Comparison(f"{name}, once compiled", rival, *rates, 1, **scale, bound=bound)
            )
            yield found[-1]
    means = map(statistics.geometric_mean, zip(*[(c.ours, c.theirs) for c in found]))
    bound = any(c.bound for c in found)
    yield Comparison("Geometric mean", "the best rival on each", *means, 5, **scale, bound=bound)


def run():
    names = os.environ.get("PROBKIT_MODELS", ",".join(RACED)).split(",")
    yield from speeds(names)
    yield from scripts(names[::3])
