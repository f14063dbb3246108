"""Names that a package offers without importing their modules until they are used."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def on_first_use(
    package: str, offers: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `offers` has the names, by submodule.

    A submodule that has its own name is offered itself.
    """
    homes = {name: home for home, own in offers.items() for name in own}
    names = vars(sys.modules[package])

    def fetch(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        names[name] = module if name == homes[name] else getattr(module, name)
        return names[name]

    return fetch, lambda: sorted({*names, *homes})
