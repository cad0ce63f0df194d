"""`pytest --emulate=b200` and the `emulate` marker. Each fault is blamed on its own test."""

from collections.abc import Generator
from typing import Any

import pytest

import tilesim
from tilesim._tally import TALLY, closing_line

_Phase = Generator[None, object, object]
_SESSION = pytest.StashKey["tilesim.Run"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilesim")
    group.addoption(
        "--emulate",
        metavar="TARGET",
        help="run Mosaic and Triton kernels on an emulated chip, such as h100, b200 or tpu-v5e",
    )
    group.addoption(
        "--emulate-require",
        choices=["deterministic"],
        help="fail a test whose launch lacks this verdict",
    )
    group.addoption(
        "--emulate-schedules",
        type=int,
        metavar="N",
        help="rerun a launch that is not proved deterministic under N schedules, and compare them",
    )
    group.addoption(
        "--emulate-autotune",
        choices=["all", "first"],
        help="check all of an autotuner's configs (the default), or the first that compiles",
    )
    group.addoption("--emulate-devices", type=int, metavar="N", help="how many the tests see")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A `conftest.py` may ask about the device as it loads, and so may the test modules."""
    _session(early_config, early_config.known_args_namespace)


def _session(config: pytest.Config, options: Any) -> "tilesim.Run | None":
    """Enters the block of `--emulate`, unless it is open."""
    if options.emulate is not None and _SESSION not in config.stash:
        try:
            run = tilesim.emulate(options.emulate, **_defaults(options)).__enter__()
        except (ValueError, ImportError) as error:
            raise pytest.UsageError(f"--emulate: {error}") from None
        config.add_cleanup(lambda: run.__exit__(None, None, None))
        config.stash[_SESSION] = run
    return config.stash.get(_SESSION, None)


def _defaults(options: Any) -> dict[str, Any]:
    names = ("require", "schedules", "autotune", "devices")
    given = {name: getattr(options, f"emulate_{name}") for name in names}
    defaults = {name: value for name, value in given.items() if value is not None}
    for name in ("schedules", "devices"):
        if defaults.get(name, 1) < 1:
            raise pytest.UsageError(f"--emulate-{name} must be positive, not {defaults[name]}")
    return defaults


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "emulate(target, **options): run this test inside tilesim.emulate; "
        "the target defaults to that of --emulate",
    )
    session, defaults = _session(config, config.option), _defaults(config.option)
    config.pluginmanager.register(_Emulation(session, defaults), "tilesim-emulation")


class _Emulation:
    def __init__(self, session: "tilesim.Run | None", defaults: dict[str, Any]) -> None:
        self._session, self._defaults = session, defaults
        self._marked: tilesim.Run | None = None
        self._is_used = session is not None or any(defaults.values())

    def pytest_report_header(self) -> list[str]:
        return [f"tilesim: emulating {self._session.target}"] if self._session else []

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_used and hasattr(session.config, "workeroutput"):
            session.config.workeroutput["tilesim"] = dict(TALLY)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Adds up the workers of xdist."""
        if (tally := getattr(node, "workeroutput", {}).get("tilesim")) is not None:
            self._is_used = True
            TALLY.update(tally)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        # After pytest's own list of failures.
        yield
        if self._is_used:
            is_bad = bool(TALLY["error"]) or not TALLY["checked"]
            terminalreporter.write_line(closing_line(TALLY), red=is_bad, bold=is_bad)

    def _settled(self) -> _Phase:
        if (run := self._marked or self._session) is None:
            return (yield)
        try:
            result = yield
        except BaseException as error:
            run._settle(error)
            raise
        run._settle(None)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Phase:
        try:
            if marker := item.get_closest_marker("emulate"):
                self._is_used = True
                self._marked = self._block(*marker.args, **marker.kwargs).__enter__()
        except (Exception, pytest.skip.Exception):
            # pytest tears down only what it has set up.
            yield
            raise
        return (yield from self._settled())

    def _block(self, target: str | None = None, **options: Any) -> "tilesim.Run":
        if (target := target or (self._session.target if self._session else None)) is None:
            pytest.skip("the emulate marker names no target, and neither does --emulate")
        return tilesim.emulate(target, **self._defaults | options)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> _Phase:
        return (yield from self._settled())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> _Phase:
        try:
            return (yield from self._settled())
        finally:
            if run := self._marked:
                self._marked = None
                run.__exit__(None, None, None)
