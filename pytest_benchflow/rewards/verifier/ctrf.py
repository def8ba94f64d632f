"""The verifier's report of its tests, in the Common Test Report Format. It never changes the reward."""

import json

from pytest_benchflow.core.files import decode
from pytest_benchflow.core.result import Check

MAX_REPORT_BYTES = 32 * 2**20
MAX_CHECKS = 2000
MAX_MESSAGE_CHARS = 1000


def parse_checks(data: bytes) -> list[Check] | None:
    """The report's tests, or None where it is no such report. Of too many, passed ones are dropped first."""
    try:
        tests = json.loads(decode(data, "replace"))["results"]["tests"]
    except (ValueError, RecursionError, LookupError, TypeError):
        return None
    if not isinstance(tests, list):
        return None
    tests = [test for test in tests if isinstance(test, dict)]
    if len(tests) > MAX_CHECKS:
        tests = sorted(tests, key=lambda test: test.get("status") == "passed")[:MAX_CHECKS]
    return [
        Check(
            name=_text(test.get("name")) or "unnamed",
            status=_text(test.get("status")) or "other",
            message="" if test.get("status") == "passed" else _reason(test.get("message"), test.get("trace")),
        )
        for test in tests
    ]


def _reason(message: object, trace: object) -> str:
    """Why a test failed. pytest's plugin gives a stock message, and the assertion in the trace's E lines."""
    lines = trace.splitlines() if isinstance(trace, str) else []
    return _text("\n".join(line[1:].strip() for line in lines if line.startswith("E ")) or message)


def _text(value: object) -> str:
    return value[:MAX_MESSAGE_CHARS].encode("utf-8", "replace").decode() if isinstance(value, str) else ""
