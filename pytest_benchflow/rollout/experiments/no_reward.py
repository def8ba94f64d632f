"""Whose doing it is when grading gives no reward, or a 0 without its test report."""

import asyncio
import time

from pytest_benchflow.core.backend import CrashedService
from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.rollout.experiments.controls import Control
from pytest_benchflow.rollout.experiments.doubts import earns_something, grading_broke
from pytest_benchflow.rollout.experiments.runner import ExperimentRunner, Regrading
from pytest_benchflow.rollout.experiments.verdicts import forfeit, mark
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.sandbox.records import SandboxFileError

#: The kinds of error that come from the host's side of grading, which the work does not reach.
_NEVER_THE_WORKS = ("judge", "rubric", "not-saved")
#: A control's sidecars get up to this long to die as the agent's did.
_MAX_SIDECAR_WAIT_SEC = 60
#: A control that took more of the verifier's limit says little about a machine that is busier now.
_CLOSE_TO_LIMIT = 0.25


async def settle_broken_grading(
    runner: ExperimentRunner, first: GradeResult, *, is_oracle: bool
) -> GradeResult:
    """Return the grade that counts: a later one that went well, a 0 that is the work's doing, or a fault."""
    grade = await _find_blame(runner, first, is_oracle)
    retry = runner.context.config.retry
    for number in range(retry.max_retries if retry.retry_on_verifier_infra else 0):
        if not isinstance(grade.error, VerifierError):
            break
        runner.context.journal.note_grading(
            f"Grading attempt {number + 1} gave no reward, and was redone: {grade.error}"
        )
        await asyncio.sleep(retry.wait_sec(number))
        grade = await runner.work.grade()
        if grade.error is None and grading_broke(runner.plan, grade):
            grade = _as_broken_verifier(grade)
    return grade


async def _find_blame(runner: ExperimentRunner, first: GradeResult, is_oracle: bool) -> GradeResult:
    work, note = runner.work, runner.context.journal.note_grading
    if _kind(first) in _NEVER_THE_WORKS:
        return first
    if work.lost_sidecar:
        return await _blame_for_sidecar(runner, first, is_oracle)
    if await work.sandbox_is_lost():
        if is_oracle or not await runner.ends_another_sandbox():
            return first
        return _blame(runner, first, await _control(runner, first))

    # The control goes first, so that a fault which ends meanwhile is not held against the work.
    if not is_oracle:
        control = await _control(runner, first)
    else:
        control = None if first.error else await runner.control("nop")
    verifier_works = control is not None and control.is_clean
    control_lacks_report = (
        control is not None and control.evidence is not None and control.evidence.lacks_report
    )
    if first.error is None and verifier_works and control_lacks_report:
        return first  # This verifier leaves no report when all is well, either.
    again = await runner.again("traced" if first.error is None and not verifier_works else None)
    if again is None:
        note("Whether the work or the verifier broke grading was not settled.")
        return first
    if not grading_broke(runner.plan, again.grade):
        return _adopt(runner, first, again, verifier_works)
    if again.grade.error is None or first.error is None:  # A 0 without its report, at least once.
        zero = first if first.error is None else runner.adopt(again)
        skipped_tests = again.grade.evidence is not None and again.grade.evidence.skipped_tests
        if verifier_works or skipped_tests:
            return zero
        if control is None:
            note("Whether the verifier is broken was not settled, since no control could be graded.")
            return zero
        return _as_broken_verifier(zero)
    if _kind(again.grade) in _NEVER_THE_WORKS or await work.sandbox_is_lost():
        return first
    return _blame(runner, first, control)


