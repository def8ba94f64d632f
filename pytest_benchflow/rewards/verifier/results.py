"""The results of a verifier's tests, and how those of one run compare with the controls'."""

from collections.abc import Iterable

from pydantic import BaseModel


class Results(BaseModel):
    """How many tests passed, failed and were skipped, with the names of those that are known by name."""

    passed: int = 0
    #: A test that ended in an error counts as failed.
    failed: int = 0
    skipped: int = 0
    #: Tests that were found and left out of the run, as by pytest's `-k`.
    deselected: int = 0
    passed_names: list[str] = []
    failed_names: list[str] = []
    skipped_names: list[str] = []

    @classmethod
    def of(cls, tests: Iterable[tuple[str, str]]) -> "Results":
        """Count tests, each given as its name and `passed`, `failed` or any other word for one not run."""
        passed: list[str] = []
        failed: list[str] = []
        skipped: list[str] = []
        for name, status in tests:
            {"passed": passed, "failed": failed}.get(status, skipped).append(name)
        return cls(
            passed=len(passed),
            failed=len(failed),
            skipped=len(skipped),
            passed_names=passed,
            failed_names=failed,
            skipped_names=skipped,
        )

    def __add__(self, other: "Results") -> "Results":
        return Results(**{field: value + getattr(other, field) for field, value in self})

    @property
    def total(self) -> int:
        """How many tests there were, without the deselected ones."""
        return self.passed + self.failed + self.skipped

    @property
    def names(self) -> set[str]:
        return {*self.passed_names, *self.failed_names, *self.skipped_names}

    @property
    def _names_each_pass(self) -> bool:
        """Whether each test that passed has a name of its own."""
        others = {*self.failed_names, *self.skipped_names}
        return len(set(self.passed_names) - others) == self.passed

    def shows_progress(self, untouched: "Results", oracle: "Results | None") -> bool | None:
        """Whether a test may pass here that does not on the untouched task.

        None where these tests do not explain the untouched task's 0: the oracle passes no more of them or,
        without an oracle, none of them fails.
        """
        if oracle is None:
            to_pass = set(untouched.failed_names)
            if not untouched.failed:
                return None
        elif oracle._names_each_pass and untouched._names_each_pass:
            to_pass = set(oracle.passed_names) - set(untouched.passed_names)
            if not to_pass:
                return None
        else:
            to_pass = set(untouched.failed_names) - set(oracle.failed_names)
            if oracle.passed <= untouched.passed:
                return None
        if self.failed < untouched.failed and set(self.failed_names) == set(untouched.failed_names) != set():
            return True  # The same tests fail in fewer of their cases.
        if not self.passed:
            return False
        if self._names_each_pass and untouched._names_each_pass:
            gained = set(self.passed_names) - set(untouched.passed_names)
            if not gained:
                return False
            # A name that no control has is a test that the work added, or an old one under a new name.
            if gained & (untouched.names | (oracle.names if oracle else set())):
                return True
            return not to_pass or not to_pass <= {*self.failed_names, *self.skipped_names}
        return self._counts_show_progress(untouched)

    def _counts_show_progress(self, untouched: "Results") -> bool:
        """The same, where passes are only counted. A test that no longer passes may hide one that does."""
        failing, were_failing = set(self.failed_names), set(untouched.failed_names)
        if self.skipped < untouched.skipped:
            return True
        if were_failing and len(were_failing) == untouched.failed and were_failing <= failing:
            return False
        return (
            self.passed > untouched.passed or self.failed < untouched.failed or bool(failing - were_failing)
        )
