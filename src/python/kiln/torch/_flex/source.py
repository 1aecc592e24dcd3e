"""What the user's code says at a traced operation."""

import dis
import functools
import linecache
import re
import sys
from types import CodeType
from typing import Any

from kiln._errors import CompileError

# An instruction: its code and offset, and the graph module if torch.compile generated the code.
Site = tuple[CodeType, int, Any]

_OWN_MODULES = ("kiln.torch._flex.", "torch.")
# The file name of the code that torch.compile generates for a graph.
_GENERATED = "<eval_with_key>"
_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PREFIXES = ("EXTENDED_ARG", "KW_NAMES", "NOP")
_NUMERAL = re.compile(r"(?<![\w.])(?:0x[\da-fA-F]+|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)")


class Untraceable(Exception):
    """An operation's complaint, to which the tape adds the user's line."""


def users_site() -> Site:
    """Where the user's code has called the caller's caller from."""
    frame = sys._getframe(2)
    while True:
        code = frame.f_code
        if code.co_filename.startswith(_GENERATED):
            return code, frame.f_lasti, frame.f_locals["self"]
        if not (frame.f_globals.get("__name__", "").startswith(_OWN_MODULES) and frame.f_back):
            return code, frame.f_lasti, None
        frame = frame.f_back


def start_of(function: object) -> Site:
    code = getattr(function, "__code__", None)
    return users_site() if code is None else (code, -1, None)


def site_of(error: Exception) -> Site:
    """The innermost of the user's instructions that an exception has passed through."""
    site, step = users_site(), error.__traceback__
    while step is not None:
        if not step.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
            site = step.tb_frame.f_code, step.tb_lasti, None
        step = step.tb_next
    return site


def _position(site: Site) -> tuple[str, int]:
    """The file and line. A graph's node remembers those that it came from."""
    code, offset, module = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    line = next(lines, None) or code.co_firstlineno
    if module is not None:
        index = module._lineno_map.get(line - module._prologue_start)
        stack = list(module.graph.nodes)[index or 0].meta.get("stack_trace") or ""
        for file, number in reversed(re.findall(r'File "(.*)", line (\d+)', stack)):
            if not re.search(r"(/kiln/torch/_flex|-packages/torch)/", file):
                return file, int(number)
    return code.co_filename, line


def error_at(site: Site, problem: str) -> CompileError:
    file, line = _position(site)
    text = linecache.getline(file, line).strip()
    quote = f"\n{line:5} | {text}" if text else ""
    return CompileError(f"{file}:{line}: flex_attention: {problem}{quote}")


@functools.lru_cache(maxsize=4096)
def _stack_before(code: CodeType, offset: int) -> tuple[object, ...]:
    """The top of Python's stack at an instruction: each constant, and None for the rest."""
    stack: list[object] = []
    before: tuple[object, ...] = ()
    previous = ""
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        if instruction.is_jump_target or instruction.opname == "SWAP":
            stack.clear()
        # Python 3.11 calls in two instructions.
        if previous != "PRECALL":
            before = tuple(stack)
        previous = instruction.opname
        if previous in _LOADS:
            stack.append(instruction.argval)
        elif previous not in _PREFIXES:
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
            stack[max(len(stack) + min(effect, 1) - 1, 0) :] = [None] * max(effect, 1)
    # Other versions push the names of a call's keywords.
    return before[:-1] if before and isinstance(before[-1], tuple) else before


def is_literal(site: Site, number: float, depths: tuple[int, ...]) -> bool:
    """Whether the user wrote the number there, as one of the operands `depths` from the last.

    It decides only what is compiled in, so a wrong answer costs time and changes no result.
    """
    code, offset, module = site
    if module is not None:
        # Captured numbers are constants in a graph too, so ask the original line.
        numerals = _NUMERAL.findall(linecache.getline(*_position(site)))
        return any(abs(number) == (int(x, 16) if "x" in x else float(x)) for x in numerals)
    stack = _stack_before(code, offset)
    return any(depth < len(stack) and stack[-1 - depth] == number for depth in depths)


@functools.lru_cache(maxsize=4096)
def calls_isinstance(code: CodeType, offset: int) -> bool:
    """Whether that instruction is visibly a call of `isinstance`."""
    instructions = [x for x in dis.get_instructions(code) if x.offset <= offset]
    call = instructions.pop()
    if call.opname not in ("PRECALL", "CALL", "CALL_FUNCTION") or call.arg != 2:
        return False
    if call.opname == "CALL" and instructions[-1].opname == "PRECALL":
        instructions.pop()
    # Backward over the two arguments, to what has loaded the function.
    missing = 2
    for x in reversed(instructions):
        if missing == 0 and x.opname == "LOAD_GLOBAL" and x.argval == "isinstance":
            return True
        if x.opcode in dis.hasjrel or x.opcode in dis.hasjabs or x.is_jump_target:
            return False
        missing -= dis.stack_effect(x.opcode, x.arg)
        if missing < 0:
            return False
    return False
