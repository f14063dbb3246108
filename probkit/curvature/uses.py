"""Finding layers: how a traced model uses each variable, read from its graph."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from itertools import compress
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.context import eagerly
from probkit.core.control.carries import reached
from probkit.core.control.scans import scan_p
from probkit.core.dtypes import Shape
from probkit.core.graph import Graph, bits, node_flow, union
from probkit.core.ops.conversion import astype_p
from probkit.core.ops.logic import select
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.products import matmul_p
from probkit.core.ops.reduction import sum_p
from probkit.core.ops.shaping import broadcast_p, permute_p, reshape_p
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.tensor import Tensor, is_concrete
from probkit.core.variable import Variable
from probkit.core.windows import patches_p
from probkit.curvature.prediction import TracedPredict
from probkit.curvature.replaying import written_out
from probkit.curvature.views import Arrangement, WeightView

_VIEWS = (ops.identity, astype_p, reshape_p, permute_p)


@dataclasses.dataclass(eq=False)
class Use:
    """One application of a variable as a layer's weight.

    The layer reads `source` and gives the output of `node`. With `transposed`, their features run
    along the first axis and not the last. `loops` are the scans around it, outermost first.
    """

    kind: str
    view: WeightView
    node: Node
    source: Tensor
    loops: tuple[Node, ...]
    transposed: bool = False
    bias: Variable | None = None

    @property
    def arrangement(self) -> Arrangement:
        """How the entries that it applies become a matrix."""
        return self.view.arrangement

    @property
    def products(self) -> int:
        """How many multiplications it takes."""
        turns = math.prod(loop.params["length"] for loop in self.loops)
        depth = 1 if self.kind == "embedding" else self.arrangement.final_shape[-2]
        return turns * self.node.outputs[0].size * depth

    def zeros(self) -> Tensor:
        """Zeros for each output of the layer, at every turn of its loops."""
        out = self.node.outputs[0]
        shape = tuple(loop.params["length"] for loop in self.loops) + out.shape
        return ops.zeros(shape, dtype=out.dtype, device=out.device)

    def by_position(self, inputs: Tensor, cotangents: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's inputs and its outputs' cotangents, with one first axis of positions."""
        *groups, depth, outputs = self.arrangement.final_shape
        if self.transposed:
            inputs, cotangents = inputs.mT, cotangents.mT
        cotangents = ops.reshape(cotangents, (-1, *groups, outputs))
        scaled = lambda x: x if self.view.scale == 1 else x * self.view.scale
        if self.kind == "embedding":
            return ops.reshape(inputs, (-1,)), scaled(cotangents)
        inputs = scaled(inputs)  # On this side, so that a bias can share the block.
        if self.kind == "depthwise":
            return ops.reshape(inputs, (-1, depth, *groups)).mT, cotangents
        return ops.reshape(inputs, (-1, depth)), cotangents


class UseSurvey:
    """Every use of every variable that affects a prediction.

    Attributes:
        uses: For each variable, its uses as a weight.
        bias_of: For each variable, the uses to whose outputs it is added.
        others: For each variable, its remaining uses, in words.
    """

    def __init__(self, prediction: TracedPredict) -> None:
        whole = prediction.staged.graph
        self.graph = written_out(whole.pruned(whole.outputs[: prediction.count], effects=False))
        self.uses: dict[Variable, list[Use]] = defaultdict(list)
        self.bias_of: dict[Variable, list[Use]] = defaultdict(list)
        self.others: dict[Variable, list[str]] = defaultdict(list)
        views = {
            self.graph.inputs[prediction.positions[v]]: WeightView(v, Arrangement(v.shape))
            for v in prediction.variables
            if v in prediction.positions
        }
        _UseWalk(self, self.graph, views, set(self.graph.inputs[: len(prediction.data)]), ()).run()

    @property
    def products(self) -> int:
        """How many multiplications the layers take."""
        return sum(use.products for uses in self.uses.values() for use in uses)


