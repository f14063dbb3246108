"""How the levels of a factor become columns of a design."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from probkit.infer.data.levels import find_levels
from probkit.infer.formulas.operations import formulaic
from probkit.infer.messages import suggestion


@dataclass(frozen=True)
class Coding:
    """Named columns made from a factor.

    `table` is a matrix with a row for each level. Or it is a vector, of the levels to indicate or
    of the factor's own columns of numbers to take.
    """

    names: list[str]
    table: np.ndarray


class Treatment:
    """Contrasts of each level with a baseline, by default the first."""

    def __init__(self, base: Any = None, *, reference: Any = None) -> None:
        self.base = reference if base is None else base


class _Contrasts:
    """The `contr` of a formula. All but the commonest are formulaic's, which is slow to import."""

    treatment = Treatment

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(formulaic().ContrastsRegistry, name)


CONTR = _Contrasts()
NAMED = {name: name.lower() for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")}


@dataclass
class Categories:
    """The arguments of `C(...)` after the first."""

    contrasts: Any = None
    _: KW_ONLY
    levels: Sequence[Any] | None = None
    spans_intercept: bool = True

    def coding(self, name: str, levels: Sequence[Any], labels: list[str], reduced: bool) -> Coding:
        """The columns of the factor `name`. They are `reduced` if other terms give their sum."""
        contrasts = Treatment if self.contrasts is None else self.contrasts
        contrasts = contrasts() if isinstance(contrasts, type) else contrasts
        if isinstance(contrasts, Treatment):
            base = 0 if contrasts.base is None else find_levels([contrasts.base], levels)[0]
            if base is None:
                hint = suggestion(contrasts.base, levels)
                raise ValueError(f"the baseline of {name!r} is none of its levels; {hint}")
            shown = [j for j in range(len(levels)) if j != base or not reduced]
            names = [f"{name}[{'T.' * reduced}{labels[j]}]" for j in shown]
            return Coding(names, np.array(shown, np.int64))
        if reduced and len(levels) == 1:
            return Coding([], np.zeros(0, np.int64))
        if not hasattr(contrasts, "get_coding_matrix"):
            if not isinstance(contrasts, Mapping) and np.ndim(contrasts) != 2:
                raise ValueError(
                    f"the second argument of {name!r} must be contrasts, such as contr.sum or a "
                    "matrix; write levels=[...] for an order, or contr.treatment(x) for a baseline"
                )
            contrasts = CONTR.custom(contrasts)
        form, label = contrasts.get_factor_format(levels, reduced), dict(zip(levels, labels))
        matrix = contrasts.get_coding_matrix(list(levels), reduced)
        own = isinstance(contrasts, CONTR.custom)  # Its columns are numbered, and are no levels.
        fields = contrasts.get_coding_column_names(list(levels), reduced)
        names = [form.format(name=name, field=x if own else label.get(x, x)) for x in fields]
        return Coding(names, matrix.to_numpy(float))


def hashed(levels: int, contrasts: Any = None, *, spans_intercept: bool = False) -> Any:
    """The number of levels that `hashed(x, ...)` asks for, and their `Categories`."""
    return levels, Categories(contrasts, levels=range(levels), spans_intercept=spans_intercept)
