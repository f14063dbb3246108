"""Kronecker blocks for a weight that layers apply in pieces, through a mask, or both ways round.

Uses that see the same matrix form a family, with one pair of factors. Families that see the same
entries form a piece. The pieces share no entry, and the curvature between them is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.context import eagerly
from probkit.core.dtypes import DType
from probkit.core.flat import Packing
from probkit.core.tensor import Tensor, TensorLike
from probkit.core.variable import Variable
from probkit.curvature.blocks import Block, FullBlock, Observation
from probkit.curvature.factors import Factor
from probkit.curvature.kronecker import KroneckerBlock
from probkit.curvature.uses import Use


class UseFamily(NamedTuple):
    """The `uses`, by number, that apply the entries at `places` times `mask`, as one matrix."""

    places: np.ndarray
    mask: np.ndarray | None
    layer: str
    uses: list[int]


def find_pieces(uses: Sequence[Use]) -> list[list[UseFamily]] | None:
    """The pieces in which these uses see their variable, or None if they overlap in other ways."""
    pieces: list[list[UseFamily]] = []
    for i, use in enumerate(uses):
        layer = "embedding" if use.kind == "embedding" else "dense"
        new = UseFamily(use.view.entries(), use.view.factors(), layer, [i])
        same = lambda f, new=new: all(map(np.array_equal, f[:3], new[:3]))
        tied = lambda f, new=new: any(
            np.array_equal(f.places, p) for p in (new.places, new.places.T)
        )
        if family := next((f for piece in pieces for f in piece if same(f)), None):
            family.uses.append(i)
        elif piece := next((piece for piece in pieces if tied(piece[0])), None):
            piece.append(new)
        else:
            pieces.append([new])
    every = np.concatenate([piece[0].places.ravel() for piece in pieces])
    plain = all(len(piece) == 1 or f.mask is None for piece in pieces for f in piece)
    flat = all(piece[0].places.ndim == 2 for piece in pieces)
    return pieces if plain and flat and len(np.unique(every)) == len(every) else None


class _Derived(Factor):
    """A factor whose value is computed from others. It is never fed."""

    def __init__(self, size: int, diagonal: bool, compute: Callable[[], Tensor]) -> None:
        self.size, self.is_diagonal, self._compute, self._decomposed = size, diagonal, compute, None

    @property
    def value(self) -> Tensor:
        return self._compute()

    @property
    def total(self) -> Tensor:  # type: ignore[override]
        return self._compute()

    def _averaged(self, total: Tensor) -> Tensor:
        return total


def _stand_in(shape: tuple[int, ...], device: str) -> Variable:
    with eagerly():
        return Variable(ops.broadcast_to(ops.zeros((), device=device), shape))


def _blended(pairs: Sequence[Sequence[Factor]], side: int, diagonal: bool) -> Tensor:
    trace = lambda factor: ops.sum(factor.diagonal())
    matrix = lambda factor: factor.value if diagonal else factor.to_dense()
    total: Any = sum(matrix(pair[side]) * trace(pair[1 - side]) for pair in pairs)
    whole = sum(trace(left) * trace(right) for left, right in pairs)
    return total / ops.where(whole > 0, ops.sqrt(whole), 1.0)


def _tied(parts: Sequence[KroneckerBlock], turned: Sequence[bool]) -> KroneckerBlock:
    """The Kronecker product with the same two partial traces as the sum of `parts`."""
    pairs = [(p.input_factor, p.output_factor)[:: -1 if t else 1] for p, t in zip(parts, turned)]

    def blend(side: int) -> Factor:
        diagonal = all(pair[side].is_diagonal for pair in pairs)
        # No closure, since a copy of the block must read its own factors.
        return _Derived(pairs[0][side].size, diagonal, partial(_blended, pairs, side, diagonal))

    block = KroneckerBlock(parts[0].variables[0], largest_factor=0)
    block.input_factor, block.output_factor, block.kind = blend(0), blend(1), "tied kron"
    return block


class _Masked(FullBlock):
    """`D (A ⊗ G) D` for a diagonal D. Its spectrum needs the whole matrix; a step does not."""

    def __init__(self, layer: KroneckerBlock, mask: np.ndarray) -> None:
        self.layer, self.mask = layer, ops.asarray(mask, device=layer.variables[0].device)
        Block.__init__(self, layer.variables, {})
        self.factor = _Derived(self.size, False, self._whole)

    def _whole(self) -> Tensor:
        a, g, d = self.layer.input_factor.to_dense(), self.layer.output_factor.to_dense(), self.mask
        product = a[:, None, :, None] * g[:, None, :] * d[..., None, None] * d
        return ops.reshape(product, (self.size, self.size))

    def diagonal(self) -> list[Tensor]:
        a, g = self.layer.input_factor.diagonal(), self.layer.output_factor.diagonal()
        return [self.mask**2 * a[:, None] * g]

    def mean_eigenvalue(self) -> Tensor:
        return ops.mean(self.diagonal()[0])

    def inverses(self, damping: TensorLike, dtype: DType) -> list[Tensor]:
        return self.layer.inverses(damping, dtype)

    def precondition(self, inverses: Sequence[Tensor], packed: Tensor, damping: Tensor) -> Tensor:
        undo = ops.astype(ops.where(self.mask == 0, 0.0, 1 / self.mask), packed.dtype)
        matrix = ops.reshape(packed, undo.shape)
        solved = undo * self.layer.precondition(inverses, undo * matrix, damping)
        rest = matrix / ops.astype(damping, packed.dtype)
        return ops.reshape(ops.where(self.mask == 0, rest, solved), (-1,))

    def describe(self) -> str:
        return f"masked {self.layer.describe()}"


class AssembledBlock(Block):
    """One variable's block, from the `pieces` that `find_pieces` gives. Other entries have none.

    Its observations hold a list of inputs, and one of gradients, with an entry for each family.
    """

    kind = "kron"
    needs_rows = False

    def __init__(
        self, weight: Variable, pieces: list[list[UseFamily]], largest_factor: int
    ) -> None:
        self.families = [family for piece in pieces for family in piece]
        self.parts: list[KroneckerBlock] = []
        self._pieces: list[Block] = []
        for piece in pieces:
            stand_ins = [_stand_in(family.places.shape, weight.device) for family in piece]
            parts = [
                KroneckerBlock(variable, layer=family.layer, largest_factor=largest_factor)
                for variable, family in zip(stand_ins, piece)
            ]
            self.parts += parts
            if len(parts) > 1:
                turned = [not np.array_equal(f.places, piece[0].places) for f in piece]
                self._pieces.append(_tied(parts, turned))
            else:
                mask = piece[0].mask
                self._pieces.append(parts[0] if mask is None else _Masked(parts[0], mask))
        factors = {f"{k}_{i}": f for i, p in enumerate(self.parts) for k, f in p.factors.items()}
        super().__init__([weight], factors)
        self.of_inputs = tuple(name for name in factors if name.startswith("inputs"))
        used = np.concatenate([piece[0].places.ravel() for piece in pieces])
        order = np.concatenate([used, np.setdiff1d(np.arange(self.size), used)])
        self._order = None if (order == np.arange(self.size)).all() else (order, np.argsort(order))
        self._layout = Packing([*[p.packed_shape for p in self._pieces], (self.size - len(used),)])
        self._stored = np.cumsum([0, *[len(p.inverses(1.0, weight.dtype)) for p in self._pieces]])

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        flat = super().pack(parts)
        return flat if self._order is None else flat[self._order[0]]

    def unpack(self, packed: Tensor) -> list[Tensor]:
        return super().unpack(packed if self._order is None else packed[self._order[1]])

    def statistics(self, observation: Observation) -> dict[str, Tensor]:
        rows, inputs, gradients, _, shares = observation
        return {
            f"{name}_{i}": total
            for i, part in enumerate(self.parts)
            for name, total in part.statistics(
                Observation(rows, inputs[i], gradients[i], (), shares[i])
            ).items()
        }

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        """A flat vector of these parts, one for each piece, with zeros for the unused entries."""
        rest = ops.zeros(self._layout.shapes[-1], device=self.variables[0].device)
        return ops.concat([*[ops.reshape(x, (-1,)) for x in parts], rest])

    def eigenvalues(self) -> Tensor:
        return self._joined([piece.eigenvalues() for piece in self._pieces])

    def diagonal(self) -> list[Tensor]:
        return self.unpack(self._joined([piece.diagonal()[0] for piece in self._pieces]))

    def mean_eigenvalue(self) -> Tensor:
        traces = [piece.mean_eigenvalue() * piece.size for piece in self._pieces]
        return ops.sum(ops.stack(traces)) / self.size

    def rotate(self, packed: Tensor) -> Tensor:
        *parts, rest = self._layout.split(packed)
        return self._layout.join([*[p.rotate(x) for p, x in zip(self._pieces, parts)], rest])

    def unrotate(self, packed: Tensor) -> Tensor:
        *parts, rest = self._layout.split(packed)
        return self._layout.join([*[p.unrotate(x) for p, x in zip(self._pieces, parts)], rest])

    def inverses(self, damping: TensorLike, dtype: DType) -> list[Tensor]:
        return [x for piece in self._pieces for x in piece.inverses(damping, dtype)]

    def precondition(self, inverses: Sequence[Tensor], packed: Tensor, damping: Tensor) -> Tensor:
        *parts, rest = self._layout.split(packed)
        solved = [
            piece.precondition(inverses[a:b], x, damping)
            for piece, x, a, b in zip(self._pieces, parts, self._stored, self._stored[1:])
        ]
        return self._layout.join([*solved, rest / ops.astype(damping, rest.dtype)])

    def describe(self) -> str:
        return "; ".join(dict.fromkeys(piece.describe() for piece in self._pieces))
