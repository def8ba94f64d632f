"""Keeping count of how a replayed rollout's requests differ from the recorded ones."""

from collections.abc import Iterable

from pytest_benchflow.core.drift import ReplayDrift
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.proxy.differences import RequestDifference


class DriftLog:
    """The differences that a replay went on in spite of, which it writes to the journal."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def add(self, line_number: int, differences: Iterable[RequestDifference]) -> None:
        """Note the first difference in each subject, against this line of the recording."""
        for difference in differences:
            if all(difference.subject != each.subject for each in self._journal.replay_drift):
                self._journal.replay_drift.append(ReplayDrift(subject=difference.subject))
                self._journal.note(f"The replay went on although, against line {line_number}, {difference}.")
