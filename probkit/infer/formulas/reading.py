"""Reading the Python of a formula into a tree, while running it on the fitted table.

What does not vary by row becomes a constant: `x.mean()`, say, and all that a transform learns.
"""

from __future__ import annotations

import ast
import copy
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import ismodule
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from probkit.infer.data.reading import Column
from probkit.infer.formulas import contrasts, nodes
from probkit.infer.formulas.contrasts import Categories
from probkit.infer.formulas.expressions import Expression, name_of
from probkit.infer.formulas.nodes import Apply, Frozen, Node, Read, Value
from probkit.infer.formulas.operations import CASTS, OPERATIONS, kind_of, pandas
from probkit.infer.formulas.transforms import GROUP_STATISTICS, TRANSFORMS, group_statistic
from probkit.infer.messages import counted

# fmt: off
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Not: "invert", ast.BitAnd: "and_", ast.And: "and_", ast.BitOr: "or_", ast.Or: "or_",
    ast.BitXor: "xor", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt",
    ast.GtE: "ge", ast.In: ".isin",
}
# fmt: on
# What arithmetic on booleans is where only true or false will do, and always was in version 1.
_LOGICAL = dict.fromkeys(["add", ".add", "np.add"], "or_") | {"mul": "and_", "neg": "invert"}


class Known(NamedTuple):
    """A node and its value on the fitted table. `categories` is what `C(...)` said of it."""

    node: Node
    value: Value
    categories: Categories | None = None


def _constant(data: Any) -> Known:
    return Known(Frozen(data), Value(data))


@dataclass(frozen=True)
class _Code:
    """Syntax that has no node of its own, such as a lambda, as a function of the names in it."""

    source: str
    modules: Mapping[str, str]  # By name, since modules do not pickle.

    def __call__(self, /, **names: Any) -> Any:
        modules = {key: importlib.import_module(name) for key, name in self.modules.items()}
        return eval(self.source, names | modules)


def _collect(kind: type, *items: Any) -> Any:
    return kind(items)


def _stateful(function: Any, state: dict[str, Any], *args: Any, **options: Any) -> Any:
    return function(*args, _state=state, **options)


def _operation(name: str, *args: Any, **options: Any) -> Any:
    return OPERATIONS[name].function(*args, **options)


