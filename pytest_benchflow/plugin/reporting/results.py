"""A run's results as they arrive, and what they make of its exit code."""

from collections.abc import Iterable, Sequence

import pytest

from pytest_benchflow.core.job import Planned
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.gates import GateResult, check_gates


class PlannedItem(Planned):
    """A task's item, as the controller knows it."""

    nodeid: str
    title: str
    sandbox: str
    skipped: bool
    image: str
    limit_sec: float
    memory_mb: int


class SessionResults:
    def __init__(self, slots: Iterable[PlannedItem]) -> None:
        self.slots = {slot.nodeid: slot for slot in slots}
        #: By node id, so that an item that another plugin runs again counts once.
        self.results: dict[str, RolloutResult] = {}
        self._red: set[tuple[str, str]] = set()

    def add(self, report: pytest.TestReport) -> RolloutResult | None:
        """Count a report, and take from it the result that it brought. pytest keeps every report."""
        result = None
        if stored := vars(report).pop("bench_result", None):
            result = self.results[report.nodeid] = RolloutResult.model_validate_json(stored)
        elif report.skipped and report.nodeid in self.slots and report.nodeid not in self.results:
            self.slots[report.nodeid].skipped = True
        if report.failed and not hasattr(report, "wasxfail"):
            self._red.add((report.nodeid, report.when))
        return result

    def unfinished(self) -> list[PlannedItem]:
        return [slot for slot in self.slots.values() if not slot.skipped and slot.nodeid not in self.results]

    def judge(
        self, settings: EvaluationConfig, baseline: Sequence[RolloutResult] | None, failures: int
    ) -> GateResult | None:
        """None without a gate, where pytest's exit code stands. `failures` is its count of red reports."""
        forgiving = settings.fail_under is not None or baseline is not None
        if not (forgiving or settings.max_errors) or not self.slots:
            return None
        # A control is judged by its item, which an xfail mark or a hook may have turned green.
        excused = {
            nodeid
            for nodeid, result in self.results.items()
            if result.control and result.outcome != result.expected and not self._is_red(nodeid)
        }
        verdict = check_gates(
            [result for nodeid, result in self.results.items() if nodeid not in excused],
            self.unfinished(),
            fail_under=settings.fail_under or 0,
            max_errors=settings.max_errors,
            baseline=baseline,
            max_drop=settings.max_drop,
        )
        if others := failures - sum(self._left_to_gates(*red, forgiving) for red in self._red):
            verdict.problems.append(f"No gate forgives {others} of the failures and errors above.")
        return verdict

    def _is_red(self, nodeid: str) -> bool:
        return (nodeid, "setup") in self._red or (nodeid, "call") in self._red

    def _left_to_gates(self, nodeid: str, when: str, forgiving: bool) -> bool:
        result = self.results.get(nodeid)
        if result is None:
            return False
        if not result.scored:
            return when == "setup"
        red_control = result.control and result.outcome != result.expected
        return when == "call" and (red_control or (forgiving and not result.control and not result.passed))
