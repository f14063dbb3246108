"""Recurrent layers, which run over time with `scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from probkit.core import ops, random
from probkit.core.control import scan
from probkit.core.dtypes import float32
from probkit.core.options import as_count
from probkit.core.special import expit
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.nn.initializers import Init, new_variable
from probkit.nn.module import Module

State = tuple[Tensor, ...]


class Cell(Module):
    """The variables of one direction of one layer. Gates lie side by side along the last axis."""

    def __init__(
        self, inputs: int, hidden: int, gates: int, *, init: Init, dtype: Any, seed: random.Seed
    ) -> None:
        width = gates * hidden
        recurrent_init = "orthogonal" if init is None else init
        init = "glorot_uniform" if init is None else init
        self.weight = new_variable(init, (inputs, width), dtype, seed)
        self.recurrent_weight = new_variable(recurrent_init, (hidden, width), dtype, seed)
        self.bias = new_variable(0, (width,), dtype)


class _Recurrent(Module):
    """Stacking, directions and padding. A subclass gives the step."""

    _gates: ClassVar[int]
    _state_parts: ClassVar[int] = 1

    def __init__(
        self,
        inputs: int,
        hidden: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        init: Init = None,
        dtype: Any = float32,
        seed: random.Seed = None,
    ) -> None:
        inputs, self._hidden = as_count("inputs", inputs), as_count("hidden", hidden)
        self._directions = 2 if bidirectional else 1
        widths = [inputs] + [self._hidden * self._directions] * (as_count("layers", layers) - 1)
        options = {"init": init, "dtype": dtype, "seed": random.as_generator(seed)}
        self.cells = [
            self._new_cell(width, options) for width in widths for _ in range(self._directions)
        ]

    def _new_cell(self, inputs: int, options: dict[str, Any]) -> Cell:
        return Cell(inputs, self._hidden, self._gates, **options)

    def _step(self, cell: Cell, state: State, fed: Tensor, recurrent: Tensor) -> State:
        """The next state, from the input's and the old state's (batch, gates * hidden) terms."""
        raise NotImplementedError

    def __call__(
        self,
        x: TensorLike,
        state: Any = None,
        *,
        lengths: TensorLike = None,
        training: bool = False,
    ) -> tuple[Tensor, Any]:
        x, inputs = as_tensor(x), len(self.cells[0].weight)
        if x.ndim != 3 or x.shape[2] != inputs:
            raise ValueError(f"{self!r} needs shape (batch, time, {inputs}), not {x.shape}")
        starts = self._starts(state, x)
        live = None if lengths is None else _within(lengths, x)
        x, ends = ops.moveaxis(x, 1, 0), []
        if live is not None:
            x = ops.where(live, x, 0)  # The padding may hold anything, NaN included.
        for first in range(0, len(self.cells), self._directions):
            runs = [
                self._run(self.cells[i], x, starts[i], live, reverse=i > first)
                for i in range(first, first + self._directions)
            ]
            ends += [end for end, _ in runs]
            x = ops.concat([outputs for _, outputs in runs], axis=-1)
        parts = tuple(part[0] if len(part) == 1 else ops.stack(part) for part in zip(*ends))
        return ops.moveaxis(x, 0, 1), parts if self._state_parts > 1 else parts[0]

    def _starts(self, state: Any, x: Tensor) -> list[State]:
        """Each cell's first state."""
        count, shape = len(self.cells), (len(x), self._hidden)
        if state is None:
            dtype = ops.result_type(x, self.cells[0].weight)
            return [(ops.zeros(shape, dtype=dtype, device=x.device),) * self._state_parts] * count
        if self._state_parts > 1 and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"the state of {self!r} is a pair: (hidden, memory)")
        parts = [as_tensor(part) for part in (state if self._state_parts > 1 else [state])]
        dtype = ops.result_type(x, self.cells[0].weight, *parts)
        wanted = shape if count == 1 else (count, *shape)
        for part in parts:
            if part.shape not in (wanted, (count, *shape)):
                raise ValueError(f"{self!r} needs a state of shape {wanted} here, not {part.shape}")
        return list(zip(*[ops.astype(part, dtype).reshape(count, *shape) for part in parts]))

    def _run(
        self, cell: Cell, x: Tensor, start: State, live: Tensor | None, reverse: bool
    ) -> tuple[State, Tensor]:
        recurrent_weight = as_tensor(cell.recurrent_weight)

        # Reverse mode stores carries and recomputes the rest, so the product travels as a carry.
        def carried(state: State) -> tuple[State, Tensor]:
            return state, state[0] @ recurrent_weight

        def step(carry: tuple[State, Tensor], row: tuple[Tensor, Any]) -> tuple[Any, Tensor]:
            (state, recurrent), (fed, alive) = carry, row
            new = self._step(cell, state, fed, recurrent)
            if alive is None:
                return carried(new), new[0]
            kept = tuple(ops.where(alive, a, b) for a, b in zip(new, state))
            return carried(kept), ops.where(alive, new[0], 0)

        fed = x @ cell.weight + cell.bias  # One large product serves the inputs of every step.
        (end, _), outputs = scan(step, carried(start), (fed, live), reverse=reverse)
        return end, outputs


