"""Collecting the statistics of blocks from a batch, apart from what is done with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from probkit.core import ops, random
from probkit.core.batching import vmap
from probkit.core.control import scan
from probkit.core.dtypes import DType
from probkit.core.tensor import Tensor
from probkit.core.variable import Variable
from probkit.curvature.assembled import AssembledBlock
from probkit.curvature.blocks import Block, Observation
from probkit.curvature.kronecker import KroneckerBlock
from probkit.curvature.prediction import Linearisation, Predict, TracedPredict, Weighted, take_rows
from probkit.curvature.replaying import tapped
from probkit.curvature.roots import Root, Scores, fisher_root, random_signs
from probkit.curvature.uses import Use, UseSurvey

ESTIMATORS = ("exact", "sampled", "empirical")
Statistics = list[dict[str, Tensor]]
_COUPLED_PROBES = 8


def check_estimator(estimator: str) -> str:
    """`estimator`, if it is one."""
    if estimator not in ESTIMATORS:
        raise ValueError(f"estimator must be one of {ESTIMATORS}, not {estimator!r}")
    return estimator


@dataclasses.dataclass
class Collector:
    """Runs the backward passes that feed `blocks`.

    "exact" makes one pass for each entry of a row's Fisher root, "sampled" makes `probes` passes
    with random signs on those entries, and "empirical" one with the loss's own gradient.

    Blocks that need each row's gradient get it by mapping the model over single rows. If rows are
    not `independent`, that would change the model, and each row takes passes of its own instead.
    """

    predict: Predict
    variables: Sequence[Variable]
    blocks: Sequence[Block]
    estimator: str
    independent: bool
    dtype: DType
    probes: int = 1
    draws: int = 8

    def __call__(self, x: Any, y: Any, key: Tensor, first_row: Any = 0) -> Statistics:
        """Each block's statistics, summed over the rows of a batch."""
        whole = _Probe(self, x, y, random.fold_in(key, first_row))
        rows, width = whole.prediction.rows, whole.root.width
        needs_rows = any(block.needs_rows for block in self.blocks)
        coupled = needs_rows and not self.independent and rows > 1
        if coupled and any(getattr(b, "sharing", None) == "reduce" for b in self.blocks):
            raise ValueError("sharing='reduce' needs rows that predict treats independently")
        sampled = self.estimator == "sampled"
        if sampled:
            passes = max(self.probes, _COUPLED_PROBES * coupled)
        else:
            passes = width * (rows if coupled else 1)
        device = self.variables[0].device

        def signs(key: Tensor, index: Any, count: int) -> Tensor:
            own = random.fold_in(key, ~ops.asarray(index))
            return ops.astype(random_signs(own, first_row, rows, count, device), self.dtype)

        def weights(index: Any) -> Tensor:
            if sampled:
                return signs(key, index, width) * passes**-0.5
            places = ops.reshape(ops.iota(passes, device), (-1, width))
            chosen = ops.astype(places == index, self.dtype)
            if self.estimator == "exact" and not needs_rows:
                # A row's sign cancels in its own square. Where rows meet, as in batch norm, equal
                # signs would add their gradients up, or cancel them, before they are squared.
                return chosen * signs(random.next_key(0), index, 1)
            return ops.broadcast_to(chosen, (rows, width))

        def alone(x: Any, y: Any, weights: Tensor, number: Tensor) -> Any:
            x, y = take_rows((x, y), None)
            return _Probe(self, x, y, random.fold_in(key, number)).observe(weights[None])

        def one_pass(index: Any) -> Statistics:
            if needs_rows and not coupled and rows > 1:
                seen = vmap(alone)(x, y, weights(index), ops.iota(rows, device) + first_row)
            else:
                seen = take_rows(whole.observe(weights(index)), None)
            return [b.statistics(Observation(rows, *s)) for b, s in zip(self.blocks, seen)]

        def add_pass(sums: Statistics, index: Tensor) -> tuple[Statistics, None]:
            more = one_pass(index)
            return [{k: x + new[k] for k, x in old.items()} for old, new in zip(sums, more)], None

        first = one_pass(0)
        if passes == 1:
            return first
        pairs = zip(self.blocks, first)
        sums = [{k: x for k, x in s.items() if k not in b.of_inputs} for b, s in pairs]
        sums = scan(add_pass, sums, ops.iota(passes - 1, device) + 1)[0]
        return [once | summed for once, summed in zip(first, sums)]


