"""What a function's bytecode says about the names that it reads."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator, Mapping, Set
from types import CodeType
from typing import Any

# ["load", "a", "b"] and ["store", "a", "b"] for `a.b`; ["attribute", "b"] of any other value;
# ["jump", n] to ["label", n]; or another instruction and its argument. A string loads as "<str>".
Step = list[Any]
_OF_LAYOUT = ("shape", "ndim", "size", "dtype")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_COMPARING = ("COMPARE_OP", "CONTAINS_OP")
# fmt: off
# With these, code can read attributes that it does not name.
REFLECTION = {
    "__dict__", "__getattribute__", "attrgetter", "methodcaller", "asdict", "astuple", "getmembers",
}
# fmt: on
_BY_NAME = {"getattr", "hasattr"}
_UPDATES = ("append", "appendleft", "extend", "insert", "add", "update", "clear")


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, and the code of the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def texts(code: CodeType) -> set[str]:
    """Its literal strings, any of which may name an attribute."""
    constants = [c for inner in nested(code) for c in inner.co_consts]
    constants += [c for group in constants if type(group) is tuple for c in group]
    return {c for c in constants if type(c) is str}


def names(code: CodeType) -> set[str]:
    """The globals and attributes that it mentions, but for attributes that it only sets."""
    found: set[str] = set()
    for inner in nested(code):
        if _has(inner, "STORE_ATTR"):
            ops = [op for op in _instructions(inner) if op.opname != "STORE_ATTR"]
            found.update(op.argval for op in ops if op.opcode in dis.hasname)
        else:
            found.update(inner.co_names)
    return found


def _has(code: CodeType, opname: str) -> bool:
    """Whether it has such an instruction, which is much quicker to tell than to disassemble it."""
    return dis.opmap[opname] in code.co_code[::2]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]


def _loaded(op: dis.Instruction) -> tuple[Any, ...]:
    """The names whose values an instruction pushes, in order."""
    if "LOAD" not in op.opname or op.opname in ("LOAD_CONST", "LOAD_CLOSURE"):
        return ()
    loaded = op.argval if type(op.argval) is tuple else (op.argval,)
    return loaded[1:] if op.opname.startswith("STORE") else loaded


def _globals_among(code: CodeType, wanted: Set[str]) -> set[str]:
    """Those of these names that it reads as globals or built-ins, and not as attributes."""
    users = [inner for inner in nested(code) if not wanted.isdisjoint(inner.co_names)]
    ops = [op for inner in users for op in _instructions(inner) if op.opname == "LOAD_GLOBAL"]
    return {op.argval for op in ops if op.argval in wanted}


def reads(code: CodeType, scope: Mapping[str, Any]) -> tuple[set[str], set[str]]:
    """The names that it may look up among these globals, and those that it would find missing."""
    found, built_in = names(code), _globals_among(code, {"globals", "eval"} - scope.keys())
    found |= {name for name in scope if not name.startswith("_")} if built_in else set()
    by_text = texts(code) - scope.keys() if "globals" in built_in else set()
    return found, _globals_among(code, found - scope.keys()) | by_text


def relative_imports(code: CodeType, package: str) -> Iterator[str]:
    """The modules that it imports from by dots, as a function of this package."""
    for inner in nested(code):
        ops = _instructions(inner) if _has(inner, "IMPORT_NAME") else []
        for level, op in zip(ops, ops[2:]):
            if op.opname == "IMPORT_NAME" and level.argval:
                yield f"{package.rsplit('.', level.argval - 1)[0]}.{op.argval}".rstrip(".")


def reflects(code: CodeType, scope: Mapping[str, Any]) -> bool:
    """Whether, with these globals, it can read attributes that it does not name."""
    if names(code) & REFLECTION or _globals_among(code, {"vars", "globals", "eval"} - scope.keys()):
        return True
    for inner in nested(code):
        steps = [] if _BY_NAME.isdisjoint(inner.co_names) else _steps(inner)
        for i in [i for i, step in enumerate(steps) if _BY_NAME.intersection(step)]:
            match steps[i + 1 : i + 5]:
                case [["load", *_], ["load", "<str>"], ["CALL", 2], *_]:
                    pass
                case [["load", *_], ["load", "<str>"], ["load", *_], ["CALL", 3]]:  # A default.
                    pass
                case _:
                    return True
    return any(_has(inner, "MATCH_CLASS") for inner in nested(code))


def compared(code: CodeType) -> set[str]:
    """The names whose values it compares whole, as in `settings == DEFAULTS`."""
    found: set[str] = set()
    for inner in nested(code):
        ops = _instructions(inner) if any(_has(inner, name) for name in _COMPARING) else []
        for i, op in enumerate(ops):
            for above, name in enumerate(reversed(_loaded(op))):
                if (taker := _consumer(ops, i + 1, above)) and taker.opname in _COMPARING:
                    found.add(name)
    return found


def consumers(code: CodeType, outer: Set[str], local: Set[str]) -> Iterator[dis.Positions | None]:
    """For each load of an array by one of these names, the operation that is handed it.

    That is None unless it is plain from the code, and runs at most once in a call. A look at the
    array's shape is no use of it, and its transpose counts as itself.
    """
    ops = _instructions(code)
    jumps = [op for op in ops if op.opcode in dis.hasjrel]
    cells = code.co_cellvars + code.co_freevars
    for i, op in enumerate(ops):
        loaded, is_local = _loaded(op), "FAST" in op.opname
        for above, name in enumerate(reversed(loaded)):
            if name not in (local if is_local else outer | local) or (is_local and name in cells):
                continue
            if not above and _only_measures(ops, i):
                continue
            looped = any(jump.argval <= op.offset <= jump.offset for jump in jumps)
            transposed = not above and _loaded(ops[i + 1]) == ("T",)
            taker = None if looped else _consumer(ops, i + 1 + transposed, above)
            place = taker.positions if taker else None
            yield place if place and place.col_offset is not None else None


def _only_measures(ops: list[dis.Instruction], i: int) -> bool:
    following = ops[i + 1]
    if following.opname in _ATTRIBUTE:
        return following.argval in _OF_LAYOUT
    while ops[i].opname in _ATTRIBUTE:
        i -= 1
    is_call = following.opname in ("PRECALL", "CALL") and following.arg == 1
    return is_call and ops[i - 1].opname == "LOAD_GLOBAL" and ops[i - 1].argval == "len"


def _consumer(ops: list[dis.Instruction], start: int, above: int) -> dis.Instruction | None:
    """Which one from `start` on takes the value that has `above` others over it on the stack."""
    for op in map(ops.__getitem__, range(start, len(ops))):
        unclear = op.opcode in dis.hasjrel or op.opname in ("COPY", "SWAP") or "STORE" in op.opname
        if unclear or (not above and op.opname in _ATTRIBUTE):
            return None
        above += dis.stack_effect(op.opcode, op.arg)
        if above <= 0:
            return op
    return None


def only_written(codes: Iterable[CodeType]) -> set[str]:
    """The names whose earlier values have no say in anything else: counts, logs and temporaries.

    A use in any form that is not known here counts as reading.
    """
    mentioned: set[str] = set()
    read: set[str] = set()
    for code in codes:
        read |= texts(code)  # They may be given to getattr.
        for inner in nested(code):
            mentioned.update(inner.co_names, inner.co_freevars)
            read |= _read(_without_updates(_steps(inner)))
    return mentioned - read


def _steps(code: CodeType) -> list[Step]:
    """Its instructions, alike in each version of Python, with a chain of attributes as one."""
    steps: list[Step] = [["start"]]
    for op in dis.get_instructions(code):
        steps += [["label", op.offset]] * op.is_jump_target
        if op.opname in _ATTRIBUTE and steps[-1][0] == "load":
            steps[-1].append(op.argval)
        elif op.opname in (*_ATTRIBUTE, "IMPORT_FROM"):
            steps.append(["attribute", op.argval])
        elif op.opname == "STORE_ATTR" and steps[-1][0] == "load":
            steps[-1] = ["store", *steps[-1][1:], op.argval]
        elif op.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            steps.append(["store", op.argval])
        elif op.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            steps.append(["load", f"<{type(op.argval).__name__}>"])
        elif loaded := _loaded(op):
            steps += [["load", name] for name in loaded]
        elif op.opname not in ("EXTENDED_ARG", "PRECALL"):
            steps.append(["jump", op.argval] if op.opcode in dis.hasjrel else [op.opname, op.arg])
    return steps


def _without_updates(steps: list[Step]) -> list[Step]:
    """The steps, less the names that are loaded only to change what they hold."""
    for i, step in enumerate(steps):
        match steps[i : i + 4]:
            case [["load", *_, _, method], *_] if method in _UPDATES:
                del step[-2]  # a.append(x)
            case [["attribute", _], ["attribute", method], *_] if method in _UPDATES:
                del step[-1]  # f().a.append(x)
            case [["load" | "attribute", *_], ["load", *_], ["STORE_SUBSCR", _], *_]:
                del step[-1]  # a[i] = x
            case [["load" | "attribute", *_], ["load", *_], ["COPY", 2], ["COPY", 2]]:
                del step[-1]  # a[i] += x
            case [["COPY", 1], ["attribute", _], *_]:
                del steps[i + 1][-1]  # a.n += x
            case [["load", *old], ["load", *_], ["BINARY_OP", _], ["store", *new]] if old == new:
                steps[i] = steps[i + 3] = ["NOP"]  # n += x
    return steps


def _read(steps: list[Step]) -> set[str]:
    """What is loaded where some path has not yet stored it."""
    found: set[str] = set()
    stored: set[tuple[str, ...]] = set()
    on_jumping: dict[int, set[tuple[str, ...]]] = {}
    for step in steps:
        match step:
            case ["store", *chain]:
                stored = stored | {(*chain,)}
            case ["jump", target]:
                on_jumping[target] = stored & on_jumping.get(target, stored)
            case ["label", target]:
                stored = stored & on_jumping.get(target, stored)
            case ["load", *chain]:
                fresh = [n for n in range(len(chain) + 1) if (*chain[:n],) in stored]
                found.update(chain[max(fresh, default=0) :])
            case ["attribute", name]:
                found.add(name)
    return found
