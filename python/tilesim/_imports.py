"""Loads a framework's adapter when the program loads the framework, and never before."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any

type Around = Callable[[], contextlib.AbstractContextManager[Any]]


def when_imported(
    name: str,
    install: Callable[[], None],
    undo: contextlib.ExitStack,
    around: Around = contextlib.nullcontext,
) -> None:
    """Calls `install` now, or else after the import, unless `undo` has been closed by then."""
    if sys.modules.get(name) is not None:
        install()
    else:
        sys.meta_path.insert(0, finder := _AfterImport(name, install, around))
        undo.callback(sys.meta_path.remove, finder)


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None], around: Around) -> None:
        self._name, self._then, self._around = name, then, around

    def find_spec(self, name: str, *where: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                if self not in sys.meta_path:
                    execute(module)
                    return
                with self._around():
                    execute(module)
                self._then()

            vars(spec.loader)["exec_module"] = execute_and_install
        return spec
