"""`pytest --emulate=b200` and the `emulate` marker. Each fault is blamed on its own test."""

import argparse
import contextlib
from collections.abc import Generator
from typing import Any

import pytest

import tilesim
from tilesim._tally import TALLY, closing_line

_Phase = Generator[None, object, object]
_SESSION = pytest.StashKey["tilesim.Run"]()
_LEAVE = pytest.StashKey[contextlib.ExitStack]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilesim")
    group.addoption(
        "--emulate",
        metavar="TARGET",
        help="run Mosaic and Triton kernels on an emulated chip, such as h100, b200 or tpu-v5e",
    )
    group.addoption(
        "--emulate-checks",
        choices=["raise", "warn", "off"],
        help="what a finding does to a kernel that could go on (default: raise)",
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
    group.addoption(
        "--emulate-devices",
        type=int,
        metavar="N",
        help="how many devices the tests see; also --devices, unless another plugin has that",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> _Phase:
    """A `conftest.py` may ask about the device as it loads, and so may the test modules."""
    options = argparse.Namespace(**vars(early_config.known_args_namespace))
    count = _unclaimed_devices(parser, args)
    if count is not None and count.isdecimal():
        options.emulate_devices = int(count)
    _session(early_config, options)
    result = yield
    # Only now, since a `conftest.py` that defines the option too would fail on ours.
    if _unclaimed_devices(parser, args) is not None:
        parser.getgroup("tilesim").addoption("--devices", type=int, dest="emulate_devices")
    elif count is not None and _SESSION in early_config.stash:
        early_config.stash[_LEAVE].close()
        _session(early_config, early_config.known_args_namespace)
    return result


def _unclaimed_devices(parser: pytest.Parser, args: list[str]) -> str | None:
    """The value of `--devices`, if it is given and no plugin knows it."""
    _, unknown = parser.parse_known_and_unknown_args(args)
    if not any(one.partition("=")[0] == "--devices" for one in unknown):
        return None
    alone = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    alone.add_argument("--devices", nargs="?", const="")
    return str(alone.parse_known_args(args)[0].devices)


def _session(config: pytest.Config, options: Any) -> "tilesim.Run | None":
    """Enters the block of `--emulate`, unless it is open."""
    if options.emulate is not None and _SESSION not in config.stash:
        try:
            run = tilesim.emulate(options.emulate, **_defaults(options)).__enter__()
        except (ValueError, ImportError) as error:
            raise pytest.UsageError(f"--emulate: {error}") from None
        config.stash[_SESSION], config.stash[_LEAVE] = run, (leave := contextlib.ExitStack())
        leave.callback(config.stash.__delitem__, _SESSION)
        leave.push(run)
        config.add_cleanup(leave.close)
    return config.stash.get(_SESSION, None)


def _defaults(options: Any) -> dict[str, Any]:
    names = ("checks", "require", "schedules", "autotune", "devices")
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