class _Probe:
    """One forward pass, with a tap on each layer's output for the backward passes to read."""

    def __init__(self, collector: Collector, x: Any, y: Any, key: Tensor) -> None:
        self.collector, variables = collector, collector.variables
        self.prediction = prediction = TracedPredict(collector.predict, x, variables)
        self.survey = survey = UseSurvey(prediction)
        layers = [b for b in collector.blocks if isinstance(b, KroneckerBlock | AssembledBlock)]
        self.uses = [use for block in layers for use in survey.uses[block.variables[0]]]
        for block in layers:
            if not survey.uses[block.variables[0]] or survey.others[block.variables[0]]:
                raise ValueError(f"predict no longer uses the weight of {block!r} as a layer")
        loose = {v for block in collector.blocks if block not in layers for v in block.variables}
        self.wanted = [v in loose for v in variables] + [True] * len(self.uses)

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            taps = dict(zip(self.uses, inputs[len(variables) :]))
            outputs, self.inputs = tapped(survey.graph, prediction.arguments(inputs), taps)
            return outputs

        self.linear = Linearisation(
            run, [v.value for v in variables] + [u.zeros() for u in self.uses]
        )
        self.root = self._root(y, key)
        self.shares = self._shares(y, key) if isinstance(y, Weighted) and self.uses else {}

    def _root(self, y: Any, key: Tensor) -> Root:
        if self.collector.estimator == "empirical":
            return Scores(self.prediction, self.linear.outputs, y)
        return fisher_root(self.prediction, self.linear.outputs, y, key, self.collector.draws)

    def _pulled(self, root: Root, weights: Tensor) -> dict[Any, Tensor]:
        pulled = self.linear.pull(root.spread(root.arrange(weights)), self.wanted)
        return dict(zip([*self.collector.variables, *self.uses], pulled))

    def _shares(self, y: Weighted, key: Tensor) -> dict[Use, Tensor]:
        """How much each of each layer's positions counts in its input factor.

        That goes as the mean weight of the unmasked losses whose gradients reach it. So it is a
        row's own weight if the rows have one each, and zero at padding, however the model lays its
        positions out. The weights' overall size is left to the output factor.
        """
        kinds = y.relative, (y.relative > 0) * 1.0, ops.ones_like(y.relative)
        roots, usual = [self._root(y._replace(weights=w), key) for w in kinds], ops.mean(y.relative)
        device, dtype = self.collector.variables[0].device, self.collector.dtype
        noise = random.normal((self.prediction.rows, roots[0].width), dtype=dtype, seed=key)
        found, shares = [self._pulled(root, noise.to(device)) for root in roots], {}
        for use in self.uses:
            gradients = [use.by_position(self.inputs[use], pulled[use])[1] for pulled in found]
            weighted, unmasked, plain = (ops.sum(g.reshape(len(g), -1) ** 2, 1) for g in gradients)
            ratio = ops.where(
                unmasked > 0, ops.minimum(weighted / unmasked, ops.max(y.relative)), 0
            )
            # What no loss reaches is no padding, and counts as much as the others do.
            others = ops.sum(ratio) / ops.sum(unmasked > 0)
            ratio = ops.where(plain > 0, ratio, ops.where(others > 0, others, usual))
            mean = ops.mean(ratio)
            shares[use] = ops.astype(ratio * usual / ops.where(mean > 0, mean, 1), dtype)
        return shares

    def observe(self, weights: Tensor) -> list[tuple[Any, ...]]:
        """For each block, the fields of an `Observation`, without their axis of rows."""
        found = self._pulled(self.root, weights)
        return [self._view(block, found) for block in self.collector.blocks]

    def _view(self, block: Block, found: dict[Any, Tensor]) -> tuple[Any, ...]:
        uses = self.survey.uses[block.variables[0]]
        if isinstance(block, KroneckerBlock):
            return self._of_layer(block, uses, found)
        if isinstance(block, AssembledBlock):
            chosen = [[uses[i] for i in family.uses] for family in block.families]
            return tuple(zip(*[self._of_layer(*pair, found) for pair in zip(block.parts, chosen)]))
        return None, None, [ops.astype(found[v], self.collector.dtype) for v in block.variables]

    def _of_layer(self, block: KroneckerBlock, uses: list[Use], found: Any) -> tuple[Any, ...]:
        inputs, gradients, dtype = [], [], self.collector.dtype
        for use in uses:
            a, g = use.by_position(self.inputs[use], found[use])
            if block.layer != "embedding":
                a = block.with_bias_columns(ops.astype(a, dtype), use.bias)
            inputs.append(a)
            gradients.append(ops.astype(g, dtype))
        shares = ops.concat([self.shares[use] for use in uses]) if self.shares else None
        return ops.concat(inputs), ops.concat(gradients), (), shares
