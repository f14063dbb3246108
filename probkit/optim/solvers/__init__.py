"""Minimisers that run to convergence."""

__all__: list[str] = []
