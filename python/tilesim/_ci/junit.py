"""Joins the JUnit reports of pytest's runs on several targets."""

import pathlib
from collections.abc import Mapping
from xml.etree import ElementTree


def joined(reports: Mapping[str, pathlib.Path]) -> str:
    """Each target has a suite, and its name comes before that of each test's class."""
    whole = ElementTree.Element("testsuites", name="pytest tests")
    for target, path in reports.items():
        for suite in _suites(path):
            suite.set("name", f"{suite.get('name')} ({target})")
            for case in suite.iter("testcase"):
                case.set("classname", f"{target}.{case.get('classname')}".rstrip("."))
            whole.append(suite)
    return ElementTree.tostring(whole, "unicode")


def _suites(path: pathlib.Path) -> list[ElementTree.Element]:
    try:
        return list(ElementTree.parse(path).iter("testsuite"))
    except (OSError, ElementTree.ParseError):
        suite = ElementTree.Element("testsuite", name="pytest", tests="1", errors="1", failures="0")
        case = ElementTree.SubElement(suite, "testcase", classname="pytest", name="session")
        ElementTree.SubElement(case, "error", message="pytest ended before it wrote its report")
        return [suite]
