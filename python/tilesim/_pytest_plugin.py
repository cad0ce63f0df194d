"""`pytest --emulate=b200`: runs the session in one block, and blames each fault on its test."""

from collections.abc import Generator

import pytest

import tilesim


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tilesim").addoption(
        "--emulate",
        metavar="TARGET",
        help="run JAX's Mosaic kernels on an emulated chip, such as h100, b200 or tpu-v5e",
    )


def pytest_configure(config: pytest.Config) -> None:
    if (target := config.getoption("emulate")) is None:
        return
    try:
        run = tilesim.emulate(target)
    except ValueError as error:
        raise pytest.UsageError(f"--emulate: {error}") from None
    # Entered before collection, since test modules may ask about the device as they load.
    run.__enter__()
    config.add_cleanup(lambda: run.__exit__(None, None, None))
    config.pluginmanager.register(_Emulation(run), "tilesim-emulation")


class _Emulation:
    def __init__(self, run: tilesim.Run) -> None:
        self._run = run

    def pytest_report_header(self) -> str:
        return f"tilesim: emulating {self._run.target}"

    def _settled(self) -> Generator[None, object, object]:
        try:
            result = yield
        except BaseException as error:
            self._run._settle(error)
            raise
        self._run._settle(None)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, object, object]:
        return (yield from self._settled())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        return (yield from self._settled())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        return (yield from self._settled())
