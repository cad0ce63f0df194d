"""A pytest plugin that runs a seeded sample of someone else's suite. See docs/upstream.md."""

import collections
import random

import pytest

DRAWS_PER_CASE = 20
"""Many combinations of parameters skip themselves."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", type=int, default=300, help="how many cases, skips not counted")
    parser.addoption("--sample-seed", type=int, default=21, help="decides which")


def pytest_runtestloop(session: pytest.Session) -> bool:
    """Takes a case of each function in turn, since a few functions have most of the cases."""
    options = session.config.option
    reporter = session.config.pluginmanager.getplugin("terminalreporter")
    assert reporter is not None

    def ended() -> int:
        return sum(len(reporter.stats.get(one, ())) for one in ("passed", "failed"))

    functions = collections.defaultdict(list)
    for item in session.items:
        functions[item.nodeid.partition("[")[0]].append(item)
    for name, items in functions.items():
        random.Random(f"{options.sample_seed} {name}").shuffle(items)
    names = sorted(functions)
    random.Random(options.sample_seed).shuffle(names)
    turns = collections.deque(functions[name] for name in names)
    while turns and (before := ended()) < options.sample:
        items = turns.popleft()
        for _ in range(min(DRAWS_PER_CASE, len(items))):
            item = items.pop()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            if ended() > before:
                turns.append(items)
                break
    return True
