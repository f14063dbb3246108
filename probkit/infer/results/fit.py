"""Fit: estimates and their uncertainty."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from probkit.core import random
from probkit.core.options import as_count
from probkit.core.random import Seed
from probkit.infer.graph.observed import is_cox
from probkit.infer.graph.whitened import onto_curve
from probkit.infer.results import covariance
from probkit.infer.results.base import Interval, Names, check_level
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.summary import Summary
from probkit.infer.results.wald import critical_value, two_sided, wald, z_scores

if TYPE_CHECKING:
    from probkit.infer.results.bootstrap import Bootstrap
    from probkit.infer.results.posterior import Posterior


class Fit(PointEstimate):
    """The result of `Model.fit`.

    `params` and `stderr` map each parameter, random effect and derived value to an array. An error
    is NaN where the data determine none. `converged` is True only at a strict maximum. That is
    `singular` where a random effect's variance is 0, or a covariance has a lower rank. `aic` and
    `bic` follow from `parameter_count` and the number of `observations`.

    `probabilities` has each discrete unknown's, at the estimates, on a last axis over its values.

    `estimates` and `errors` hold the same numbers as flat arrays over `labels`, `vector` is the
    optimum as the model's `log_density` takes it, and `notes` are the summary's. All but `model` is
    plain data.

    Internal: `quantities`, `bounds`, `root`, `basis`, `doubtful`, `observed_total`,
    `quadrature`, `integrated`, `df` and `slopes`.
    """

    def cov(self, kind: str = "observed", *, groups: Any = None) -> np.ndarray:
        """The covariance matrix of the parameters, whose rows are `parameter_labels`.

        `kind` is "observed" (the inverse Hessian), "expected" (the inverse Fisher information),
        "robust" (the sandwich, HC0) or "cluster" (the sandwich over `groups`, which is a column's
        name or a label for each row, with the usual small-sample factor). "HC1" corrects the
        sandwich for the number of coefficients, and "HC2" and "HC3" for each row's leverage.
        """
        matrix = self.root @ covariance.in_basis(self, kind, groups) @ self.root.T
        unknown = np.isnan(self.errors[self.entries(None, "param")])
        return np.where(unknown | unknown[:, None], np.nan, (matrix + matrix.T) / 2)

    def interval(
        self,
        level: float = 0.95,
        method: str = "wald",
        *,
        names: Names = None,
        cov: str = "observed",
        groups: Any = None,
    ) -> dict[str, Interval]:
        """Confidence intervals, as `(low, high)` by name, for all quantities or those in `names`.

        A "wald" interval is symmetric on the log or logit scale where the support is bounded;
        `cov` and `groups` choose its covariance, as in `cov()`. A "profile" one holds the values
        that a likelihood-ratio test accepts; it is slower, truer in small samples, and not given
        for random effects. An entry in `names`, such as "b[1]", comes back under that name.
        """
        check_level(level)
        if method == "wald":
            errors = covariance.standard_errors(self, cov, groups)
            return self._intervals(wald(self.estimates, errors, self.bounds, level, self.df), names)
        if method != "profile":
            raise ValueError(f"method must be 'wald' or 'profile', not {method!r}")
        if cov != "observed" or groups is not None:
            raise ValueError(
                "a profile interval uses no covariance; cov= and groups= go with method='wald'"
            )
        from probkit.infer.results.profiles import profile_intervals

        chosen = self.entries(names, "param", "derived")
        ends = np.full((2, self.estimates.size), np.nan)
        ends[:, chosen] = profile_intervals(self, chosen, critical_value(level))
        return self._intervals(ends, names, "param", "derived")

    def summary(
        self,
        names: Names = None,
        *,
        level: float = 0.95,
        cov: str = "observed",
        groups: Any = None,
        effects: bool = False,
    ) -> Summary:
        """A table of estimates, standard errors, Wald intervals and tests against zero.

        A quantity is tested if its support has both signs, so a derived value needs `support=`.
        The test is on the interval's scale, which for a correlation is Fisher's z.
        `cov` and `groups` choose the covariance, as in `cov()`. `effects` adds random effects,
        and `names` picks quantities.
        """
        kinds = ["param", "derived", *["latent"] * effects]
        errors, notes = covariance.standard_errors(self, cov, groups), list(self.notes)
        if cov != "observed":
            notes.append(f"Standard errors: {cov}.")
        hidden = [q for q in self.quantities if q.kind == "latent" and not effects]
        if hidden:
            sizes = ", ".join(f"{q.name} ({q.size:,})" for q in hidden)
            notes.append(f"Random effects, shown by summary(effects=True): {sizes}.")
        rows = np.concatenate([self.entries(None, kind) for kind in kinds])
        if names is not None:
            rows = self.entries(names)
        labels = [self.labels[i] for i in rows]
        estimates, errors, bounds = self.estimates[rows], errors[rows], self.bounds[:, rows]
        df = None if self.df is None else self.df[rows]
        low, high = wald(estimates, errors, bounds, level, df)
        z = np.where(self._testable()[rows], z_scores(estimates, errors, bounds), np.nan)
        columns = {
            "estimate": estimates,
            "stderr": errors,
            f"{50 - 50 * level:g}%": low,
            f"{50 + 50 * level:g}%": high,
        }
        if df is not None:
            df = np.where(np.isnan(z), np.nan, df)
            columns |= {"df": df, "t": z, "p": two_sided(z, df)}
        elif not np.isnan(z).all():
            columns |= {"z": z, "p": [math.erfc(abs(score) / math.sqrt(2)) for score in z]}
        facts = {
            "Observations": f"{self.observations:,}",
            "Log likelihood": f"{self.log_likelihood:.2f}",
            "AIC": f"{self.aic:.2f}",
            "BIC": f"{self.bic:.2f}",
        }
        method = (
            "Posterior mode" if self.log_prior else "REML" if self.reml else "Maximum likelihood"
        )
        method += f", {self.quadrature} quadrature points" if self.quadrature else ""
        title = f"{method}{'' if self.converged else ' (not converged)'}: {self.name}"
        formats = {"z": ".2f", "t": ".2f", "df": ".1f", "p": "p"}
        return Summary(title, labels, columns, formats=formats, facts=facts, notes=notes)

    def _testable(self) -> np.ndarray:
        """Which entries are known to take either sign. A derived one might be a ratio."""
        known = [q.kind != "derived" or q.support_given for q in self.quantities]
        signed = (self.bounds[0] < 0) & (self.bounds[1] > 0)
        return signed & np.repeat(np.array(known, bool), [q.size for q in self.quantities])

    def predict(
        self,
        data: Any = None,
        interval: str | None = None,
        *,
        level: float = 0.95,
        seed: Seed = 0,
        derived: bool = False,
        effects: bool = True,
    ) -> dict[str, Any]:
        """The mean of each observed site on `data` (by default the fitted rows), by site.

        A law that has no formula for its mean, such as a curved `Transformed`, gives its median.
        With an `interval`, each is `(mean, low, high)`: "confidence" for the mean itself, and
        "prediction" for a new observation, which is exact for a normal regression, and is otherwise
        simulated from `seed`. `derived` adds the derived values, whose interval is the same for
        either kind unless they are random. Without `effects` it is for a typical group: no grouping
        column is needed, and intervals leave out the spread between groups.
        """
        from probkit.infer.results.predictions import predict

        options = interval, level, random.as_generator(seed), derived, effects
        return self.by_parts(data, lambda rows: predict(self, rows, *options), derived)

    def survival(
        self,
        data: Any,
        times: Any,
        interval: str | None = None,
        *,
        level: float = 0.95,
        effects: bool = True,
    ) -> Any:
        """The chance that each row of `data` outlasts each of `times`, shaped (rows, times).

        With `interval="confidence"` it is `(mean, low, high)`. `effects` is as for `predict`.
        """
        from probkit.infer.results.survival import survival

        return survival(self, data, times, interval, level, effects)

    def test(self, *hypotheses: str, cov: str = "observed", groups: Any = None) -> Any:
        """The joint Wald test of linear equations in the parameters, such as "a = b" and "c = 0".

        Gives a Series of `statistic` (F, which is chi-squared over `df`), `df`, `denominator_df`
        and `p`. `cov` and `groups` choose the covariance, as in `cov()`.
        """
        from probkit.infer.results.hypotheses import test

        return test(self, hypotheses, cov, groups)

    def anova(self, type: int = 3, *, cov: str = "observed", groups: Any = None) -> Any:
        """A DataFrame with a `test` of each of the formula's fixed terms, whatever their coding.

        Type 3 averages equally over other factors' levels. Type 2 ignores terms that contain it.
        """
        from probkit.infer.results.hypotheses import anova

        return anova(self, type, cov, groups)

    def means(
        self,
        factor: Names,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
        cov: str = "observed",
        groups: Any = None,
    ) -> Any:
        """A DataFrame of the marginal mean at each level of `factor`, within each level of `by`.

        Other factors are averaged equally on the link's scale, and numbers are at their means,
        unless `at` gives their values. Its columns are `estimate`, `stderr`, `df`, `low`, `high`.
        """
        from probkit.infer.results.marginal import Averages, means

        return means(Averages(self, "means", cov, groups), factor, by, at, level)

    def contrasts(
        self,
        factor: Names,
        *,
        by: Names = None,
        adjust: str | None = "tukey",
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
        cov: str = "observed",
        groups: Any = None,
    ) -> Any:
        """Each pair of `means`, with `p`: "a - b" on the link's scale, or "a / b" for log or logit.

        `adjust` is "tukey", "holm", "bonferroni", "sidak" or "none", within each level of `by`.
        """
        from probkit.infer.results.marginal import Averages, contrasts

        return contrasts(Averages(self, "contrasts", cov, groups), factor, by, at, level, adjust)

    def marginal_effects(
        self, *, level: float = 0.95, cov: str = "observed", groups: Any = None
    ) -> Any:
        """A DataFrame of the mean's slope in each number, and its change from each baseline.

        Both are averaged over the fitted rows. The columns are those of `contrasts`.
        """
        from probkit.infer.results.marginal import Averages
        from probkit.infer.results.slopes import marginal_effects

        return marginal_effects(Averages(self, "marginal_effects", cov, groups), level)

    @property
    def edf(self) -> dict[str, float]:
        """The effective degrees of freedom of each smooth, by a name such as "s(x)"."""
        from probkit.infer.results.smooths import effective_df

        return effective_df(self)

    def residuals(self, kind: str = "quantile", *, seed: Seed = 0) -> dict[str, np.ndarray]:
        """Residuals by site: "quantile" (standard normal if the model is right), or "response".

        For a discrete or censored value, a quantile residual is drawn at random from its range.
        A Cox regression's "response" residuals are its martingale residuals, and a category's are
        each level's indicator less its probability, along a last axis.
        """
        from probkit.infer.results.residuals import residuals
        from probkit.infer.results.survival import cox_residuals

        return (cox_residuals if is_cox(self.fitted("residuals")) else residuals)(self, kind, seed)

    def log_likelihood_of(self, data: Any, *, seed: Seed = 0) -> np.ndarray:
        """The log density of each of some other rows, at the estimates, shaped (rows,).

        A new row's or group's effect is averaged over, row by row, by draws from `seed`.
        """
        from probkit.infer.results.scoring import log_likelihood_of

        model = self.predicting("log_likelihood_of", False)
        normal = self.approximation if model.layout.latent.any() else None
        return log_likelihood_of(model, self.vector[None], data, seed, normal)

    def bootstrap(
        self,
        draws: int = 2000,
        *,
        kind: str = "rows",
        groups: Any = None,
        seed: Seed = None,
        executor: Any = None,
        progress: bool = True,
    ) -> Bootstrap:
        """Refits to resampled data, each of which starts from these estimates.

        `kind` is "rows", "cluster" (whole `groups`, given as for `cov`) or "parametric" (data drawn
        at the estimates, with new random effects). `executor` is as for `Model.sample`.

        >>> fit = pk.regression("y ~ 1", {"y": np.arange(100.0)}).fit()
        >>> round(float(fit.bootstrap(seed=0).draws["Intercept"].std()))
        3
        """
        from probkit.infer.results.bootstrap import bootstrap

        return bootstrap(self, draws, kind, groups, seed, executor, progress)

    def plot(self, kind: str | None = None, *, names: Names = None) -> Any:
        """A matplotlib figure of "estimates", "residuals", "qq", "profile" or "smooths".

        By default it shows the first three, as far as the model allows. `names` picks quantities.
        """
        from probkit.infer.results.fit_plots import plot

        return plot(self, kind, names)

    def sample(self, draws: int = 4000, *, seed: Seed = None) -> Posterior:
        """A Posterior drawn from the normal approximation, in unconstrained coordinates."""
        from probkit.infer.results.approximated import normal_posterior
        from probkit.infer.results.posterior import Posterior

        source = self.source("sample")
        if not self.converged:
            raise ValueError("this fit found no strict maximum, so it has no normal approximation")
        if not self.vector.size:
            raise ValueError("this fit has no continuous unknowns, so there is nothing to draw")
        if not source.graph.layout.latent.any():
            return normal_posterior(
                self.model, self.vector, self.basis, draws=draws, seed=seed, source=source
            )
        vectors = self.approximation.draws(as_count("draws", draws), seed)
        vectors = onto_curve(source.graph, self.vector, vectors)
        return Posterior.of(self.model, source, vectors[None], "normal approximation", {}, seed)
