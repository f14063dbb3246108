"""Running NUTS on a model."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probkit.core import random
from probkit.core.context import eagerly
from probkit.core.devices import CPU
from probkit.core.options import as_count
from probkit.core.progress import progress_bar
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.sampling import nuts
from probkit.infer.sampling.chain import Restart, Sampler, Settings, begin, updates
from probkit.infer.sampling.checkpoints import Checkpoint
from probkit.infer.sampling.compiled import NO_CENTRING
from probkit.infer.sampling.modes import Modes, separate_modes
from probkit.infer.sampling.pathfinder import FOR_STARTS, survey
from probkit.infer.sampling.starts import Jitter, require_unknowns
from probkit.infer.sampling.targets import Marginalised, Sampled, Whole
from probkit.infer.sampling.workers import ChainRun, as_executor, blas, run_chains

Init = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


class Chains(NamedTuple):
    """The draws that the chains have in common. `key` is for what else is drawn along with them.

    `modes` are those that Pathfinder found, if it found several. They are in the coordinates that
    NUTS has `drawn`, which leave out any that were marginalised.
    """

    vectors: np.ndarray
    stats: dict[str, np.ndarray]
    interrupted: bool
    key: Tensor
    modes: Modes | None
    restarts: list[Restart]
    drawn: np.ndarray
    reparameterised: list[str]


def sample(
    model: ModelGraph,
    *,
    chains: int,
    warmup: int,
    draws: int,
    seed: Seed,
    executor: Any,
    checkpoint: str | os.PathLike[str] | None,
    init: Init,
    target_accept: float | None,
    max_depth: int,
    reparameterize: bool,
    marginalize: bool,
    progress: bool,
) -> Chains:
    """See `Model.sample`."""
    if target_accept is not None and not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, but is {target_accept}")
    settings = Settings(
        as_count("warmup", warmup, 0),
        as_count("draws", draws),
        as_count("max_depth", max_depth, 1, 30),
        None if target_accept is None else float(target_accept),
    )
    for name, flag in (("reparameterize", reparameterize), ("marginalize", marginalize)):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    chains, executor = as_count("chains", chains), as_executor(executor)
    require_unknowns(model)
    with eagerly():
        keys = random.split(random.next_key(seed), chains)
        # With no warm-up to choose a centring, the model's own is the better bet.
        reparameterize = reparameterize and bool(updates(settings.warmup))
        target = Marginalised(model) if marginalize else Whole(model, reparameterize)
        make_kernel = functools.partial(target.kernel, settings.max_depth)
        kernel = make_kernel()
        store = None if checkpoint is None else Checkpoint(checkpoint, model, settings, marginalize)
        runs, places = _begin(target, kernel, init, keys, settings)
        if store:
            runs = store.resume(runs, kernel, seeded=seed is not None)
        interrupted = False
        with progress_bar(chains * (settings.warmup + settings.draws), "sampling", progress) as bar:

            def on_progress() -> None:
                bar.update(sum(int(run.chain.iteration) for run in runs) - bar.n)
                if store and store.is_due():
                    store.save(runs)

            try:
                if executor is None and model.device != CPU:
                    from probkit.infer.sampling.together import run_together

                    run_together(kernel, runs, settings, on_progress)
                else:
                    run_chains(kernel, make_kernel, runs, settings, executor, on_progress)
            except KeyboardInterrupt:
                interrupted = True
                if not any(run.length for run in runs):
                    raise
            finally:
                if store:
                    store.save(runs)
        restarts = [Restart(int(run.chain.restart)) for run in runs]
        _, _, key, effects_key, modes_key = random.split(keys[0], 5)
        with blas.running(kernel):
            vectors, stats = _in_common(runs, kernel, settings)
            vectors = target.completed(vectors, effects_key)
            modes = _modes(kernel, places, runs[0].chain.centring, modes_key)
        changed = kernel.coordinates.maps.names if kernel.coordinates else []
        return Chains(vectors, stats, interrupted, key, modes, restarts, target.drawn, changed)


def _begin(
    target: Sampled, kernel: Sampler, init: Init, keys: Tensor, settings: Settings
) -> tuple[list[ChainRun], np.ndarray]:
    """A new run for each key, from Pathfinder unless `init` has settled where they start.

    It also gives a point in each of what Pathfinder took for modes.
    """
    if not isinstance(init, list | tuple):
        each = [Jitter(target.model, init, target.drawn)]  # type: ignore[arg-type]
    elif len(init) == len(keys):
        each = [Jitter(target.model, own, target.drawn) for own in init]
    else:
        raise ValueError(
            f"a list for init needs an entry for each chain, but it has {len(init)} and "
            f"chains={len(keys)}"
        )
    own = kernel.coordinates
    centrings = [own.maps.first_centring(s.unset) if own else NO_CENTRING for s in each]
    pairs, runs = [random.split(key) for key in keys], []
    kernel.evaluate(each[0].centre, centrings[0])  # This may load a BLAS, which is then held too.
    with blas.running(kernel), np.errstate(all="ignore"):
        paths, places = None, each[0].centre[None]
        if not isinstance(init, list | tuple) and not each[0].is_fixed and settings.warmup:
            surface, stream = kernel.surface(centrings[0]), random.as_generator(pairs[0][0])
            draw = functools.partial(each[0].points, surface, stream)
            turns = min(FOR_STARTS.turns, settings.warmup)  # A short run is meant to be quick.
            paths = survey(surface, draw, stream, FOR_STARTS._replace(turns=turns))
            places = own.written(paths.places, centrings[0])[0] if own else paths.places
        for i, (start_key, own_key) in enumerate(pairs):
            starts, centring = each[i % len(each)], centrings[i % len(each)]
            surface = kernel.surface(centring)
            point, metric = paths.start(i) if paths else (starts.point(surface, start_key), None)
            runs.append(ChainRun(begin(point, own_key.numpy(), settings, metric, centring)))
    return runs, places


def _modes(kernel: Sampler, places: np.ndarray, centring: np.ndarray, key: Tensor) -> Modes | None:
    """The modes, sought in the coordinates that warm-up chose, where ridges are straight."""
    surface, own = kernel.surface(centring), kernel.coordinates
    if not own:
        return separate_modes(surface, places, random.as_generator(key))
    found = separate_modes(surface, own.standard(places, centring), random.as_generator(key))
    return found and found.mapped(lambda rows: own.written(rows, centring)[0])


def _in_common(
    runs: list[ChainRun], kernel: Sampler, settings: Settings
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The draws as the model has them, cut to the shortest chain, and their statistics."""
    runs = [run for run in runs if run.length]
    length = min(settings.draws, *[run.length for run in runs])
    joined = zip(*[run.joined() for run in runs])
    vectors, reports = (np.stack([x[:length] for x in parts]) for parts in joined)
    stats = dict(zip(nuts.Report._fields, np.moveaxis(reports, 2, 0).copy()))
    stats |= {name: stats[name].astype(int) for name in ("tree_depth", "n_steps")}
    stats["diverging"] = stats["max_energy_error"] > nuts.DIVERGENCE
    if kernel.coordinates:
        for i, run in enumerate(runs):
            vectors[i], log_jacobian = kernel.coordinates.written(vectors[i], run.chain.centring)
            stats["lp"][i] -= log_jacobian
    return vectors, stats
