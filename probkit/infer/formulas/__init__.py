"""Regression models stated by formulas."""

from probkit.infer.formulas.model import regression

__all__ = ["regression"]
