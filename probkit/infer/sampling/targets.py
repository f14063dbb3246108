"""What NUTS draws from: all of a model's unknowns, or those that are left by Laplace's method."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from probkit.core import ops, random
from probkit.core.control import callback
from probkit.core.derivatives import value_and_grad
from probkit.core.graph import Graph
from probkit.core.tensor import Tensor
from probkit.infer.graph.programs import ModelProgram
from probkit.infer.graph.sites import total
from probkit.infer.graph.sufficient import log_posterior
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.sampling.chain import Sampler
from probkit.infer.sampling.coordinates import Coordinates


class Sampled(Protocol):
    """A density of the coordinates of a model's flat vector that are `drawn`. It can be pickled."""

    model: ModelGraph
    drawn: np.ndarray

    def kernel(self, max_depth: int) -> Sampler:
        """NUTS for it."""

    def completed(self, draws: np.ndarray, key: Tensor) -> np.ndarray:
        """Whole vectors, from draws shaped (chains, draws, drawn)."""


def density_program(model: ModelGraph) -> ModelProgram:
    """The log posterior density of the flat vector."""
    return ModelProgram(lambda vector: [log_posterior(model, vector)], model.vector)


class Whole:
    """The posterior itself."""

    def __init__(self, model: ModelGraph, reparameterize: bool) -> None:
        self.model, self.drawn = model, np.arange(model.layout.size)
        self._reparameterize = reparameterize

    def kernel(self, max_depth: int) -> Sampler:
        def make(graph: Graph) -> Sampler:
            key, x = program.key("with its gradient"), graph.inputs[0]
            return Sampler(_with_gradient(graph), x.size, max_depth, key, x.device)

        own = Coordinates(self.model) if self._reparameterize else None
        own = own if own and own.size else None
        program = own.program(own.maps.log_density) if own else density_program(self.model)
        return program.shared((Sampler, max_depth), make).on(program.arrays, own)

    def completed(self, draws: np.ndarray, key: Tensor) -> np.ndarray:
        return draws


class Marginalised:
    """The posterior of the parameters, with the latents integrated out as `fit` does it."""

    def __init__(self, model: ModelGraph) -> None:
        self.model, self.drawn = model, np.flatnonzero(~model.layout.latent)
        if len(self.drawn) in (0, model.layout.size):
            lacks = "latents; declare them with m.latent" if len(self.drawn) else "parameters"
            raise ValueError(
                f"marginalize=True draws the parameters with the latents integrated out, but the "
                f"model has no continuous {lacks}"
            )
        sites = model.sites.sites.values()
        latents = {site.free for site in sites if site.latent}
        for site in (site for site in sites if not site.latent):
            if latents & model.slicer.upstream([site.value]):
                raise ValueError(
                    f"the support of {site.name!r} depends on a latent, so marginalize=True "
                    "cannot integrate that out; declare both with m.latent, or neither"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return Marginalised, (self.model,)

    def kernel(self, max_depth: int) -> Sampler:
        from probkit.infer.fitting.laplace import Marginal

        model, self._marginal = self.model, Marginal(self.model, patient=False)

        def beyond_fit(x: Tensor) -> Tensor:
            """What the posterior has beyond `fit`'s objective: Jacobians, and default priors."""
            run = model.run(ops.zeros(model.layout.size, device=x.device).at[self.drawn].set(x))
            sites = [site for site in run.sites.values() if not site.latent]
            terms = [s.support.bijector.forward_log_det_jacobian(s.free) for s in sites]
            for site in (site for site in sites if site.sampling_prior):
                terms.append(site.sampling_prior.log_prob(site.value))
                terms += [-site.prior.log_prob(site.value)] if site.prior else []
            return total(terms)

        def evaluate(x: Tensor, *arrays: Tensor) -> tuple[Tensor, Tensor]:
            loss, slope = callback(self._loss, x, like=(np.float64(0), x))
            value, gradient = _with_gradient(rest.graph)(x, *arrays)
            return value.to(x.device) - loss, gradient - slope

        like = model.vector._replace(shape=self.drawn.shape)
        rest = ModelProgram(lambda x: [beyond_fit(x)], like)
        return Sampler(evaluate, len(self.drawn), max_depth, device=model.device).on(rest.arrays)

    def _fresh(self) -> Any:
        """A copy that remembers no mode, so that no chain's numbers depend on another's."""
        marginal = copy.copy(self._marginal)
        marginal.restart()
        return marginal

    def _loss(self, x: np.ndarray) -> tuple[np.float64, np.ndarray]:
        with np.errstate(all="ignore"):
            value, gradient = self._fresh().value_and_grad(x)
        return np.float64(value), gradient

    def completed(self, draws: np.ndarray, key: Tensor) -> np.ndarray:
        """The latents come from the normal that stood in for them, at each draw."""
        latent = self.model.layout.latent
        vectors = np.empty((*draws.shape[:2], len(latent)))
        vectors[..., ~latent] = draws
        for chain, own in zip(vectors, random.split(key, len(draws))):
            noise = random.normal((len(chain), int(latent.sum())), seed=own).numpy()
            for vector, z in zip(chain, noise):
                vector[latent] = self._fresh().effects_from(vector[~latent], z)
        return vectors


def _with_gradient(graph: Graph) -> Callable[..., Any]:
    """A program's density and its gradient. Chains are on the CPU, but the model may not be."""
    placed = lambda args: [x.to(like.device) for x, like in zip(args, graph.inputs)]
    return value_and_grad(lambda *args: graph(*placed(args))[0])