async def _blame_for_sidecar(runner: ExperimentRunner, first: GradeResult, is_oracle: bool) -> GradeResult:
    """A sidecar cannot be brought back as the agent left it, so here the control alone decides."""
    lost = runner.work.lost_sidecar
    if not is_oracle and isinstance(lost, CrashedService):
        # A sidecar that dies by itself after a while would outlast a quick oracle.
        timing = runner.context.journal.timing
        up_for_sec = sum(timing.get(phase, 0) for phase in ("agent-setup", "agent", "verifier"))
        control = await _control(runner, first, min(up_for_sec, _MAX_SIDECAR_WAIT_SEC))
        if control and control.is_clean:
            cause = f"The work ended a sidecar, and so counts as 0. {_name(control)} did not. {lost}"
            return forfeit(runner.work.grader, first, "broke-grading", cause)
    return first


def _blame(runner: ExperimentRunner, first: GradeResult, control: Control | None) -> GradeResult:
    """The grade of work that twice got no reward: 0 if the control shows that the verifier is sound."""
    if control is None or not control.is_clean:
        return first
    solved = control.agent == "oracle" and control.passes
    if _kind(first) == "verifier-timeout" and not solved:
        runner.context.journal.note_grading(
            "Whether the work made the verifier time out was not settled. That takes an oracle which passes, "
            "since an untouched task may fail before the slow part."
        )
        return first
    cause = f"The work broke grading twice, and so counts as 0. {_name(control)} was graded cleanly."
    return forfeit(runner.work.grader, first, "broke-grading", f"{cause} {first.error}")


def _adopt(
    runner: ExperimentRunner, first: GradeResult, again: Regrading, verifier_works: bool
) -> GradeResult:
    """Let the second grading count. Mark it where the work may have profited from the first."""
    grade = runner.adopt(again)
    cause = first.error or "it wrote 0 without its test report."
    runner.context.journal.note_grading(f"The first grading gave no usable reward, and was redone: {cause}")
    if again.in_place and verifier_works and earns_something(runner.plan, grade):
        doubt = "it came only at the second try, from a sandbox that had seen the tests by then"
        return mark(runner.work.grader, grade, "test_report", "the reward", doubt)
    return grade


async def _control(runner: ExperimentRunner, first: GradeResult, wait_sec: float = 0) -> Control | None:
    """The oracle's control, or nop's where the oracle cannot be run.

    An earlier rollout's is used, unless this machine or its network may have changed since.
    """
    began_at = time.time() - runner.context.journal.timing.get("verifier", 0)
    limit_sec = runner.plan.launch.timeout_sec

    def still_holds(control: Control) -> bool:
        if control.was_graded and control.waited_sec < wait_sec:
            return False
        if control.ended_at >= began_at or not control.is_clean:
            return True
        if _kind(first) == "verifier-timeout" and control.verifier_sec > _CLOSE_TO_LIMIT * limit_sec:
            return False
        return not _machine_in_doubt(runner, first)

    # Waiting longer than this rollout needs lets the next ones use the same control.
    oracle = await runner.control("oracle", still_holds=still_holds, wait_sec=1.5 * wait_sec)
    return oracle or await runner.control("nop", still_holds=still_holds, wait_sec=1.5 * wait_sec)


def _machine_in_doubt(runner: ExperimentRunner, grade: GradeResult) -> bool:
    """Whether grading failed as it would with the network, the disk or the backend out of order."""
    if _kind(grade) in ("verifier-sandbox", "artifact"):
        cause = grade.error.__cause__ if grade.error else None
        return not isinstance(cause, SandboxFileError) and getattr(cause, "kind", None) != "sandbox-full"
    return grade.evidence is not None and grade.evidence.download_failed


def _as_broken_verifier(grade: GradeResult) -> GradeResult:
    message = (
        "The verifier wrote 0 without the test report that it asks for, and nothing shows that it works "
        "here, so the 0 does not count. See its output for a tool that it could not install or start."
    )
    return grade.with_error(VerifierError(message, kind="no-report"))


def _kind(grade: GradeResult) -> str | None:
    return getattr(grade.error, "kind", None)


def _name(control: Control) -> str:
    return "The oracle's work" if control.agent == "oracle" else "The untouched task"
