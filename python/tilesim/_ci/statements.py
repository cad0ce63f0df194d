"""Names a source line by its statement, which survives moving and reformatting."""

import ast
import collections
import functools
import hashlib
import os
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_MAX_CODE = 120
_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
_COMMENT = re.compile(rf"({_LITERAL})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_CALLED = re.compile(r"\b(?!__\w+__\b|alignas\b|decltype\b)(operator\(\)|[A-Za-z_][\w$]*)\(")
_MACRO = re.compile(r"\b([A-Z][A-Z_]+\([\w, ]*\))$")
"""Such as `TEST(Suite, Name)`, whose arguments name the function."""

type _Found = tuple[str, str, int, int]
"""A function's name, a statement's text, and its first and last line."""


class Statement(NamedTuple):
    function: str
    code: str
    occurrence: int
    """Which of the function's statements with that text it is, from 1."""


@functools.cache
def statements(path: pathlib.Path) -> Mapping[Statement, range]:
    """With their lines. A file that cannot be read or parsed has none."""
    try:
        data = path.read_bytes() if os.path.isfile(path) else b""
        is_python = path.suffix == ".py"
        found = list(_python(ast.parse(data), "") if is_python else _braced(data))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}
    merged: list[_Found] = []
    for function, code, first, last in found:
        if merged and first <= merged[-1][3]:
            function, earlier, first, _ = merged.pop()
            code = f"{earlier} {code}"
        merged.append((function, code, first, last))
    counts, result = collections.Counter[tuple[str, str]](), {}
    for function, code, first, last in merged:
        if len(code) > _MAX_CODE:
            digest = hashlib.sha256(code.encode()).hexdigest()[:8]
            code = f"{code[: _MAX_CODE - 20]}... #{digest}"
        counts[function, code] += 1
        result[Statement(function, code, counts[function, code])] = range(first, last + 1)
    return result


def _python(parent: ast.AST, function: str) -> Iterator[_Found]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.ExceptHandler | ast.match_case):
            yield from _python(node, function)
        elif isinstance(node, ast.stmt):
            # Of a compound statement, only the header counts.
            code = next(it for it in ast.unparse(node).lstrip().split("\n") if it[:1] != "@")
            body = node.cases[0].body if isinstance(node, ast.Match) else vars(node).get("body")
            last = max(node.lineno, _start(body[0]) - 1) if body else node.end_lineno
            yield function, code, _start(node), last or node.lineno
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                yield from _python(node, f"{function}.{node.name}".lstrip("."))
            else:
                yield from _python(node, function)


def _start(node: ast.stmt) -> int:
    return min(it.lineno for it in (node, *vars(node).get("decorator_list", ())))


def _braced(data: bytes) -> Iterator[_Found]:
    """For C++ and PTX. It follows the punctuation, and knows nothing of the grammar."""
    text = b"\n".join(data.splitlines()).decode("utf-8-sig", "replace")
    text = _COMMENT.sub(lambda it: it[1] or " " + "\n" * it[0].count("\n"), text)
    function, function_depth, depth, parentheses = "", 0, 0, 0
    pending: dict[int, str] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or (line.startswith("#") and not line.endswith("\\")):
            continue
        pending[number], bare = line, re.sub(_LITERAL, "", line)
        parentheses += bare.count("(") - bare.count(")")
        if not (line.endswith(("{", "}")) or (line.endswith(";") and parentheses <= 0)):
            continue
        code = _respaced(" ".join(pending.values()))
        head, brace, _ = (bare := re.sub(_LITERAL, "", code)).partition("{")
        if not function and brace and (name := _MACRO.search(head) or _CALLED.search(head)):
            function, function_depth = name[1], depth
        yield function, code, min(pending), number
        depth += bare.count("{") - bare.count("}")
        function, pending, parentheses = function if depth > function_depth else "", {}, 0


def _respaced(code: str) -> str:
    code = re.sub(r"(?<!\w) | (?!\w)", "", " ".join(code.split()))
    code = re.sub(r"(?<![<>=!])([-+*/%|&^]?=)(?!=)", r" \1 ", code)
    return re.sub(r"([,;])(?=.)", r"\1 ", code)