class Reader:
    """Reads one expression. A `flag` has to be true or false.

    If the table is only a sample, the `Statistics` of the `whole` give what is learnt from it.
    """

    def __init__(
        self, expression: Expression, whole: Any = None, version1: bool = False, flag: bool = False
    ) -> None:
        self._expression, self._columns = expression, expression.reads
        self._whole, self._version1, self._flag = whole, version1, flag

    def read(self, columns: Mapping[str, Column], length: int, categorical: bool = False) -> Known:
        """The expression's tree and value on these columns, whose text may be `categorical`."""
        self._data, self._length, self._categorical = columns, length, categorical
        known = self._read(self._expression.syntax)
        if self._flag and _is_arithmetic(known.node) and (logic := self._as_logic(known.node)):
            return known._replace(node=logic, value=nodes.evaluate(logic, columns, length))
        return known

    def _as_logic(self, node: Node) -> Node | None:
        """Sums, products and negations of booleans as OR, AND and NOT. None for anything else."""
        if _is_arithmetic(node):
            parts = tuple(filter(None, map(self._as_logic, node.args)))
            whole = len(parts) == len(node.args)
            return Apply(_LOGICAL[str(node.function)], parts, {}) if whole else None
        data = nodes.evaluate(node, self._data, self._length).data
        return node if kind_of(data.values if isinstance(data, Column) else data) == "b" else None

    def _read(self, syntax: ast.AST) -> Known:
        if syntax in self._columns:
            node = Read(self._columns[syntax])
            given = Known(node, nodes.evaluate(node, self._data, self._length))
            needs_levels = self._categorical and is_text(given.value.data)
            return self._with_levels(given) if needs_levels else given
        read, operate = self._read, self._operate
        match syntax:
            case ast.Constant(value=value):
                return _constant(value)
            case ast.Name(id=name):
                return self._given(self._expression.outside(name, called=False))
            case ast.UnaryOp(op=op, operand=x):
                return operate(_OPERATORS[type(op)], [read(x)])
            case ast.BinOp(left=a, op=op, right=b) if type(op) in _OPERATORS:
                return operate(_OPERATORS[type(op)], [read(a), read(b)])
            case ast.Compare() | ast.BoolOp() | ast.IfExp() if known := self._logic(syntax):
                return known
            case ast.List(elts=items) | ast.Tuple(elts=items) if not _starred(syntax):
                kind = list if isinstance(syntax, ast.List) else tuple
                return self._apply(_collect, [_constant(kind), *map(read, items)])
            case ast.Slice(lower=low, upper=high, step=step):
                ends = [_constant(None) if x is None else read(x) for x in (low, high, step)]
                return self._apply(slice, ends)
            case ast.Subscript(value=x, slice=index):
                return self._apply(operator.getitem, [read(x), read(index)])
            case ast.Attribute():
                owner, name = self._member(syntax, "@")
                return (
                    operate(name, [owner]) if name in OPERATIONS else self._attribute(owner, name)
                )
            case ast.Call() if not _starred(syntax):
                return self._call(syntax)
        return self._python(syntax)

    def _logic(self, syntax: ast.AST) -> Known | None:
        """Comparisons, `and`, `or` and `if`, row by row. Among constants they are Python's own."""
        read, operate = self._read, self._operate
        per_row = lambda x: isinstance(read(x).node, Read | Apply)
        match syntax:
            case ast.Compare(left=a, ops=[ast.In() | ast.NotIn() as op], comparators=[b]):
                if per_row(a):
                    inside = operate(".isin", [read(a), read(b)])
                    return inside if isinstance(op, ast.In) else operate("invert", [inside])
            case ast.Compare(ops=ops) if all(type(op) in _OPERATORS for op in ops):
                sides = [read(x) for x in (syntax.left, *syntax.comparators)]
                tests = [
                    operate(_OPERATORS[type(op)], sides[i : i + 2]) for i, op in enumerate(ops)
                ]
                return functools.reduce(lambda a, b: operate("and_", [a, b]), tests)
            case ast.BoolOp(op=op, values=values) if per_row(values[0]):
                both = lambda a, b: operate(_OPERATORS[type(op)], [a, b])
                return functools.reduce(both, map(read, values))
            case ast.IfExp(test=test, body=a, orelse=b):
                if per_row(test):
                    return operate("np.where", [read(test), read(a), read(b)])
                return read(a if read(test).value.data else b)
        return None

    def _member(self, syntax: ast.Attribute, mark: str) -> tuple[Known, str]:
        """The owner of an attribute, and its name as the operations have it: `.str.lower`, say."""
        owner, path = syntax.value, syntax.attr
        accessor = isinstance(owner, ast.Attribute) and owner.attr in ("dt", "str")
        if accessor and owner not in self._columns:
            owner, path = owner.value, f"{owner.attr}.{path}"  # type: ignore[attr-defined]
        known = self._read(owner)
        array = isinstance(known.value.data, Column | np.ndarray) or _is_series(known.value.data)
        return known, (mark if array and not isinstance(known.node, Frozen) else " ") + path

    def _attribute(self, owner: Known, name: str) -> Known:
        if name == "@cat" and isinstance(owner.node, Apply) and owner.node.function == "cast":
            owner = self._with_levels(owner)
        return self._apply(operator.attrgetter(name[1:]), [owner])

    def _with_levels(self, known: Known) -> Known:
        """A column as categories, which are those of the fitted rows in any others."""
        if np.ndim(values := known.value.plain) != 1:
            return known
        if self._whole and not isinstance(known.node, Frozen):  # A sample may lack some.
            values = self._whole.distinct(known.node)
        levels = pandas().Series(values).astype("category").cat.categories
        return self._operate("categories", [known, _constant(levels.tolist())])

    def _call(self, syntax: ast.Call) -> Known:
        args = [self._read(arg) for arg in syntax.args]
        options = {str(x.arg): self._read(x.value) for x in syntax.keywords}
        match syntax.func:
            case ast.Name(id=name):
                callee = _constant(self._expression.outside(name, called=True))
            case ast.Attribute(ast.Call(ast.Attribute(x, "groupby"), [g], []), "transform") if (
                len(args) == 1
                and str(args[0].value.data) in GROUP_STATISTICS
                and not options
                and not isinstance(g, ast.List)
            ):
                return self._transform("groupby", [self._read(g), self._read(x), *args], {})
            case ast.Attribute():
                owner, name = self._member(syntax.func, ".")
                name = "lag" if name == ".shift" else name
                if name == ".astype" and len(args) == 1 and (kind := _cast(args[0].value.data)):
                    return self._operate("cast", [owner, _constant(kind)])
                if name == ".map" and self._version1 and kind_of(owner.value.plain) == "O":
                    return self._map_levels(owner, args, options)
                if name in OPERATIONS and not (options and name in (".add", ".sub", ".mul")):
                    return self._operate(name, [owner, *args], options)
                callee = self._attribute(owner, name)
            case _:
                callee = self._read(syntax.func)
        return self._invoke(callee, args, options)

    def _map_levels(self, owner: Known, args: list[Known], options: dict[str, Known]) -> Known:
        """In version 1, levels that were mapped one to one stayed levels, even as numbers."""
        mapped = self._operate(".map", [owner, *args], options)
        mapping = [*args, *options.values()][0].value.plain
        kind = owner.value.plain.astype("category").map(mapping, na_action="ignore").dtype
        if kind != "category":
            return mapped
        return self._operate("categories", [mapped, _constant(kind.categories.tolist())])

    def _invoke(self, callee: Known, args: list[Known], options: dict[str, Known]) -> Known:
        function = callee.value.data
        if isinstance(function, np.ufunc) and len(args) > function.nin:  # NumPy would write there.
            cure = "; for another base, divide by its log" if function is np.log else ""
            raise ValueError(f"{function.__name__} takes {counted(function.nin, 'argument')}{cure}")
        name = name_of(function) if args else None
        settings = {key: x.value.plain for key, x in options.items()}
        if name == "I":
            return self._operate("pos", args) if args[1:] else args[0]
        if name in ("C", "factor"):
            said = Categories(*[x.value.plain for x in args[1:]], **settings)
            return args[0]._replace(categories=said)
        if name == "hashed":
            count, said = contrasts.hashed(*[x.value.plain for x in args[1:]], **settings)
            return self._operate(name, [args[0], _constant(count)])._replace(categories=said)
        if name in TRANSFORMS:
            return self._transform(name, args, settings)
        if name in OPERATIONS and (name != "np.where" or len(args) == 3):
            return self._operate(name, args, options)
        if args and function is pandas().get_dummies:
            args = [self._with_levels(args[0]), *args[1:]]
        if getattr(function, "__is_stateful_transform__", False):  # Written for formulaic.
            return self._apply(functools.partial(_stateful, function, {}), args, options)
        return self._apply(operator.call, [callee, *args], options)

    def _transform(self, name: str, args: list[Known], settings: Mapping[str, Any]) -> Known:
        learn: Any = TRANSFORMS.get(name, group_statistic)
        if self._whole and not isinstance(args[0].node, Frozen):
            learn = functools.partial(self._whole.transform, name, args[0].node)
        name, rest, options = learn(*[x.value.plain for x in args], **settings)
        fixed = {key: _constant(x) for key, x in options.items()}
        return self._operate(name, [args[0], *map(_constant, rest)], fixed)

    def _operate(
        self, name: str, args: Sequence[Known], options: Mapping[str, Known] | None = None
    ) -> Known:
        options, per_row = dict(options or {}), [*args, *(options or {}).values()]
        if self._version1 and all(kind_of(x.value.plain) == "b" for x in args):
            name = _LOGICAL.get(name, name)
        if OPERATIONS[name].settings:
            per_row, args = per_row[:1], [args[0], *[_constant(x.value.plain) for x in args[1:]]]
            options = {key: _constant(x.value.plain) for key, x in options.items()}
        if any(isinstance(x.node, Frozen) and not nodes.is_single(x.node.value) for x in per_row):
            # An array of the caller's lines up with the fitted rows, and perhaps with no others.
            return self._apply(functools.partial(_operation, name), args, options)
        return self._apply(name, args, options)

    def _apply(
        self,
        function: str | Callable[..., Any],
        args: Sequence[Known],
        options: Mapping[str, Known] | None = None,
    ) -> Known:
        options = options or {}
        values = {key: x.value for key, x in options.items()}
        value = nodes.call(function, [x.value for x in args], values, self._length)
        fixed = all(isinstance(x.node, Frozen) for x in (*args, *options.values()))
        is_lambda = isinstance(function, _Code) and callable(value.data)  # It would not pickle.
        if self._whole and not fixed and function is not _collect and self._summarises(value.data):
            given = [x.node for x in args], {key: x.node for key, x in options.items()}
            return self._given(self._whole.statistic(function, *given, value.data))
        if value.gaps is not None and self._summarises(value.data) and _has_nan(value.data):
            raise ValueError("missing values make one of its statistics NaN")
        if nodes.is_single(value.data) or (fixed and not is_lambda):
            return self._given(value.data)
        node = Apply(function, tuple(x.node for x in args), {k: x.node for k, x in options.items()})
        return Known(node, value)

    def _summarises(self, data: Any) -> bool:
        """Whether a value that was made from rows has lost them. A method still has its owner's."""
        shape = None if isinstance(data, type) else getattr(data, "shape", None)
        rows = (len(data),) if isinstance(data, list | set) else shape
        return nodes.is_single(data) or (bool(rows) and rows[0] != self._length)  # type: ignore[index]

    def _given(self, data: Any) -> Known:
        """A constant, safe from later edits. One that has the table's index goes by position."""
        if hasattr(type(data), "iloc") and self._expression.table.has_index(data.index):
            data = data.reset_index(drop=True)
        return _constant(
            copy.copy(data) if isinstance(data, list | dict | set | np.ndarray) else data
        )

    def _python(self, syntax: ast.AST) -> Known:
        called = {x.func for x in ast.walk(syntax) if isinstance(x, ast.Call)}
        names = {}
        for x in (x for x in ast.walk(syntax) if isinstance(x, ast.Name)):
            if x in self._columns:
                names[x.id] = self._read(x)
            elif (found := self._expression.borrowed(x.id, x in called)) is not NotImplemented:
                names.setdefault(x.id, self._given(found))
        modules = {k: x.value.data.__name__ for k, x in names.items() if ismodule(x.value.data)}
        others = {key: x for key, x in names.items() if key not in modules}
        return self._apply(_Code(ast.unparse(syntax), modules), [], others)


def is_text(column: Column) -> bool:
    """Whether Python gets a column's labels as they are, and not as categories or times."""
    return column.levels is not None and not column.declared and column.times is None


def _is_arithmetic(node: Node) -> TypeGuard[Apply]:
    return isinstance(node, Apply) and isinstance(node.function, str) and node.function in _LOGICAL


def _starred(syntax: ast.AST) -> bool:
    parts = list(ast.iter_child_nodes(syntax))
    return any(isinstance(x, ast.Starred) or getattr(x, "arg", "") is None for x in parts)


def _has_nan(data: Any) -> bool:
    return isinstance(data, float | np.ndarray) and bool(np.any(data != data))


def _is_series(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("pandas"), "Series", ()))


def _cast(kind: Any) -> str | None:
    return next((name for name, cls in CASTS.items() if kind is cls or kind == name), None)
