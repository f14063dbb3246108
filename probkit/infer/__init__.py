"""Models, and the ways to learn their unknowns from data."""

from probkit.infer.messages import FitWarning
from probkit.infer.model import Model

__all__ = ["Model", "FitWarning"]
