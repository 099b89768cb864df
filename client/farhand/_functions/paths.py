"""What a piece of bytecode can read: the paths, such as `self.layers[0].scale`, that it spells.

An instruction that is not recognised ends a path, and so counts as any use of what it leads to.
A new Python can thus make the answer coarser, but not wrong.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

EVERY = "*"
"""In place of an attribute whose name is computed, as in `vars(x)` or `getattr(x, name)`."""

_BY_NAME = frozenset({"getattr", "hasattr", "setattr"})
_REFLECTING = _BY_NAME | {"vars", "dir", "asdict", "astuple"}
_NOISE = frozenset({"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"})
_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"], "global"),
    **dict.fromkeys(["LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"], "local"),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "constant"),
    **dict.fromkeys(["BINARY_SUBSCR", "STORE_SUBSCR"], "item"),
    "STORE_DEREF": "store",
    "IMPORT_NAME": "module",
    "CALL": "call",
}


class Item(NamedTuple):
    """A subscript that is a constant."""

    key: Hashable


Step: TypeAlias = str | Item
Path: TypeAlias = tuple[Step, ...]


class Reads(NamedTuple):
    """The paths from each name, and the attributes that are taken of values without a name.

    A local that the code assigns to may hold anything, so its attributes are also `loose`.
    """

    globals: dict[str, set[Path]]
    locals: dict[str, set[Path]]
    modules: set[str]
    loose: set[str]


class _Instruction(NamedTuple):
    kind: str
    argument: Any = None
    is_joined: bool = False  # whether a jump leads here, with other values on the stack


@functools.lru_cache(4096)
def reads_of(code: CodeType) -> Reads:
    instructions = [*_instructions(code), _Instruction(""), _Instruction("")]
    assigned = {each.argument for each in instructions if each.kind == "store"}
    reads = Reads({}, {}, set(), set())
    position = 0
    while position < len(instructions):
        kind, name, _ = instructions[position]
        if kind in ("global", "local"):
            path, position = _path(instructions, position)
            (reads.globals if kind == "global" else reads.locals).setdefault(name, set()).add(path)
            if kind == "local" and name in assigned:
                reads.loose.update(attributes(path))
            continue
        if kind == "attribute":
            reads.loose.add(name)
        elif kind == "module":
            reads.modules.add(name)
        position += 1
    texts = [part for text in code.co_consts if isinstance(text, str) for part in text.split(".")]
    if "attrgetter" in code.co_names or not _BY_NAME.isdisjoint(code.co_names):
        reads.loose.update(texts)
    if "globals" in code.co_names:
        for name in texts:
            reads.globals.setdefault(name, set()).add(())
    if "super" in code.co_names and code.co_argcount:
        reads.locals.setdefault(code.co_varnames[0], set()).add(("__class__", "__mro__"))
    return reads


def attributes(path: Path) -> list[str]:
    return [step for step in path if isinstance(step, str)]


def _path(instructions: Sequence[_Instruction], start: int) -> tuple[Path, int]:
    """Returns the steps that follow the name at `start`, and the position after them."""
    steps: list[Step] = []
    position = start + 1
    while True:
        this, following = instructions[position : position + 2]
        if this.is_joined:
            break
        if this.kind == "attribute":
            steps.append(this.argument)
            position += 1
        elif this.kind == "constant" and following == _Instruction("item"):
            steps.append(Item(this.argument))
            position += 2
        else:
            break
    before = instructions[start - 1]
    function = before.argument if before.kind in ("global", "attribute") else None
    if function == "len" and this == _Instruction("call", 1):
        steps.append("__len__")
    elif function in _BY_NAME and this.kind == "constant" and _is_whole(this, following):
        steps.append(this.argument)
    elif function in _REFLECTING:
        steps.append(EVERY)
    return tuple(steps), position


def _is_whole(name: _Instruction, following: _Instruction) -> bool:
    """Tells whether a constant is the attribute's whole name, and not the start of one."""
    return isinstance(name.argument, str) and following.kind in ("call", "constant")


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """Yields the instructions in terms that are the same for every version of Python."""
    cells = {*code.co_cellvars, *code.co_freevars}
    is_joined = False
    for each in dis.get_instructions(code):
        op, argument = each.opname, each.argval
        is_joined |= each.is_jump_target
        if op in _NOISE:
            continue
        if "_FAST" in op:  # one may do the work of two, as STORE_FAST_LOAD_FAST does
            verbs = [word for word in op.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = argument if isinstance(argument, tuple) else [argument]
            for verb, name in zip(verbs, names, strict=True):
                kind = "store" if verb != "LOAD" else "cell" if name in cells else "local"
                yield _Instruction(kind, name, is_joined)
        elif op in ("LOAD_SUPER_ATTR", "MATCH_CLASS"):  # not attributes of what came just before
            yield _Instruction("attribute", EVERY if op == "MATCH_CLASS" else argument, True)
        elif op.endswith("_ATTR") or op in ("LOAD_METHOD", "IMPORT_FROM"):
            name = EVERY if argument == "__dict__" else argument
            yield _Instruction("attribute", name, is_joined)
        elif op == "BINARY_OP" and each.argrepr == "[]":
            yield _Instruction("item", None, is_joined)
        else:
            yield _Instruction(_KINDS.get(op, ""), argument, is_joined)
        is_joined = False
