"""Takes over Triton's launches. Triton is never imported for this: a program may have none."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tilesim._launch import Launch, Share, Target


@contextlib.contextmanager
def installed(target: Target, launch_now: Callable[[Launch, Share], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def install() -> None:
            from tilesim._triton import driver

            stack.enter_context(driver.active(target, launch_now))

        if target.family == "GPU" and sys.modules.get("triton") is not None:
            install()
        elif target.family == "GPU":
            sys.meta_path.insert(0, finder := _AfterImport(install))
            stack.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport(importlib.abc.MetaPathFinder):
    """For a program that imports Triton inside the block, as under `python -m tilesim`."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def find_spec(self, name: str, *where: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "triton":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                if self in sys.meta_path:
                    self._then()

            vars(spec.loader)["exec_module"] = execute_and_install
        return spec
