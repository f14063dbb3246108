"""The Python of a formula before it runs: its syntax, and what each of its names stands for."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from probkit.infer.data.tables import Table
from probkit.infer.formulas import contrasts
from probkit.infer.formulas.operations import OPERATIONS, SECONDS, UFUNCS
from probkit.infer.formulas.transforms import TRANSFORMS
from probkit.infer.messages import warn

_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_ALIAS = re.compile(r"_quoted_([0-9a-f]*)_")
# fmt: off
# These functions hide the caller's of the same name, and the caller's hide the later ones.
_RESERVED = {
    "C", "I", "Q", "lag", "hashed", "center", "scale", "standardize", "bs", "cr", "cs", "cc",
    "poly", "log", "log2", "log10", "exp", "exp2", "exp10",
}
# fmt: on
_OFFERED = {"factor", "ns", *SECONDS, *UFUNCS}
_SPELLINGS = {
    "cbind": "make the successes the response, and give family='binomial' and trials=",
    "Surv": "make the time the response, and give event=",
    "offset": "add an offset on its own, as in y ~ x + offset(z)",
    "relevel": "write C(g, contr.treatment('level'))",
    "ordered": "write C(g, contr.poly)",
    "ifelse": "write np.where(test, a, b)",
    "pmax": "write np.maximum(a, b)",
    "pmin": "write np.minimum(a, b)",
    "interaction": "write a:b",
    "c": "write a list, such as [1, 2]",
    "s": "add a smooth on its own, as in y ~ s(x) or y ~ g + s(x, by=g)",
    "te": "add a smooth on its own, as in y ~ te(x, z)",
    "strata": "give strata= to the regression",
    "ln": "write log",
    "mean": "write x.mean()",
    "median": "write x.median()",
    "sd": "write x.std()",
    "cut": "import pandas as pd, and write pd.cut(x, bins)",
}


def _parse(code: str) -> ast.expr:
    """The syntax of an expression, in which a name in backticks is an identifier that spells it."""
    alias = lambda found: found[1] or f" _quoted_{found[2].encode().hex()}_ "
    try:
        return ast.parse(f"({_QUOTED.sub(alias, code)}\n)", mode="eval").body
    except SyntaxError as error:
        hint = "; write C(...) for as.factor(...), ~ for !, and `a b` for a name with spaces"
        raise ValueError(f"cannot read {code!r} as Python ({error.msg}){hint}") from None


def _unquoted(name: str, quote: str = "") -> str:
    return _ALIAS.sub(lambda found: quote + bytes.fromhex(found[1]).decode() + quote, name)


def normalised(code: str) -> str:
    """Python in a standard spelling, by which terms are compared and named."""
    return _unquoted(ast.unparse(_parse(code)), "`")


@dataclass(frozen=True)
class _Function:
    """One of the formula language's own, which can also be called from a lambda."""

    name: str

    def __call__(self, x: Any, *args: Any, **options: Any) -> Any:
        name = self.name
        if name == "I":
            return x
        if name in TRANSFORMS:
            name, args, options = TRANSFORMS[name](x, *args, **options)
        return OPERATIONS[name].function(x, *args, **options)


class Expression:
    """Some Python. `columns` are those that it names, and `wrapped` those inside `C`.

    `reads` has the column that each piece of its `syntax` stands for, if any.
    """

    def __init__(self, code: str, table: Table, scope: Mapping[str, Any]) -> None:
        self.syntax, self.table, self._scope = _parse(code), table, scope
        self.reads: dict[ast.AST, str] = {}
        self._find_columns(self.syntax, frozenset())
        if any(map(_compares_logic, ast.walk(self.syntax))):
            warn(
                f"in {code!r}, & and | bind tighter than a comparison, unlike R's; write `and` or "
                "`or`, or put each comparison in parentheses"
            )
        self.columns = list(dict.fromkeys(self.reads.values()))
        calls = [x for x in ast.walk(self.syntax) if isinstance(x, ast.Call) and x.args]
        inner = [c.args[0] for c in calls if getattr(c.func, "id", "") in ("C", "factor", "hashed")]
        self.wrapped = {self.reads[x] for c in inner for x in ast.walk(c) if x in self.reads}

    def _find_columns(self, syntax: ast.AST, bound: frozenset[str]) -> None:
        table, children = self.table, list(ast.iter_child_nodes(syntax))
        match syntax:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                self.reads[syntax] = name
                return
            case ast.Attribute() if (dotted := ast.unparse(syntax)) in table.names:
                self.reads[syntax] = dotted
                return
            case ast.Call(func=ast.Name(id=name)) if name not in bound:
                self.outside(name, called=True)
                children.remove(syntax.func)
            case ast.Name(id=name) if name not in bound:
                named = _unquoted(name)
                if named in table.names or self.outside(name, called=False) is NotImplemented:
                    self.reads[syntax] = named
            case (
                ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp()
            ):
                inside = list(ast.walk(syntax))
                bound |= {x.arg for x in inside if isinstance(x, ast.arg)}
                bound |= {
                    x.id for x in inside if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
                }
        for child in children:
            self._find_columns(child, bound)

    def outside(self, name: str, called: bool) -> Any:
        """What a name that is no column stands for, or else NotImplemented."""
        own = self._scope.get(name := _unquoted(name), NotImplemented)
        if name in ("np", "contr"):
            return np if name == "np" else contrasts.CONTR
        reserved = name in _RESERVED or name in contrasts.NAMED
        if own is not NotImplemented and callable(own) == called and not (called and reserved):
            return own
        if name in contrasts.NAMED:
            return getattr(contrasts.CONTR, contrasts.NAMED[name])
        if reserved or (called and name in _OFFERED and not hasattr(builtins, name)):
            return UFUNCS.get(name) or _Function(name)
        found = getattr(builtins, name, own) if own is NotImplemented or called else own
        if called and not callable(found):
            cure = f"; {_SPELLINGS[name]}" if name in _SPELLINGS else ""
            raise ValueError(f"the formula calls {name!r}, which is no known function{cure}")
        return found

    def borrowed(self, name: str, called: bool) -> Any:
        """As `outside`, inside syntax that Python itself runs, which finds its own built-ins."""
        if name not in self._scope and hasattr(builtins, name):
            return NotImplemented
        return self.outside(name, called and name in _RESERVED | _OFFERED)


def _compares_logic(syntax: ast.AST) -> bool:
    """Whether it is like `a == 1 & b`, which Python reads as `a == (1 & b)`."""
    sides = [syntax.left, *syntax.comparators] if isinstance(syntax, ast.Compare) else []
    return any(isinstance(getattr(x, "op", None), ast.BitAnd | ast.BitOr) for x in sides)


def name_of(function: Any) -> str | None:
    """The name under which a function is among the operations or transforms, if it is."""
    if isinstance(function, _Function):
        return function.name
    name = getattr(function, "__name__", "")
    homes = {"": builtins, "np.": np, "pd.": sys.modules.get("pandas")}
    known = [
        p + name for p, home in homes.items() if getattr(home, "__dict__", {}).get(name) is function
    ]
    return next((full for full in known if full in OPERATIONS or full in TRANSFORMS), None)
