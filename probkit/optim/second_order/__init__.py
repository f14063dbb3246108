"""Update rules that use curvature."""

__all__: list[str] = []
