"""Model: a function that states a probability model, joined to its data."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from probkit.core import random
from probkit.core.options import as_count
from probkit.core.random import Seed
from probkit.core.tensor import TensorLike
from probkit.infer.data.columns import Data
from probkit.infer.density import LogDensity
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.layout import Layout
from probkit.infer.graph.sites import Run
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import starting_point
from probkit.infer.loading import load, reload
from probkit.infer.messages import counted
from probkit.infer.parts.runners import Runner, source_for

if TYPE_CHECKING:
    from probkit.infer.results.fit import Fit
    from probkit.infer.results.groups import GroupFits
    from probkit.infer.results.posterior import Posterior
    from probkit.infer.results.validation import CrossValidation


class Model:
    """A probability model: `fn(m, **columns)` declares its unknowns and observes its data.

    `data` is a mapping or a DataFrame, from which `fn`'s argument names pick. Text and categorical
    columns, and any that `by=` names, arrive as integer codes, which `==` and `!=` can
    compare with a text label. A missing value raises, unless `missing` is "drop" (its row is left
    out), "keep" (`fn` gets NaN) or "impute" (it becomes an unknown). `levels` fixes the coding of
    some columns, in place of the values that occur in them.

    `data` may also be `cluster.scan_parquet(path)` or a Dask DataFrame. Those are read a part at a
    time: here, or on the workers of a Dask `client`.

    >>> from probkit import distributions as dist
    >>> def coin(m, heads):
    ...     p = m.param("p", support=dist.unit_interval)
    ...     m.observe("heads", dist.Bernoulli(probs=p), heads)
    >>> pk.Model(coin, {"heads": [1, 0, 1, 1]}).fit().params["p"].round(6)
    np.float64(0.75)
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        data: Any,
        *,
        missing: str = "raise",
        device: str | None = None,
        levels: Mapping[str, Sequence[Any]] | None = None,
        client: Any = None,
    ) -> None:
        def in_parts(runner: Runner) -> RowSource:
            from probkit.infer.parts.functions import load_in_parts

            return load_in_parts(fn, runner, missing, device, levels)

        in_memory = lambda table: load(fn, table, missing, device, levels)
        self._source = source_for(data, client, in_memory, in_parts)

    @classmethod
    def of(cls, source: RowSource) -> Self:
        """Internal: the model with this graph and these rows."""
        model = object.__new__(cls)
        model._source = source
        return model

    @cached_property
    def _source(self) -> RowSource:
        """One of many groups' models is built only if it is used."""
        return vars(self).pop("_build")()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "log_density"}

    def __repr__(self) -> str:
        sizes = f"{counted(self._source.rows, 'row')}, {counted(self.layout.size, 'unknown')}"
        return f"<{type(self).__name__} {self.name}: {sizes}>"

    @property
    def levels(self) -> dict[str, tuple[Any, ...]]:
        """The labels of each text, categorical or grouping column, in the order of their codes.

        Those of an ordinal or categorical response are under its site's name.
        """
        recipe, levels = self.recipe, self.data.levels
        if recipe is None:
            return dict(levels)
        found = recipe.levels | {":".join(recipe.groups[key]): x for key, x in levels.items()}
        if recipe.outcomes:
            found |= dict.fromkeys(self.graph.sites.observations, recipe.outcomes)
        return found

    def explain(self) -> str:
        """The sites, their rows, whether those are independent, and what `fit` and `sample` do.

        >>> from probkit import distributions as dist
        >>> def line(m, x, y):
        ...     m.observe("y", dist.Normal(m.param("b") * (x - x.mean()), 1), y)
        >>> pk.Model(line, {"x": [1, 2, 3], "y": [2, 4, 7]}).explain()
        Model line
          param     b  ()    flat    global
          observed  y  (3,)  Normal  3 rows
        Rows are independent given the unknowns.
        Statistics of 'x' keep their fitted values.
        fit: maximum likelihood over 1 parameter.
        sample: NUTS over 1 unknown.
        """
        from probkit.infer.graph.explanation import explain

        source = self.source()
        return explain(source.graph, source.rows if source.log_likelihoods else None)

    def fit(
        self,
        *,
        init: Mapping[str, Any] | None = None,
        reml: bool = False,
        quadrature: int | None = None,
    ) -> Fit:
        """The maximum of likelihood times priors, with random effects integrated out.

        `init` gives starting values by name. `reml` integrates the coefficients out too, and gives
        a normal model t tests. `quadrature` is a number of adaptive Gauss-Hermite points for each
        effect, in place of Laplace's approximation. A doubtful result warns with FitWarning.
        """
        from probkit.infer.results.estimates import fit

        return fit(self, self.source().using(reml, quadrature), init)

    def with_data(self, data: Any) -> Model:
        """The same model on other rows, with the same coding of levels.

        A formula keeps its remembered transforms and default priors. A level that the model has not
        seen raises, unless only random effects use its column. If those form a series, it takes
        its place in their order.
        """
        return Model.of(RowSource(reload(self.graph, data)))

    def fit_by(self, column: Any, *, executor: Any = None, progress: bool = True) -> GroupFits:
        """A fit to the rows of each level of `column`, which is a name or a label for each row.

        The result maps levels to `Fit`s, and has `.to_frame()`. A group that cannot be fitted gets
        a Fit that has not converged, and one warning names all such. `executor` is as for `sample`.

        >>> table = {"g": list("aabb"), "y": [1.0, 3.0, 10.0, 30.0]}
        >>> pk.regression("y ~ 1", table).fit_by("g")["b"].params["Intercept"].round(6)
        np.float64(20.0)
        """
        from probkit.infer.results.groups import fit_by

        return fit_by(self.source().in_memory(), column, _built_later, executor, progress)

    def cross_validate(
        self,
        folds: int = 10,
        *,
        groups: Any = None,
        seed: Seed = None,
        executor: Any = None,
        progress: bool = True,
    ) -> CrossValidation:
        """Each row's log density under a fit to the other folds, with their total and its error.

        Rows are dealt to folds at random; given `groups` (a column's name, or a label for each
        row), whole groups are. `executor` is as for `sample`.
        """
        from probkit.infer.results.validation import cross_validate

        return cross_validate(self.source().in_memory(), folds, groups, seed, executor, progress)

    def sample(
        self,
        *,
        chains: int = 4,
        warmup: int = 1000,
        draws: int = 1000,
        seed: Seed = None,
        executor: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        init: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        target_accept: float | None = None,
        max_depth: int = 10,
        reparameterize: bool = True,
        marginalize: bool = False,
        progress: bool = True,
    ) -> Posterior:
        """Draw from the posterior by NUTS. Doubtful draws warn with SamplingWarning.

        Ctrl-C gives the draws so far, with a warning.

        Args:
            chains: How many independent chains to run.
            warmup: Each chain's first iterations, which learn the metric and step size.
            draws: The iterations that each chain then keeps.
            seed: One seed gives the same draws on any executor and number of threads.
            executor: A `concurrent.futures.Executor` or a Dask client; by default, threads.
            checkpoint: A file that progress is saved in, and resumed from if it exists.
            init: Starting values by name, or a list of them with one for each chain. Unless it
                is a list or leaves nothing out, Pathfinder climbs from there first.
            target_accept: The mean acceptance rate that sets the step size. By default it is 0.8,
                and warm-up raises it as far as 0.98 if trajectories come near to diverging.
            max_depth: A trajectory has fewer than `2 ** max_depth` steps.
            reparameterize: Whether warm-up chooses how far to centre each unknown whose prior's
                location or scale depends on others. Results are in the model's own terms.
            marginalize: Whether to integrate the latents out by Laplace's method, and draw them
                afterwards. It is exact only if they are normal given all else.
            progress: Whether to show a bar on a terminal or in a notebook.

        >>> from probkit import distributions as dist
        >>> def coin(m, heads):
        ...     m.observe("heads", dist.Bernoulli(probs=m.param("p", dist.Beta(1, 1))), heads)
        >>> posterior = pk.Model(coin, {"heads": [1, 0, 1, 1, 0, 1, 1, 1]}).sample(seed=0)
        >>> posterior.draws["p"].shape, round(float(posterior.draws["p"].mean()), 1)
        ((4, 1000), 0.7)
        """
        from probkit.infer.results.sampled import from_chains
        from probkit.infer.sampling.mcmc import sample

        source = self.source().in_memory()
        found = sample(
            source.graph,
            chains=chains,
            warmup=warmup,
            draws=draws,
            seed=seed,
            executor=executor,
            checkpoint=checkpoint,
            init=init,
            target_accept=target_accept,
            max_depth=max_depth,
            reparameterize=reparameterize,
            marginalize=marginalize,
            progress=progress,
        )
        return from_chains(self, source, found, max_depth)

    def variational(
        self,
        *,
        family: str = "full_rank",
        batch_size: int | None = None,
        seed: Seed = None,
        draws: int = 4000,
        init: Mapping[str, Any] | None = None,
        tol: float = 0.003,
        progress: bool = True,
    ) -> Posterior:
        """Draws from the normal, in the unconstrained space, that is nearest to the posterior.

        Warns with SamplingWarning if the search does not converge, or if Pareto k shows that the
        posterior is far from the normal. `.stats` has "pareto_k", "elbo" and "converged".

        Args:
            family: "full_rank", or "mean_field", which ignores correlations and so is too narrow.
                Or "pathfinder": normals along several climbs, resampled by importance.
            batch_size: How many rows each of the ELBO's draws sees; by default, all.
            draws: How many draws to give, as one chain.
            init: Starting values by name.
            tol: The search has converged when fresh draws, four times as many, let the ELBO
                rise by less than this for each unknown.
            progress: Whether to show a bar on a terminal or in a notebook.
        """
        from probkit.infer.results.approximated import elsewhere, from_pathfinder, from_variational
        from probkit.infer.sampling.variational import nearest_normal, pathfinder_draws

        source, draws, stream = self.source(), as_count("draws", draws), random.as_generator(seed)
        if family == "pathfinder":
            source = source.in_memory()
            mixture = pathfinder_draws(source.graph, batch_size, stream, init, draws)
            return from_pathfinder(self, source, mixture, draws, stream)
        options = family, batch_size, stream, init, tol, progress
        found = nearest_normal(source.graph, *options, elsewhere(source, init))
        return from_variational(self, source, found, family, draws, stream)

    def simulate(
        self,
        params: Mapping[str, Any] | None = None,
        *,
        draws: int | None = None,
        seed: Seed = None,
    ) -> dict[str, np.ndarray]:
        """Data drawn from the model, by site, beside the unknowns that were drawn to make them.

        An unknown that `params` does not give is drawn from its prior, truncated to its support.
        `draws` adds a first axis of that length. Censoring is not applied. A factor or an observed
        lag, which draws cannot allow for, warns.
        """
        from probkit.infer.graph.simulation import simulate

        return simulate(self.source().in_memory().graph, params, draws, seed)

    @cached_property
    def log_density(self) -> LogDensity:
        """The compiled log posterior density of one flat, unconstrained vector."""
        return LogDensity(self._source.in_memory().graph)

    def source(self) -> RowSource:
        """Internal: its graph and rows, traced again since what the function reads may change."""
        if not self.graph.definition.fixed:
            self._source = self._source.retraced()
        return self._source

    @property
    def graph(self) -> ModelGraph:
        """Internal: its latest trace."""
        return self._source.graph

    fn = property(lambda self: self.graph.definition.function, doc="Internal: its function.")
    recipe = property(lambda self: self.graph.definition.recipe, doc="Internal: a formula's.")
    notes = property(lambda self: self._source.notes, doc="Internal: remarks on its data.")
    name = property(lambda self: self.graph.definition.name, doc="Internal: its name.")

    @property
    def data(self) -> Data:
        """Internal: its columns."""
        return self.graph.data

    @property
    def layout(self) -> Layout:
        """Internal: its unknowns."""
        return self.graph.layout

    def run(self, vector: TensorLike) -> Run:
        """Internal: its sites at a flat vector."""
        return self.graph.run(vector)

    def initial_vector(self, init: Mapping[str, Any] | None = None) -> np.ndarray:
        """Internal: the flat vector at `init`, else at each site's `init=`, else at zero."""
        return starting_point(self.graph, init)[0]


def _built_later(build: Callable[[], RowSource]) -> Model:
    model = object.__new__(Model)
    vars(model)["_build"] = build
    return model
