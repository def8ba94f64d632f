"""What a run of the verifier shows besides its reward, and where that casts doubt on the reward."""

from pathlib import Path

from pydantic import BaseModel

from pytest_benchflow.rewards.verifier.reward_file import RewardRules
from pytest_benchflow.rewards.verifier.script import VerifierFiles, VerifierRun
from pytest_benchflow.sandbox.live import LiveSandbox


class Evidence(BaseModel):
    """What one run of the verifier wrote and did, apart from the reward that was read from it."""

    #: By name, each reward file that was there, with the reward that it gives when read alone.
    reward_files: dict[str, float | None] = {}
    #: Whether the verifier's scripts ask for a test report, and there is none.
    lacks_report: bool = False
    #: In a traced run, whether the scripts chose to end before the tests, with no installation failed.
    skipped_tests: bool = False

    def signs_of_forgery(self) -> dict[str, str]:
        """By kind, each sign that other code than the verifier's wrote the reward, as a clause."""
        return {}

    def contradictions(self) -> dict[str, str]:
        """By kind, each thing in the test results that does not fit a full reward, as a clause."""
        return {}

    def is_no_better_than(self, untouched: "Evidence", oracle: "Evidence | None") -> bool:
        """Whether the test results show no progress from the untouched task's towards the oracle's."""
        return False


async def collect_evidence(
    sandbox: LiveSandbox, files: VerifierFiles, run: VerifierRun, saved_logs: Path, rules: RewardRules
) -> Evidence:
    """Gather the evidence of a run that has just ended, and whose logs are saved in `saved_logs`."""
    return Evidence()
