"""`pytest --emulate=b200` and the `emulate` marker. A kernel's error fails its own test."""

import argparse
import contextlib
import hashlib
import json
import pathlib
import re
from collections.abc import Generator
from typing import Any

import pytest

import tilesim
from tilesim._ci import project, targets
from tilesim._ci.review import Review
from tilesim._help import HELP
from tilesim._launch import Site
from tilesim._tally import TALLY, closing_line

_Phase = Generator[None, object, object]
_SESSION = pytest.StashKey["tilesim.Run"]()
_LEAVE = pytest.StashKey[contextlib.ExitStack]()
_REVIEW = pytest.StashKey[Review]()
_OPTIONS: dict[str, dict[str, Any]] = {
    "checks": {"choices": ["raise", "warn", "off"]},
    "require": {"choices": ["deterministic"]},
    "schedules": {"type": int, "metavar": "N"},
    "autotune": {"choices": ["all", "first"]},
    "devices": {"type": int, "metavar": "N"},
    "baseline": {"type": pathlib.Path, "metavar": "FILE"},
    "update-baseline": {"action": "store_true"},
    "prune-baseline": {"action": "store_true"},
    "sarif": {"type": pathlib.Path, "metavar": "FILE"},
}
_SHORT = ("devices", "baseline", "update-baseline", "prune-baseline", "sarif")
"""These options work without their `emulate-` too, unless another plugin has the name."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup(
        "tilesim", "tilesim ([tool.tilesim] in pyproject.toml can set other defaults)"
    )
    group.addoption(
        "--emulate",
        metavar="TARGET",
        help="check the tests' kernels on an emulated chip, such as h100 or tpu-v5e, or on each of "
        "several, as in h100,b200 (default: only tests with the emulate marker are emulated)",
    )
    for name, details in _OPTIONS.items():
        short = f"; also --{name}, unless another plugin has that" if name in _SHORT else ""
        group.addoption(f"--emulate-{name}", help=HELP[name] + short, **details)
    group.addoption(
        "--emulate-captures",
        type=pathlib.Path,
        metavar="FOLDER",
        help="for each failed test, save the launch that failed, or else its last, in this folder: "
        "a capture that `tilesim run` replays, and an HTML report (default: save none)",
    )
    # Where the process for one of several targets leaves its results.
    group.addoption("--emulate-results", type=pathlib.Path, help=argparse.SUPPRESS)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> _Phase:
    """A `conftest.py` may ask about the device as it loads, and so may the test modules."""
    options = argparse.Namespace(**vars(early_config.known_args_namespace))
    unclaimed = _unclaimed(parser, args)
    given, others = _with_short(options, unclaimed, args)
    if unclaimed:
        # pytest took their values for paths of tests, where it would look for `conftest.py`.
        early_config.known_args_namespace.file_or_dir = parser.parse_known_args(others).file_or_dir
    _session(early_config, given)
    result = yield
    # Only now, since a `conftest.py` that defines an option too would fail on ours.
    left = _unclaimed(parser, args)
    _add_short(parser.getgroup("tilesim").addoption, left)
    if left != unclaimed and _SESSION in early_config.stash:
        early_config.stash[_LEAVE].close()
        _session(early_config, _with_short(options, left, args)[0])
    return result


def _unclaimed(parser: pytest.Parser, args: list[str]) -> list[str]:
    """The short options that are given, and that no plugin knows."""
    unknown = [one.partition("=")[0] for one in parser.parse_known_and_unknown_args(args)[1]]
    return [name for name in _SHORT if f"--{name}" in unknown]


def _add_short(add: Any, names: list[str]) -> None:
    for name in names:
        add(f"--{name}", dest=f"emulate_{name.replace('-', '_')}", **_OPTIONS[name])


def _with_short(
    options: Any, names: list[str], args: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Also returns the other arguments."""
    alone = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_short(alone.add_argument, names)
    try:
        return alone.parse_known_args(args, argparse.Namespace(**vars(options)))
    except argparse.ArgumentError as error:
        raise pytest.UsageError(error) from None


def _targets(options: Any) -> list[str]:
    if options.emulate is None:
        return []
    return list(dict.fromkeys(one.strip() for one in options.emulate.split(",")))


def _settings(options: Any) -> dict[str, Any]:
    """The command line's, over the project's. Its `target` is for the other commands only."""
    names = ("checks", "require", "schedules", "autotune", "devices", *project.PATHS)
    given = {name: getattr(options, f"emulate_{name}") for name in names}
    try:
        settings = project.settings(tilesim.emulate)
    except ValueError as error:
        raise pytest.UsageError(error) from None
    settings |= {key: it for key, it in given.items() if it is not None}
    for name in ("schedules", "devices"):
        if settings.get(name, 1) < 1:
            raise pytest.UsageError(f"--emulate-{name} must be positive, not {settings[name]}")
    settings.pop("target", None)
    return settings


def _review(options: Any) -> Review:
    settings = _settings(options)
    try:
        return Review(
            settings.get("baseline"),
            options.emulate_update_baseline,
            settings.get("sarif"),
            options.emulate_prune_baseline,
        )
    except ValueError as error:
        raise pytest.UsageError(error) from None


