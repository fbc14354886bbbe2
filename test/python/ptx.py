"""Follows pointers through PTX, from a kernel's Group argument to the accesses that use them."""

import collections
import functools
import re
from typing import NamedTuple

# Where Group has its members. If they move, accesses can no longer be traced, and a test says so.
HEAPS = range(24, 88)
MEMBERS = {8: "local", 16: "own heap", 88: "status", 96: "local"}

SHARED = {"own heap", "any heap", "status"}
POINTERS = {*SHARED, "local"}
ARITHMETIC = ("mov", "cvta", "cvt", "add", "sub", "selp", "mad", "mul", "shl", "and", "or")


class Instruction(NamedTuple):
    function: str
    parts: list[str]
    """Of the opcode."""
    operands: list[str]
    base: str
    """Of the address, if there is one."""
    offset: int

    def __repr__(self):
        return f"{'.'.join(self.parts)} [{self.base}+{self.offset}] in {self.function}"

    @property
    def is_access(self):
        private = {"param", "shared", "local", "const"}.intersection(self.parts)
        return (
            self.parts[0] in ("ld", "ldu", "st", "atom", "red", "cp") and self.base and not private
        )


@functools.cache
def parse(text):
    text = re.sub(r"//.*", "", text)
    header = r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?(\w+)\s*\([^)]*\)[^{;]*\{"
    _, *pieces = re.split(header, text)
    statement = r"(?:^|(?<=[;{}:]))\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)(\s[^;]*)?;"
    return [
        Instruction(name, opcode.split("."), re.findall(r"[-%\w$]+", rest), *_address(rest))
        for name, body in zip(pieces[::2], pieces[1::2], strict=True)
        for opcode, rest in re.findall(statement, body)
    ]


def _address(operands):
    found = re.search(r"\[([%\w$]+)(?:\+(-?\d+))?\]", operands)
    return (found[1], int(found[2] or 0)) if found else ("", 0)


class _InGroup(NamedTuple):
    """An address in the argument, without any index that is added to it."""

    offset: int = 0


def _loaded(bases, instruction):
    """What the first register gets, of a load from such addresses."""
    wide = instruction.parts[-1].endswith("64")
    found = {"any heap"} if wide and "sources" in bases else set()
    for base in bases:
        if not isinstance(base, _InGroup):
            continue
        offset = base.offset + instruction.offset
        if wide and offset in HEAPS:
            found.add("any heap")
        elif offset in MEMBERS:
            found.add(MEMBERS[offset])
    return found


def _computed(sources, instruction):
    tags = set().union(*sources)
    if instruction.parts[0] in ("mov", "cvta", "cvt", "mul", "shl"):
        return tags
    places = {tag for tag in tags if isinstance(tag, _InGroup)}
    if instruction.parts[0] != "add" or not places:
        return tags
    if (step := instruction.operands[2]).lstrip("-").isdigit():
        moved = {place._replace(offset=place.offset + int(step)) for place in places}
        return {place for place in moved if 0 <= place.offset <= max(HEAPS)}
    return places


@functools.cache
def trace(text):
    """Returns each access to global memory, with what its address may point into."""
    instructions, known = parse(text), collections.defaultdict(set)

    def tags_of(function, name):
        if name.endswith("E6inputs"):
            return {"sources"}
        if name == f"{function}_param_0" and "Kernel" in function and "5GroupE" in function:
            return {_InGroup()}
        return known[function, name]

    size = -1
    while size < (size := sum(map(len, known.values()))):
        arguments = {}
        for each in instructions:
            function, parts, operands, base, _ = each
            if parts[0] in ARITHMETIC:
                sources = [tags_of(function, name) for name in operands[1:]]
                known[function, operands[0]] |= _computed(sources, each)
            elif parts[:2] == ["st", "param"]:
                arguments[base] = tags_of(function, operands[-1])
            elif parts[0] == "call":
                callee = next((name for name in operands if name.startswith("_Z")), "")
                for name, tags in arguments.items():
                    known[callee, f"{callee}_param_{name.removeprefix('param')}"] |= tags
                arguments = {}
            elif parts[0] == "ld":
                is_argument = "Kernel" not in function and "_param_" in base
                bases = tags_of(function, base)
                known[function, operands[0]] |= bases if is_argument else _loaded(bases, each)
    return [
        (each, tags_of(each.function, each.base) & POINTERS)
        for each in instructions
        if each.is_access
    ]
