"""A pytest plugin that runs a seeded sample of another suite. See docs/evidence/suites.md."""

import collections
import inspect
import random
import unittest
from typing import Any

import pytest

DRAWS_PER_CASE = 20
"""Many combinations of parameters skip themselves."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", type=int, default=300, help="how many cases, skips not counted")
    parser.addoption("--sample-each", type=int, help="so many cases of every function instead")
    parser.addoption("--sample-seed", type=int, default=21, help="decides which")


def _function_of(item: Any) -> str:
    """absl makes a method of each case."""
    if item.cls and issubclass(item.cls, unittest.TestCase):
        return f"{item.cls.__name__}.{inspect.unwrap(item.function).__name__}"
    return str(item.nodeid.partition("[")[0])


def pytest_runtestloop(session: pytest.Session) -> bool:
    """Takes a case of each function in turn, since a few functions have most of the cases."""
    options = session.config.option
    reporter = session.config.pluginmanager.getplugin("terminalreporter")
    assert reporter is not None

    def ended() -> int:
        return sum(len(reporter.stats.get(one, ())) for one in ("passed", "failed"))

    functions = collections.defaultdict(list)
    for item in session.items:
        functions[_function_of(item)].append(item)
    for name, items in functions.items():
        random.Random(f"{options.sample_seed} {name}").shuffle(items)
    names = sorted(functions)
    random.Random(options.sample_seed).shuffle(names)
    turns = collections.deque((functions[name], 1) for name in names)
    while turns and ((before := ended()) < options.sample or options.sample_each):
        items, turn = turns.popleft()
        for _ in range(min(DRAWS_PER_CASE, len(items))):
            item = items.pop()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            if ended() > before:
                if turn != options.sample_each:
                    turns.append((items, turn + 1))
                break
    return True
