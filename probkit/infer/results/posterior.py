"""Posterior: draws by name, and everything that is worked out from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from probkit.core import random
from probkit.core.options import interval_tails
from probkit.core.random import Seed
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.bases import poor_bases
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.observed import observed_unknowns
from probkit.infer.graph.prediction import Fitted
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import counted, listed
from probkit.infer.results.base import Interval, Modelled, Names, check_level
from probkit.infer.results.draws import Draws
from probkit.infer.results.summary import Summary
from probkit.infer.sampling import findings
from probkit.infer.sampling.diagnostics import (
    Diagnostics,
    diagnose,
    effective_size,
    monte_carlo_errors,
)
from probkit.infer.sampling.importance import LeaveOneOut, leave_one_out

_LOO_CELLS = 2**24  # Of the log likelihoods, by draw and row, that are held at once: 128 MB.


class Posterior(Draws):
    """Draws from a model's posterior, or from an approximation to it.

    Attributes:
        draws: Each unknown and derived value by name, shaped (chains, draws, ...).
        stats: From NUTS, arrays shaped (chains, draws): "diverging", "tree_depth", "energy", "lp",
            "acceptance_rate", "max_energy_error", "step_size" and "n_steps". From a fitted normal:
            "lp" and "log_weight", and the numbers "pareto_k" and "elbo". From Pathfinder, all
            those but the weights.
        vectors: The draws as flat unconstrained vectors, shaped (chains, draws, size).
        name: The model's name.
        method: How the draws were made.
        warnings: The reasons to doubt them, as SamplingWarning gave them.
        notes: Other remarks for the summary.
        model: The model, which predictions and LOO need. All else is plain data.

    Internal: `quantities`.
    """

    @classmethod
    def from_vectors(
        cls,
        model: Modelled,
        vectors: Any,
        *,
        method: str,
        stats: Mapping[str, Any] | None = None,
        seed: Seed = None,
    ) -> Posterior:
        """The posterior for draws of `model.log_density`, shaped (chains, draws, size).

        `seed` is for derived values that are random.
        """
        return cls.of(model, model.source(), np.asarray(vectors, float), method, stats or {}, seed)

    @classmethod
    def of(
        cls,
        model: Modelled | None,
        source: RowSource,
        vectors: np.ndarray,
        method: str,
        stats: Any,
        seed: Seed,
    ) -> Posterior:
        """Internal: `from_vectors`, for the graph that the draws are of."""
        graph = source.graph
        layout, name = graph.layout, graph.definition.name
        if vectors.ndim != 3 or vectors.shape[2] != layout.size or not vectors.size:
            raise ValueError(
                f"vectors must be shaped (chains, draws, {layout.size}), not {vectors.shape}"
            )
        whole = vectors
        if total := graph.enumeration:
            seed, graph, flat = (
                random.as_generator(seed),
                graph.written,
                vectors.reshape(-1, layout.size),
            )
            whole, layout = total.drawn(flat, seed).reshape(*vectors.shape[:2], -1), graph.layout
        self = cls(
            {}, dict(stats), vectors, layout.quantities, name, method, [], source.notes, model
        )
        self.warnings += poor_bases(source.graph, vectors)
        keys = graph.keys(seed, vectors[..., 0].size)
        values = self._at_draws(
            lambda vector, key: graph.run(vector, key).values(), keys, vectors=whole
        )
        self.draws, self._source = {q.name: values[q.name] for q in layout.quantities}, source
        return self

    @property
    def pareto_k(self) -> float | None:
        """How far an approximation is from the posterior: good below 0.7. None for NUTS."""
        return self.stats.get("pareto_k")

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """`.r_hat`, `.ess_bulk` and `.ess_tail`, each with a value for each of `labels`."""
        return diagnose(self.series())

    def summary(self, names: Names = None, *, level: float = 0.95) -> Summary:
        """A table of means, standard deviations, central intervals and diagnostics.

        R-hat is rank-normalised and split; MCSE is the Monte Carlo standard error.
        """
        low, high = interval_tails(level)
        chosen, series = self.entries(names), self.series(names)
        _, chains, draws = series.shape
        pooled = series.reshape(len(series), chains * draws)
        probabilities = [low, 0.5, high]
        with np.errstate(all="ignore"):
            spread = pooled.std(axis=1, ddof=int(chains * draws > 1))
            columns = {"mean": pooled.mean(axis=1), "sd": spread}
            quantiles = np.quantile(pooled, probabilities, axis=1)
        columns |= {f"{100 * p:.4g}%": values for p, values in zip(probabilities, quantiles)}
        columns["mcse_mean"], columns["mcse_sd"] = monte_carlo_errors(series)
        for key in ("ess_bulk", "ess_tail", "r_hat"):
            columns[key] = getattr(self.diagnostics, key)[chosen]
        facts = {"Chains": f"{chains:,}", "Draws": f"{draws:,}"}
        if "diverging" in self.stats:
            facts["Divergences"] = f"{self.stats['diverging'].sum():,}"
            facts["Deepest tree"] = f"{self.stats['tree_depth'].max()}"
        if self.pareto_k is not None:
            facts |= {"ELBO": f"{self.stats['elbo']:.2f}", "Pareto k": f"{self.pareto_k:.2f}"}
        formats = {"mcse_mean": "#.2g", "mcse_sd": "#.2g", "r_hat": ".3f"}
        return Summary(
            f"Posterior of {self.name}, by {self.method}",
            [self.labels[i] for i in chosen],
            columns,
            formats=formats | {"ess_bulk": ".0f", "ess_tail": ".0f"},
            facts=facts,
            notes=self.notes + self.warnings,
        )

    def interval(self, level: float = 0.95, *, names: Names = None) -> dict[str, Interval]:
        """Central credible intervals, as `(low, high)` by name, for all quantities or `names`."""
        check_level(level)
        chains, draws, _ = self.vectors.shape
        pooled = self.series(names).reshape(-1, chains * draws)
        ends = np.full((2, len(self.labels)), np.nan)
        with np.errstate(all="ignore"):
            ends[:, self.entries(names)] = np.quantile(pooled, interval_tails(level), axis=1)
        return self._intervals(ends, names)

    def loo(self) -> LeaveOneOut:
        """Leave-one-out cross-validation of the rows, by Pareto-smoothed importance sampling.

        Warns with SamplingWarning of rows so influential that their estimates are unreliable.
        """
        model = self.fitted("loo()")
        sets, (chains, draws, size) = _left_out_together(model), self.vectors.shape
        sizes = effective_size(self.series())
        usable = chains > 1 and np.isfinite(sizes).any()
        efficiency = float(np.nanmean(sizes)) / (chains * draws) if usable else 1.0
        vectors = self.vectors.reshape(chains * draws, size)
        by_row = lambda part, vector: part.run(vector).pointwise(sets)
        # Each block reads the whole vector, so a shorter one would spend its time on that.
        blocks = Fitted(model, "densities").blocks(max(_LOO_CELLS // len(vectors), size))
        values = (over_draws(partial(by_row, part), vectors) for part in blocks)
        result = leave_one_out(values, efficiency)
        if (doubtful := result.pareto_k > result.good_k).any():
            worst = int(result.pareto_k.argmax())
            one_table = len(sets) == 1 and len(doubtful) == model.data.length
            where = model.data.rows.name(worst) if one_table else f"entry {worst} of pointwise"
            message = (
                f"Leave-one-out is unreliable for {counted(int(doubtful.sum()), 'row')}, whose "
                f"Pareto k is above {result.good_k:.2f} (at worst {result.pareto_k[worst]:.2f}, "
                f"in {where}). Refit without those rows to score them, or "
                "use a likelihood with heavier tails."
            )
            findings.warn([message])
        return replace(result, _observed=self.source("loo()").digest)

    def sensitivity(self, names: Names = None, *, priors: Names = None) -> Any:
        """How far each entry's draws move if the prior, or the likelihood, counts a little more.

        A DataFrame with the columns "prior", "likelihood" and "diagnosis". Above 0.05 in both is a
        "prior-data conflict", and in the prior alone a "strong prior, weak likelihood". `priors`
        names the sites and factors to scale: by default, the prior factors and the parameters
        whose priors read no other unknown. Nothing is sampled again.
        """
        from probkit.infer.results.sensitivity import sensitivity

        return sensitivity(self, names, priors)

    def plot(self, kind: str = "trace", *, names: Names = None) -> Any:
        """A matplotlib figure: "trace", "pairs" (divergences marked) or "predictive".

        `names` picks quantities or entries, or observed sites; by default, the first few.
        """
        from probkit.infer.results.posterior_plots import PLOTS

        if kind not in PLOTS:
            raise ValueError(f"kind must be one of {listed(PLOTS)}, not {kind!r}")
        return PLOTS[kind](self, names)

    def to_arviz(
        self, *, log_likelihood: bool = True, predictive: bool = True, seed: Seed = 0
    ) -> Any:
        """An InferenceData for ArviZ 0.x, or a DataTree for 1.x, with levels as coordinates.

        With its model it also holds the observed data and, unless declined, the log likelihood and
        the `predictive` groups, drawn from `seed`: "posterior_predictive", and "prior" and
        "prior_predictive" if every unknown has a prior to draw from and nothing reweights those.
        """
        from probkit.infer.results.export import to_arviz

        return to_arviz(self, log_likelihood, predictive, seed)


def _left_out_together(model: ModelGraph) -> list[tuple[str, ...]]:
    """The sites of data, in sets that share rows. A site of one number is a row by itself."""
    structure, priors = structure_of(model), observed_unknowns(model)
    run, names = model.sites, [name for name in structure.terms if name not in priors]
    if not names:
        raise ValueError("loo() needs data to leave out, and the model observes none")

    def columns(part: Any) -> set[str]:
        found = model.slicer.upstream(model.substitute.tensors(part))
        return {name for name, x in model.columns.items() if x in found}

    # Predictors stay when a row is left out, so they may pass between rows, as times do in an ODE.
    sites = [run.observations[name] for name in names if name in run.observations]
    responses = [columns(site.value) for site in sites]
    laws = [(site.distribution, site.weights) for site in run.observations.values()]
    read = columns([run.sites, run.prior_factors, laws]) | model.released
    apart = all(own and own.isdisjoint(read) for own in responses)
    joint = any(site.shape and not site.batch_shape for site in sites)
    residual = any(site.value in model.moving for site in sites)
    if run.factors or joint or residual or not apart:
        structure.require_independent("loo()")
    blind = [name for name, x in run.factors.items() if not columns(x)]
    if blind and any(responses) and not model.released and not model.enumeration:
        findings.warn(
            [
                f"Leave-one-out takes the terms of the factor {listed(blind)} for data, though it "
                "reads no column. If it is a prior, such as a random walk's, give it prior=True."
            ]
        )
    sets = [structure.rows[name].sites if name in structure.rows else (name,) for name in names]
    return [tuple(name for name in own if name in names) for own in dict.fromkeys(sets)]
