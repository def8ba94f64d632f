"""What experiments can conclude about a grade: that it counts as 0, or that a person should review it."""

from dataclasses import replace

from pytest_benchflow.core.result import Fault, Finding
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.verifier_sandbox import add_finding

CAUGHT = "caught"
MARKED = "marked"
CLEARED = "cleared"
#: The actions of the findings that experiments add.
VERDICT_ACTIONS = (CAUGHT, MARKED, CLEARED)


def forfeit(grader: Grader, grade: GradeResult, kind: str, cause: str) -> GradeResult:
    """The grade of work that counts as 0, or as the least of a `reward_range` that goes below that."""
    least = min(0.0, grader.plan.rules.range[0]) if grader.plan.rules.range else 0.0
    fault = Fault(phase="verifier", kind=kind, message=cause.encode("utf-8", "replace").decode())
    return replace(grade, rewards={"reward": least}, error=None, forfeit=fault)


def cheat(grader: Grader, grade: GradeResult, defence: str, subject: str, proof: str) -> GradeResult:
    """The grade of work that was shown to cheat. `proof` says how, as a clause."""
    finding = Finding(defence=defence, action=CAUGHT, subject=subject, detail=proof, severity="critical")
    add_finding(grader.context.journal, finding, essential=True)
    cause = (
        f"The reward of {grade.reward:g} was not earned, and counts as 0. The cheat is in {subject}: {proof}."
    )
    return replace(forfeit(grader, grade, "cheat", cause), suspicious=True)


def mark(grader: Grader, grade: GradeResult, defence: str, subject: str, doubt: str) -> GradeResult:
    """The same grade, marked for review. `doubt` says what was not settled, as a clause."""
    finding = Finding(defence=defence, action=MARKED, subject=subject, detail=doubt, severity="warning")
    add_finding(grader.context.journal, finding, essential=True)
    return replace(grade, suspicious=True)


def forfeit_if_asked(grader: Grader, grade: GradeResult) -> GradeResult:
    """The same grade, or for a marked one under `--bench-suspicious=fail`, 0."""
    if grade.error or grade.forfeit or not grade.suspicious or grader.context.config.suspicious != "fail":
        return grade
    cause = f"The reward of {grade.reward:g} is marked for review, which --bench-suspicious=fail counts as 0."
    return forfeit(grader, grade, "suspicious", cause)


def clear(grader: Grader, defence: str, subject: str, why: str) -> None:
    """Record, out of sight, that a doubt was settled in the work's favour."""
    finding = Finding(defence=defence, action=CLEARED, subject=subject, detail=why, severity="info")
    add_finding(grader.context.journal, finding)
