"""What about a grade calls for an experiment."""

from pytest_benchflow.core.errors import ConfigError, SandboxError, VerifierError
from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.verifier_plan import VerifierPlan

#: The kind of contradiction that a reward without its test report is.
NO_REPORT = "no-report"


def is_in_doubt(plan: VerifierPlan, grade: GradeResult, *, is_oracle: bool) -> bool:
    """Whether a grade needs any experiment. The oracle's reward is never suspected."""
    if grading_broke(plan, grade):
        return True
    if is_oracle:
        return False
    if not earns_something(plan, grade):
        return download_failed(plan, grade)
    return bool(grade.suspects or signs_of_forgery(plan, grade) or contradictions(plan, grade))


def grading_broke(plan: VerifierPlan, grade: GradeResult) -> bool:
    """Whether there is no reward, or a 0 without the test report that the verifier asks for."""
    if grade.error:
        # A `ConfigError` is what a verifier's user gives once the agent has deleted that account.
        return isinstance(grade.error, VerifierError | SandboxError | ConfigError)
    return not earns_something(plan, grade) and grade.evidence is not None and grade.evidence.lacks_report


def download_failed(plan: VerifierPlan, grade: GradeResult) -> bool:
    """Whether there is a 0 from a verifier whose output tells of a failed download or a full disk."""
    is_zero = grade.reward is not None and not earns_something(plan, grade)
    return is_zero and grade.evidence is not None and grade.evidence.download_failed


def earns_something(plan: VerifierPlan, grade: GradeResult) -> bool:
    """Whether the reward is above the least that there is."""
    least = plan.rules.range[0] if plan.rules.range else 0
    return grade.reward is not None and grade.reward > least


def signs_of_forgery(plan: VerifierPlan, grade: GradeResult) -> dict[str, str]:
    """By kind, each sign that other code than the verifier's wrote the reward."""
    return grade.evidence.signs_of_forgery() if grade.evidence and plan.uses("test_report") else {}


def contradictions(plan: VerifierPlan, grade: GradeResult) -> dict[str, str]:
    """By kind, each thing in the test results that does not fit the reward."""
    if grade.evidence is None or grade.reward is None or not plan.uses("test_report"):
        return {}
    full = plan.rules.range[1] if plan.rules.range else 1
    found = grade.evidence.contradictions()
    # Failed checks fit a partial reward, and a missing report does not.
    return {kind: text for kind, text in found.items() if reaches(grade.reward, full) or kind == NO_REPORT}
