"""Reading the results in a test report: CTRF, JUnit XML, or the JSON of pytest-json-report."""

import json
import re
from collections.abc import Mapping
from typing import Any
from xml.parsers import expat

from pytest_benchflow.core.files import decode
from pytest_benchflow.rewards.verifier.results import Results

MAX_NAME_CHARS = 500
#: pytest-json-report's outcomes, in CTRF's words.
_OUTCOMES = {"error": "failed", "xpassed": "passed"}
_JUNIT_STATUSES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def parse_report(data: bytes) -> Results | None:
    """The results in a report, or None where it is no whole report of a known format."""
    text = decode(data, "replace").lstrip()
    try:
        tests = _junit_tests(text) if text.startswith("<") else _json_tests(json.loads(text))
    except (ValueError, RecursionError, LookupError, TypeError, expat.ExpatError):
        return None
    return Results.of((_name(name), status) for name, status in tests)


def add_reports(reports: Mapping[str, Results]) -> Results | None:
    """The sum of a run's reports, given by path. One that repeats the XML reports' tests is left out."""
    if not reports:
        return None
    total = sum((report for path, report in reports.items() if path.endswith(".xml")), Results())
    in_xml = {_function_of(name) for name in total.names}
    for path, report in reports.items():
        if not path.endswith(".xml") and not {_function_of(name) for name in report.names} <= in_xml:
            total += report
    return total


def _function_of(test: str) -> str:
    """The last part of a test's name, without its parameters. The formats spell the rest differently."""
    return re.split(r"::|[./ ]", re.sub(r"(?<=\w)\[.*", "", test))[-1]


def _json_tests(document: Any) -> list[tuple[object, str]]:
    is_ctrf = "results" in document
    tests = document["results"]["tests"] if is_ctrf else document["tests"]
    if not isinstance(tests, list) or not (is_ctrf or "exitcode" in document):
        raise ValueError("not a report")
    name, status = ("name", "status") if is_ctrf else ("nodeid", "outcome")
    found = [(test.get(name), str(test.get(status))) for test in tests if isinstance(test, dict)]
    return [(name, _OUTCOMES.get(status, status)) for name, status in found]


def _junit_tests(text: str) -> list[tuple[object, str]]:
    tests: list[tuple[object, str]] = []
    open_tags: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if not open_tags and tag not in ("testsuites", "testsuite"):
            raise ValueError("not a report")
        if tag == "testcase":
            name = "::".join(filter(None, (attributes.get("classname"), attributes.get("name"))))
            tests.append((name, "passed"))
        elif tag in _JUNIT_STATUSES and open_tags[-1] == "testcase" and tests[-1][1] != "failed":
            tests[-1] = (tests[-1][0], _JUNIT_STATUSES[tag])
        open_tags.append(tag)

    def refuse_entity(*_: object) -> None:
        raise ValueError("an entity can expand without bound")

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: open_tags.pop()
    parser.EntityDeclHandler = refuse_entity
    parser.Parse(text, True)
    return tests


def _name(value: object) -> str:
    return value[:MAX_NAME_CHARS].encode("utf-8", "replace").decode() if isinstance(value, str) else ""
