"""Update rules that use gradients alone."""

__all__: list[str] = []