def _within(lengths: TensorLike, x: Tensor) -> Tensor:
    """A (time, batch, 1) mask of the steps that are not padding."""
    lengths, (batch, time, _) = ops.asarray(lengths, device=x.device), x.shape
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise ValueError(f"lengths must be {batch} integers, not {lengths.dtype} {lengths.shape}")
    ops.check((lengths >= 0) & (lengths <= time), ValueError, f"lengths must be from 0 to {time}")
    return (ops.iota(time, x.device)[:, None] < lengths)[..., None]


def _split(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x[:, i * width : (i + 1) * width] for i in range(count)]


class RNN(_Recurrent):
    """Elman's network: `h = activation(x @ weight + bias + h @ recurrent_weight)` at each step.

    `outputs, state = rnn(x, state=None, lengths=None)` takes (batch, time, inputs) to (batch, time,
    hidden); a bidirectional layer puts the backward outputs beside the forward ones. `.cells` holds
    each layer's variables, forward before backward. The state is (batch, hidden) for one cell and
    (cells, batch, hidden) for several, and starts at zero. With (batch,) `lengths`, later steps are
    padding: they give zeros and leave the state alone.

    `init` starts both weights; by default they are "glorot_uniform" and "orthogonal".

    >>> outputs, state = pk.nn.RNN(3, 8, layers=2, bidirectional=True)(pk.ones((5, 20, 3)))
    >>> outputs.shape, state.shape
    ((5, 20, 16), (4, 5, 8))
    """

    _gates = 1

    def __init__(
        self,
        inputs: int,
        hidden: int,
        *,
        activation: Callable[[Tensor], Tensor] = ops.tanh,
        **options: Any,
    ) -> None:
        if not callable(activation):
            raise TypeError(f"activation must be a function, such as nn.relu, not {activation!r}")
        super().__init__(inputs, hidden, **options)
        self.activation = activation

    def _step(self, cell: Cell, state: State, fed: Tensor, recurrent: Tensor) -> State:
        return (self.activation(fed + recurrent),)


class LSTM(_Recurrent):
    """Long short-term memory, used as `RNN` is. Its state is the pair (hidden, memory).

    The gates lie in PyTorch's order: input, forget, candidate, output. The forget gate's bias
    starts at 1, so that gradients reach far back from the first step on.
    """

    _gates = 4
    _state_parts = 2

    def _new_cell(self, inputs: int, options: dict[str, Any]) -> Cell:
        cell = super()._new_cell(inputs, options)
        cell.bias.assign(cell.bias.at[self._hidden : 2 * self._hidden].set(1))
        return cell

    def _step(self, cell: Cell, state: State, fed: Tensor, recurrent: Tensor) -> State:
        admit, keep, candidate, show = _split(fed + recurrent, 4)
        memory = expit(keep) * state[1] + expit(admit) * ops.tanh(candidate)
        return expit(show) * ops.tanh(memory), memory


class GRU(_Recurrent):
    """The gated recurrent unit, used as `RNN` is.

    The gates lie in PyTorch's order: reset, update, candidate. As there, the reset gate scales the
    candidate's recurrent term after a bias of its own, the (hidden,) `recurrent_bias`, is added.
    """

    _gates = 3

    def _new_cell(self, inputs: int, options: dict[str, Any]) -> Cell:
        cell: Any = super()._new_cell(inputs, options)
        cell.recurrent_bias = new_variable(0, (self._hidden,), options["dtype"])
        return cell

    def _step(self, cell: Any, state: State, fed: Tensor, recurrent: Tensor) -> State:
        new, old = _split(fed, 3), _split(recurrent, 3)
        reset, keep = expit(new[0] + old[0]), expit(new[1] + old[1])
        candidate = ops.tanh(new[2] + reset * (old[2] + cell.recurrent_bias))
        return (candidate + keep * (state[0] - candidate),)
