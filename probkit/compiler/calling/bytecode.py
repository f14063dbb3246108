"""What a function's bytecode says about the names that it reads."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterable, Iterator, Set
from types import CodeType
from typing import Any

_OF_LAYOUT = ("shape", "ndim", "size", "dtype")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
# A call of getattr on a chain of attributes, a literal name and perhaps a default.
_LITERAL_GETATTR = re.compile(r"getattr LOAD\w+( LOAD_ATTR)* text( LOAD\w+)? (PRE)?CALL\b")
# Loads that serve only to change what they load, as `_spelt` has them.
_UPDATES = re.compile(
    r"\w+(?=\.(?:append|appendleft|extend|insert|add|update|clear)\b)"
    r"|\w+(?= @\S* (?:STORE_SUBSCR|COPY COPY))"  # a[i] = x, and a[i] += x
    r"|(?<=COPY\.)\w+"  # a.n += x
    r"|@(\S+) (?=@\S* BINARY_OP =\1 )(@\S*) \S+ \S+"  # n += x
)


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
        if dis.opmap["STORE_ATTR"] in inner.co_code[::2]:
            ops = [op for op in _instructions(inner) if op.opname != "STORE_ATTR"]
            found.update(op.argval for op in ops if op.opcode in dis.hasname)
        else:  # Disassembling is slow.
            found.update(inner.co_names)
    return found


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]


def _loaded(op: dis.Instruction) -> tuple[Any, ...]:
    """The names whose values an instruction pushes, in order."""
    if "LOAD" not in op.opname or op.opname in ("LOAD_CONST", "LOAD_CLOSURE"):
        return ()
    loaded = op.argval if type(op.argval) is tuple else (op.argval,)
    return loaded[1:] if op.opname.startswith("STORE") else loaded


def globals_among(code: CodeType, wanted: Set[str]) -> set[str]:
    """Those of these names that it reads as globals or built-ins, and not as attributes."""
    users = [inner for inner in nested(code) if not wanted.isdisjoint(inner.co_names)]
    ops = [op for inner in users for op in _instructions(inner) if op.opname == "LOAD_GLOBAL"]
    return {op.argval for op in ops if op.argval in wanted}


def relative_imports(code: CodeType, package: str) -> Iterator[str]:
    """The modules that it imports from by dots, as a function of this package."""
    for inner in nested(code):
        ops = _instructions(inner) if dis.opmap["IMPORT_NAME"] in inner.co_code[::2] else []
        for level, op in zip(ops, ops[2:]):
            if op.opname == "IMPORT_NAME" and level.argval:
                yield f"{package.rsplit('.', level.argval - 1)[0]}.{op.argval}".rstrip(".")


def computes_attribute_names(code: CodeType) -> bool:
    """Whether it uses `getattr` with anything but a literal, or matches a class's pattern."""
    if any(dis.opmap["MATCH_CLASS"] in inner.co_code[::2] for inner in nested(code)):
        return True

    def word(op: dis.Instruction) -> str:
        if op.opname == "LOAD_CONST" and type(op.argval) is str:
            return "text"
        return "getattr" if "getattr" in _loaded(op) else op.opname

    users = [inner for inner in nested(code) if "getattr" in inner.co_names]
    words = " ".join(word(op) for inner in users for op in _instructions(inner))
    return "getattr" in _LITERAL_GETATTR.sub("", words)


def compared(code: CodeType) -> set[str]:
    """The names whose values it compares whole, as in `settings == DEFAULTS`."""
    found: set[str] = set()
    for inner in nested(code):
        if dis.opmap["COMPARE_OP"] in inner.co_code[::2]:
            ops = _instructions(inner)
            for i, op in enumerate(ops):
                if op.opname == "COMPARE_OP":
                    found.update(_loaded(ops[i - 1]))
                    found.update(_loaded(ops[i - 2]) * (ops[i - 1].opname not in _ATTRIBUTE))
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
            yield None if looped else _consumer(ops[i + 1 + transposed :], above)


def _only_measures(ops: list[dis.Instruction], i: int) -> bool:
    following = ops[i + 1]
    if following.opname in _ATTRIBUTE:
        return following.argval in _OF_LAYOUT
    while ops[i].opname in _ATTRIBUTE:
        i -= 1
    is_call = following.opname in ("PRECALL", "CALL") and following.arg == 1
    return is_call and ops[i - 1].opname == "LOAD_GLOBAL" and ops[i - 1].argval == "len"


def _consumer(ops: list[dis.Instruction], above: int) -> dis.Positions | None:
    """Which of these takes the value that has `above` others over it on the stack."""
    for op in ops:
        unclear = op.opcode in dis.hasjrel or op.opname in ("COPY", "SWAP") or "STORE" in op.opname
        if unclear or (not above and op.opname in _ATTRIBUTE):
            return None
        above += dis.stack_effect(op.opcode, op.arg)
        if above <= 0:
            return op.positions if op.positions and op.positions.col_offset is not None else None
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
            read |= _read(_UPDATES.sub(r"\2", _spelt(inner)))
    return mentioned - read


def _spelt(code: CodeType) -> str:
    """Its instructions as words: `@a.b` loads, `=a.b` stores, and `>n` jumps to `<n`."""
    words = [""]
    for op in dis.get_instructions(code):
        words += [f"<{op.offset}"] * op.is_jump_target
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            words += ["RESULT"] * words[-1].startswith(("<", ">", "="))
            words[-1] += f".{op.argval}"
        elif op.opname == "STORE_ATTR" and words[-1].startswith("@"):
            words[-1] = f"={words[-1][1:]}.{op.argval}"
        elif op.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            words.append(f"={op.argval}")
        elif op.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            words.append("@")
        elif loaded := (op.argval,) if op.opname == "IMPORT_FROM" else _loaded(op):
            words += [f"@{name}" for name in loaded]
        elif op.opname != "EXTENDED_ARG":
            words.append(f">{op.argval}" if op.opcode in dis.hasjrel else op.opname)
    return " ".join(words)


def _read(text: str) -> set[str]:
    """What is loaded where some path has not yet stored it."""
    found: set[str] = set()
    stored: set[str] = set()
    on_jumping: dict[str, set[str]] = {}
    for kind, rest in ((word[0], word[1:]) for word in text.split()):
        if kind == "=":
            stored = stored | {rest}
        elif kind == ">":
            on_jumping[rest] = stored & on_jumping.get(rest, stored)
        elif kind == "<":
            stored = stored & on_jumping.get(rest, stored)
        else:  # An operation's own name is no variable, but attributes of its result follow it.
            chain = rest.split(".")
            fresh = [n + 1 for n in range(len(chain)) if ".".join(chain[: n + 1]) in stored]
            found.update(chain[max(fresh, default=0) if kind == "@" else 1 :])
    return found