class _UseWalk:
    """One pass over a graph, or over the body of one of its scans."""

    def __init__(
        self,
        survey: UseSurvey,
        graph: Graph,
        views: dict[Tensor, WeightView],
        varying: set[Tensor],
        loops: tuple[Node, ...],
    ) -> None:
        self.survey, self.graph, self.views, self.loops = survey, graph, views, loops
        self.varying = varying  # What depends on the rows of data.
        # Who reads each tensor in a way that derivatives follow; None stands for an output.
        self.readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        for x in graph.outputs:
            self.readers[x].append(None)
        for node in reversed(graph.nodes):
            read = bits([x in self.readers for x in node.outputs])
            useful = union(node_flow(node, True), read)
            for i, x in enumerate(node.inputs):
                if useful >> i & 1:
                    self.readers[x].append(node)
        self.makers = {x: node for node in graph.nodes for x in node.outputs}
        self.constants: dict[Tensor, Tensor | None] = {}
        self.explained: set[tuple[int, Tensor]] = set()
        self.biased: set[tuple[Tensor, Variable]] = set()  # Sums whose bias a weight has taken.

    def run(self) -> None:
        for node in self.graph.nodes:
            if any(flags := [x in self.varying for x in node.inputs]):
                self.varying.update(compress(node.outputs, reached(node_flow(node, False), flags)))
            if not self.views.keys().isdisjoint(node.inputs):
                self._view(node)
        for node in self.graph.nodes:
            if any(x in self.readers for x in node.outputs):
                self._look_at(node)
        for x, (variable, *_) in self.views.items():
            for reader in self.readers.get(x, ()):
                if reader is None:
                    where = "a loop's result" if self.loops else "an argument of the distribution"
                    self.survey.others[variable].append(f"as {where}")
                elif (id(reader), x) not in self.explained:
                    self.survey.others[variable].append(f"in {reader.primitive.name}")

    def _view(self, node: Node) -> None:
        """Follow a variable through an operation whose other inputs are constants."""
        primitive, out = node.primitive, node.outputs[0] if node.outputs else None
        side, x = next((i, x) for i, x in enumerate(node.inputs) if x in self.views)
        view, scales = self.views[x], primitive in (ops.multiply, ops.divide, select)
        if out is None or not x.size:
            return
        if primitive in _VIEWS:
            turned = "axes" in node.params
            view = (
                view.then(x.shape, tuple(node.params["axes"])) if turned else view.then(out.shape)
            )
        elif not (scales or primitive is gather_p or primitive.kind is Kind.VIEW) or any(
            self._constant(y) is None for i, y in enumerate(node.inputs) if i != side
        ):
            return
        elif not scales:
            view = view.picked(lambda array: self._evaluated(node, side, array))
        else:
            zero, one = (self._evaluated(node, side, np.asarray(k, x.dtype)) for k in (0, 1))
            if out.shape != x.shape or zero.any() or not np.isfinite(one).all():
                return  # It is no plain multiple of the variable.
            view = view.times(one)
        self.views[out] = view
        self.explained.add((id(node), x))

    def _constant(self, x: Tensor) -> Tensor | None:
        """The value of `x`, if it depends on no input of the graph."""
        if is_concrete(x) or x in self.varying or x in self.views:
            return x if is_concrete(x) else None
        if x not in self.constants:
            maker, self.constants[x] = self.makers.get(x), None
            if maker and maker.primitive.effect != "calls":
                inputs = [self._constant(y) for y in maker.inputs]
                if all(y is not None for y in inputs):
                    with eagerly():
                        out = maker.primitive.bind(*inputs, **maker.params)  # type: ignore[arg-type]
                    self.constants.update(
                        zip(maker.outputs, out if maker.primitive.multiple else [out])
                    )
        return self.constants[x]

    def _evaluated(self, node: Node, side: int, array: np.ndarray) -> np.ndarray:
        """The result of a node whose inputs are constants, but for `array` as input `side`."""
        with eagerly():
            given = ops.asarray(array, device=node.inputs[side].device)
            inputs: Any = [
                given if i == side else self._constant(x) for i, x in enumerate(node.inputs)
            ]
            return node.primitive.bind(*inputs, **node.params).numpy()

    def _positions(self, node: Node, weight: Tensor) -> Use | None:
        """Rows of a table that are added to every example, as lookups at each of its positions."""
        view, shape = self.views[weight], node.outputs[0].shape
        if view.variable.ndim < 2 or view.mask is not None or not weight.shape:
            return None
        width, places = view.variable.shape[-1], view.entries()
        ids = places[..., :1] // width
        whole_rows = places.shape[-1] == shape[-1] == width > 1
        if not (
            whole_rows
            and ids.min() < ids.max()
            and (places == ids * width + np.arange(width)).all()
        ):
            return None
        table = WeightView(view.variable, Arrangement(view.variable.shape), view.scale)
        with eagerly():
            source = ops.asarray(np.broadcast_to(ids[..., 0], shape[:-1]), device=weight.device)
        return Use(
            "embedding", table.then((view.variable.size // width, width)), node, source, self.loops
        )

    def _look_at(self, node: Node) -> None:
        primitive, inputs = node.primitive, node.inputs
        if primitive is scan_p:
            self._enter(node)
        if primitive not in (matmul_p, gather_p, ops.multiply, ops.add) or len(inputs) != 2:
            return
        for side, (weight, source) in enumerate([inputs, inputs[::-1]]):
            if primitive is matmul_p and weight in self.views and self._is_zero(source):
                self.explained.add((id(node), weight))  # As for a recurrent layer's first state.
            if weight not in self.views or source not in self.varying or not weight.size:
                continue
            view = self.views[weight]
            use = None
            if primitive is matmul_p and weight.ndim == 2:
                matrix = view.then(weight.shape, None if side else (1, 0))
                use = Use("dense", matrix, node, source, self.loops, transposed=not side)
            elif primitive is gather_p:
                matrix = view.then((len(weight), weight.size // len(weight)))
                use = Use("embedding", matrix, node, source, self.loops)
            elif primitive is ops.add:
                use = self._positions(node, weight)
            elif primitive is ops.multiply and (
                summed := self._depthwise_sum(node, weight, source)
            ):
                shape = (math.prod(weight.shape[:2]), *weight.shape[2:])
                use = Use("depthwise", view.then(shape, (1, 0, 2)), summed, source, self.loops)
            if use is not None:
                if use.kind == "dense" and self._origin(source)[1] is patches_p:
                    use.kind = "convolution"
                self.survey.uses[view.variable].append(use)
                self.explained.add((id(node), weight))
                if use.kind != "embedding":
                    self._find_bias(use)

    def _origin(self, x: Tensor) -> tuple[Tensor, Primitive | None]:
        """The tensor that `x` is a view or a broadcast of, and the operation that made it."""
        while (maker := self.makers.get(x)) and maker.primitive in (*_VIEWS, broadcast_p):
            x = maker.inputs[0]
        return x, maker.primitive if maker else None

    def _is_zero(self, x: Tensor) -> bool:
        origin = self._origin(x)[0]
        return is_concrete(origin) and not origin.numpy().any()

    def _only_reader(self, x: Tensor) -> Node | None:
        readers = self.readers.get(x, [])
        return readers[0] if len(readers) == 1 else None

    def _depthwise_sum(self, node: Node, weight: Tensor, source: Tensor) -> Node | None:
        """The sum over a window that makes this product a depthwise convolution, if any."""
        reader, ndim = self._only_reader(node.outputs[0]), source.ndim
        if weight.ndim != 4 or source.shape[-4:] != (*weight.shape[:3], 1) or reader is None:
            return None
        is_sum = reader.primitive is sum_p and reader.params["axes"] == (ndim - 4, ndim - 3)
        return reader if is_sum else None

    def _find_bias(self, use: Use) -> None:
        """Follow the output, while it has one reader, to a variable added along its features."""
        *groups, _, outputs = use.arrangement.final_shape
        x, features = use.node.outputs[0], outputs * math.prod(groups)
        stride = x.shape[-1] if use.transposed else 1  # From one feature to the next, in C order.
        while node := self._only_reader(x):
            primitive, out = node.primitive, node.outputs[0]
            if primitive not in (*_VIEWS, ops.add) or out.size != x.size:
                return
            if primitive is permute_p and features > 1:
                order = node.params["axes"]
                places = [
                    k for k, i in enumerate(order) if _run(x.shape, i, i) == (features, stride)
                ]
                if not places:
                    return
                stride = _run(out.shape, places[0], places[0])[1]
            for other in node.inputs:
                if other is not x and self._is_bias(other, out.shape, features, stride):
                    if (out, use.view.variable) in self.biased:  # As in `x @ w + y @ w + b`.
                        return
                    self.biased.add((out, use.view.variable))
                    use.bias = self.views[other][0]
                    self.survey.bias_of[use.bias].append(use)
                    self.explained.add((id(node), other))
                    return
            x = out

    def _is_bias(self, x: Tensor, shape: Shape, features: int, stride: int) -> bool:
        if x not in self.views or x.size != features:
            return False
        if self.views[x].places is not None or self.views[x].scale != 1:
            return False
        if any(axes for _, axes in self.views[x][1].steps) and max(x.shape, default=1) < x.size:
            return False
        axes = [len(shape) - x.ndim + i for i, n in enumerate(x.shape) if n > 1]
        return not axes or _run(shape, axes[0], axes[-1]) == (features, stride)

    def _enter(self, node: Node) -> None:
        body, count = node.params["body"], node.params["constants"]
        pairs = list(zip(node.inputs[:count], body.inputs))
        views = {inner: self.views[outer] for outer, inner in pairs if outer in self.views}
        outside, carries = [*node.inputs], node.params["carries"]
        outside[count : count + carries] = node.outputs[:carries]  # They may come to vary.
        varying = {inner for outer, inner in zip(outside, body.inputs) if outer in self.varying}
        looped = set(node.inputs[count:])
        self.explained.update((id(node), outer) for outer, _ in pairs if outer not in looped)
        _UseWalk(self.survey, body, views, varying, (*self.loops, node)).run()


def _run(shape: Shape, first: int, last: int) -> tuple[int, int]:
    """How many entries the axes from `first` to `last` span, and their stride in C order."""
    return math.prod(shape[first : last + 1]), math.prod(shape[last + 1 :])