def _block(target: str, settings: dict[str, Any], review: Review) -> "tilesim.Run":
    run = tilesim.emulate(
        target, **{key: it for key, it in settings.items() if key not in project.PATHS}
    )
    run._device.submit_to(review)
    return run


def _session(config: pytest.Config, options: Any) -> "tilesim.Run | None":
    """Enters the block of `--emulate`, unless it is open."""
    if options.emulate is not None and _SESSION not in config.stash:
        config.stash[_REVIEW] = review = _review(options)
        try:
            run, *_ = [_block(one, _settings(options), review) for one in _targets(options)]
            run.__enter__()
        except (ValueError, TypeError, ImportError) as error:
            raise pytest.UsageError(f"--emulate: {error}") from None
        config.stash[_SESSION], config.stash[_LEAVE] = run, (leave := contextlib.ExitStack())
        leave.callback(config.stash.__delitem__, _SESSION)
        leave.push(run)
        config.add_cleanup(leave.close)
    return config.stash.get(_SESSION, None)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if len(names := _targets(config.option)) < 2 or config.option.help or config.option.version:
        return None
    return targets.run_each(names, config, _review(config.option))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "emulate(target, **options): run this test inside tilesim.emulate; "
        "the target defaults to that of --emulate",
    )
    session = _session(config, config.option)
    review = config.stash[_REVIEW] if session else _review(config.option)
    emulation = _Emulation(session, _settings(config.option), review)
    emulation.is_used |= any(
        it for key, it in vars(config.option).items() if key.startswith("emulate_")
    )
    config.pluginmanager.register(emulation, "tilesim-emulation")


class _Emulation:
    def __init__(
        self, session: "tilesim.Run | None", settings: dict[str, Any], review: Review
    ) -> None:
        self._session, self._settings, self._review = session, settings, review
        self._marked: tilesim.Run | None = None
        self.is_used = session is not None
        self._lines: list[str] = []
        self._captures = settings.get("captures") and settings["captures"].absolute()

    def pytest_report_header(self) -> list[str]:
        return [f"tilesim: emulating {self._session.target}"] if self._session else []

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self.is_used:
            return
        # A child may have outlived its test.
        self._lines += map(str, self._review.errors_of_children())
        if self._lines:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if hasattr(session.config, "workeroutput"):
            results = targets.results(self._review) | {"errors": self._lines}
            session.config.workeroutput["tilesim"] = results
        elif path := session.config.option.emulate_results:
            path.write_text(json.dumps(targets.results(self._review)))
        else:
            has_passed = not session.exitstatus and bool(TALLY["checked"])
            self._lines += self._review.close(has_passed=has_passed)
            if self._review.has_failed:
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Adds up the workers of xdist."""
        if (results := getattr(node, "workeroutput", {}).get("tilesim")) is not None:
            self.is_used = True
            targets.add_results(results, self._review)
            self._lines += results["errors"]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        # After pytest's own list of failures.
        yield
        if self.is_used:
            for line in self._lines:
                terminalreporter.write_line(line)
            is_bad = bool(TALLY["error"]) or not TALLY["checked"]
            terminalreporter.write_line(closing_line(TALLY), red=is_bad, bold=is_bad)

    def _settled(self, item: pytest.Item) -> _Phase:
        if (run := self._marked or self._session) is None:
            return (yield)
        self._review.origin = Site(str(item.path), (item.location[1] or 0) + 1)
        earlier = len(run.launches)
        try:
            try:
                result = yield
            except BaseException as error:
                run._settle(error)
                raise
            run._settle(None)
        except Exception as error:
            last = run.launches[-1] if len(run.launches) > earlier else None
            launch = error.launch if isinstance(error, tilesim.KernelError) else last
            if self._captures and launch:
                error.add_note(_save(launch, self._captures, f"{item.nodeid}-{run.target}"))
            raise
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Phase:
        try:
            if marker := item.get_closest_marker("emulate"):
                self.is_used = True
                self._marked = self._block(*marker.args, **marker.kwargs).__enter__()
        except (Exception, pytest.skip.Exception):
            # pytest tears down only what it has set up.
            yield
            raise
        return (yield from self._settled(item))

    def _block(self, target: str | None = None, **options: Any) -> "tilesim.Run":
        if (target := target or (self._session.target if self._session else None)) is None:
            pytest.skip("the emulate marker names no target, and neither does --emulate")
        return _block(target, self._settings | options, self._review)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> _Phase:
        return (yield from self._settled(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> _Phase:
        try:
            return (yield from self._settled(item))
        finally:
            if run := self._marked:
                self._marked = None
                run.__exit__(None, None, None)


def _save(launch: "tilesim.Launch", folder: pathlib.Path, test: str) -> str:
    """Returns a note that names the files, or says why there are none."""
    name = re.sub(r"[^\w-]+", "_", test.rpartition("/")[2], flags=re.ASCII)[-100:]
    stem = folder / f"{name}-{hashlib.sha256(test.encode()).hexdigest()[:6]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        launch.save(f"{stem}.tilesim")
        launch.inspect().save_page(f"{stem}.html")
    except (OSError, ValueError, RuntimeError) as error:
        return f"tilesim could not save {stem}.*: {error}"
    return f"tilesim wrote {stem}.tilesim and {stem}.html"
