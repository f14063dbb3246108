"""A tall design whose columns stay apart and as they are, so that the table is not copied."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from probkit.core.linalg.tall import combine_p
from probkit.core.tensor import Tensor
from probkit.infer.data.columns import Rows
from probkit.infer.data.tall import cross_products
from probkit.infer.formulas.design import Design, mean_products, on
from probkit.infer.formulas.factors import FormulaFactor
from probkit.infer.formulas.matrices import ColumnBlock, loose_columns, refuse_infinite_columns


@dataclass
class LooseDesign(Design):
    """Its arrays are X's columns, "x[0]", "x[1]" and so on, and `rotation` turns the coordinates.

    That loses digits unless X is well conditioned, so it has no aliases.
    """

    def _keys(self, key: str) -> list[str]:
        return [f"{key}[{j}]" for j in self.kept]

    def _columns(self, key: str, held: Mapping[str, Any]) -> list[Any]:
        return [held[name] for name in self._keys(key)]

    def projected(self, arrays: Mapping[str, np.ndarray], values: np.ndarray) -> np.ndarray:
        sums = cross_products(self._columns("x", arrays), values[None])[:, 0]
        return sums @ self.rotation / len(values)

    def times(self, key: str, held: Mapping[str, Tensor], beta: Tensor, skip: int = 0) -> Tensor:
        return combine_p(beta, on(self.rotation[:, skip:], beta), *self._columns(key, held))

    def arrays(
        self, key: str, values: Mapping[FormulaFactor, np.ndarray], length: int, rows: Rows
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        columns = loose_columns(self.blocks, values, length)
        refuse_infinite_columns(self.blocks, columns, rows)
        return dict(zip(self._keys(key), columns)), np.zeros((length, 0))

    @classmethod
    def learn(
        cls,
        key: str,
        blocks: list[ColumnBlock],
        values: Mapping[FormulaFactor, np.ndarray],
        length: int,
        rows: Rows,
    ) -> tuple[Design, dict[str, np.ndarray]] | None:
        """As `from_table`, if the columns are well conditioned."""
        columns = loose_columns(blocks, values, length)
        products = mean_products(blocks, columns, length, rows)
        design = cls.well_conditioned(blocks, products, np.sqrt(products.diagonal()))
        return None if design is None else (design, dict(zip(design._keys(key), columns)))
