"""Trees: nested tuples, lists, dicts, named tuples and registered classes. `None` has no leaves."""

from collections.abc import Callable, Iterable
from typing import Any

import optree

Structure = optree.PyTreeSpec
IsLeaf = Callable[[Any], bool] | None
_NAMESPACE = "probkit"


def flatten(tree: Any, *, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """A tree's leaves, and the structure whose `unflatten` rebuilds it.

    A subtree for which `is_leaf` holds is kept whole.
    """
    return optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)


def flatten_with_orders(tree: Any) -> tuple[list[Any], Structure, tuple[Any, ...]]:
    """`flatten`, and the order of each dict's keys, which comparing structures ignores."""
    orders = []

    def note(node: Any) -> bool:
        if isinstance(node, dict):
            orders.append(tuple(node))
        return False

    return *flatten(tree, is_leaf=note), tuple(orders)


def statics(structure: Structure) -> list[Any]:
    """What a tree carries beside its leaves: dicts' keys, other classes, and their static parts."""
    found: list[Any] = []

    def note(kind: type, static: Any, _: Any) -> None:
        if kind is not tuple and kind is not list:
            found.extend([kind, static])

    structure.walk(range(structure.num_leaves), note)
    return found


def leaves(tree: Any) -> list[Any]:
    """A tree's leaves, with dicts in the order of their keys."""
    return flatten(tree)[0]


def map(function: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree like `tree`, of `function` applied to matching leaves."""
    return optree.tree_map(function, tree, *rest, is_leaf=is_leaf, namespace=_NAMESPACE)


def paths(structure: Structure) -> list[str]:
    """How to reach each leaf, such as `[0]['scale']`, for messages."""
    return ["".join(f"[{key!r}]" for key in path) for path in structure.paths()]


def is_plain(structure: Structure) -> bool:
    """Whether it holds no registered class, so that its `repr` says all there is to say."""
    plain = structure.kind != optree.PyTreeKind.CUSTOM
    return plain and all([is_plain(child) for child in structure.children()])


def broadcast_prefix(prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` (`None` included) that stands above it."""
    values, structure = optree.tree_flatten(prefix, none_is_leaf=True, namespace=_NAMESPACE)
    subtrees = structure.flatten_up_to(tree)
    return [value for value, subtree in zip(values, subtrees) for _ in leaves(subtree)]


def register(
    cls: type,
    split: Callable[[Any], tuple[Iterable[Any], Any]],
    rebuild: Callable[[Any, Any], Any],
) -> None:
    """Make `cls` a tree: `split(x)` gives `(children, static)`; `rebuild(static, children)`, x."""
    optree.register_pytree_node(cls, split, rebuild, namespace=_NAMESPACE)  # type: ignore[arg-type]
