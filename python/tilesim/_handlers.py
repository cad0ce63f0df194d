"""Tells an error that the program dealt with from one that it lost.

`except tilesim.KernelError` and `pytest.raises` mean to catch a kernel's error. The
`except Exception` of a fallback, or of a thread's outermost frame, is written for errors that a
chip would raise, and would turn a fault into a pass.
"""

import ast
import linecache
from collections.abc import Iterator

from tilesim._findings import DeviceAssertionError

_BLANKETS = {"Exception", "BaseException"}


def was_swallowed(error: BaseException) -> bool:
    """Whether a handler that takes any exception caught it. Without source, it is taken not to."""
    # A traceback grows until its exception is caught, so it starts at the handler's frame.
    if (caught := error.__traceback__) is None:
        return False
    frame = caught.tb_frame
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return False
    blankets = _BLANKETS | ({"RuntimeError"} if isinstance(error, DeviceAssertionError) else set())
    own = {kind.__name__ for kind in type(error).__mro__} - blankets
    for names in _catchers(tree, caught.tb_lineno):
        if names & (own | blankets):
            return not names & own
    return False


def _catchers(node: ast.AST, line: int) -> Iterator[set[str]]:
    """The names of the classes that each handler around a line takes, innermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or _spans([child], line):
            yield from _catchers(child, line)
    if isinstance(node, ast.Try | ast.TryStar) and _spans(node.body, line):
        for handler in node.handlers:
            if not (isinstance(last := handler.body[-1], ast.Raise) and last.exc is None):
                yield _names(handler.type) if handler.type else _BLANKETS
    elif isinstance(node, ast.With | ast.AsyncWith) and _spans(node.body, line):
        for item in reversed(node.items):
            names = _names(item.context_expr)
            if "suppress" in names:
                yield names
            elif any("raises" in name.lower() for name in names):
                yield {"KernelError", "Unsupported"}


def _spans(nodes: list[ast.AST] | list[ast.stmt], line: int) -> bool:
    return bool(vars(nodes[0])["lineno"] <= line <= vars(nodes[-1])["end_lineno"])


def _names(expression: ast.AST) -> set[str]:
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in ast.walk(expression)
        if isinstance(node, ast.Name | ast.Attribute)
    }
