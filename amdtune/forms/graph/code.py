"""What a piece of Python code can read, going by the names in it."""

import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_LIBRARIES = {*sys.stdlib_module_names, "amdtune", "numpy", "torch", "triton"}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTIVE = {"vars", "dir", "globals", "eval", "exec", "attrgetter"}
_REFLECTIVE |= {"__dict__", "__getattribute__", "__setattr__", "__reduce_ex__"}

# Code is spelled in one letter an instruction, so that a pattern fits every version of Python. A call is its number of
# arguments, and whatever has no letter is a "?".
_LETTERS = {
    "LOAD_(GLOBAL|NAME)": "g",
    "LOAD_(FAST.*|DEREF)": "v",
    "LOAD_(ATTR|METHOD)": "a",
    "LOAD_(CONST|SMALL_INT)": "c",
    "(STORE|DELETE)_GLOBAL": "s",
    "IMPORT_NAME": "i",
    "CALL(_FUNCTION)?": "(",
    "PUSH_NULL|PRECALL|EXTENDED_ARG|NOP": "",
}
_PLAIN_GETATTR = re.compile("g[gv]a*([cv])(2|[cgv]a*3)")  # the name is a constant, or is in a variable


def is_library(module: object) -> bool:
    """Whether a module belongs to Python or to the numeric stack, whose own variables are no part of a program."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


class Usage(NamedTuple):
    attributes: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    name_variables: frozenset[str]  # local variables that hold the name for a `getattr`
    reflects_on: frozenset[str] | None  # if it may read attributes that it does not name: the names close to that
    appends_to: frozenset[str]
    reads: frozenset[str]  # the names that it loads for anything but `.append`


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    words = list(_words(code))
    letters, names = "".join(letter for letter, _ in words), [name for _, name in words]

    def named(kinds: str) -> frozenset[str]:
        return frozenset(name for letter, name in words if letter in kinds)

    variables, subjects, appends_to, reads = set[str](), set[str](), set[str](), set[str]()
    for place, (letter, name) in enumerate(words):
        if letter not in "gva":
            continue
        (appends_to if words[place + 1 : place + 2] == [("a", "append")] else reads).add(name)
        if letter == "v" or not (name in _BY_NAME or name in _REFLECTIVE):
            continue
        if name not in _BY_NAME or not (plain := _PLAIN_GETATTR.match(letters, place)):
            subjects.update(each for each in names[max(0, place - 3) : place + 4] if isinstance(each, str))
        elif plain[1] == "v":
            variables.add(names[plain.start(1)])
    texts = frozenset(_texts(code.co_consts))
    return Usage(
        attributes=texts.union(code.co_names, [code.co_name]),
        globals=named("gs"),
        imports=named("i"),
        name_variables=frozenset(variables),
        reflects_on=frozenset(subjects) or None,
        appends_to=frozenset(appends_to),
        reads=texts | reads,
    )


def _words(code: CodeType) -> Iterator[tuple[str, Any]]:
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name == "STORE_FAST_LOAD_FAST":
            yield from (("?", None), ("v", value[1]))
        elif (letter := _letter_of(name)) == "(":
            yield str(min(value, 9)), None
        elif letter in ("c", "?"):
            yield letter, None
        elif letter:
            yield from ((letter, each) for each in (value if isinstance(value, tuple) else [value]))


@functools.cache
def _letter_of(instruction: str) -> str:
    return next((letter for pattern, letter in _LETTERS.items() if re.fullmatch(pattern, instruction)), "?")


def _texts(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _texts(constant)
        elif isinstance(constant, str) and " " not in constant:
            yield from constant.split(".")
