"""The finding that a pattern of `protect` matches nothing. Summaries read it too."""

from collections.abc import Iterable

from pytest_benchflow.core.result import Finding

_ACTION = "found no match for"


def unmatched_finding(pattern: str) -> Finding:
    """The finding that the sandbox had nothing at an absolute pattern before the agent."""
    return Finding(defence="protect", action=_ACTION, subject=pattern, severity="info")


def unmatched_patterns(findings: Iterable[Finding]) -> list[str]:
    """The patterns that these findings say matched nothing, each once."""
    return list(dict.fromkeys(finding.subject for finding in findings if finding.action == _ACTION))
