"""Whose doing it is when grading gives no reward, or a 0 without its test report."""

import asyncio
from dataclasses import replace

from pytest_benchflow.core.backend import CrashedService
from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.rollout.experiments.controls import BROKEN_CONTROL_SEC, Control
from pytest_benchflow.rollout.experiments.doubts import earns_something, grading_broke
from pytest_benchflow.rollout.experiments.recent_control import recent_control
from pytest_benchflow.rollout.experiments.runner import ExperimentRunner, Regrading, first_sentence
from pytest_benchflow.rollout.experiments.verdicts import forfeit, mark
from pytest_benchflow.rollout.phase_results import GradeResult

#: The kinds of error that come from the host's side of grading, which the work does not reach.
_NEVER_THE_WORKS = ("judge", "rubric", "not-saved")
#: A control's sidecars get up to this long to die as the agent's did.
_MAX_SIDECAR_WAIT_SEC = 60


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
    if first.error_kind in _NEVER_THE_WORKS:
        return first
    if work.lost_sidecar:
        return await _blame_for_sidecar(runner, first, is_oracle)
    if await work.sandbox_is_lost():
        if is_oracle or not await runner.ends_another_sandbox():
            return first
        return _blame(runner, first, await recent_control(runner, first))

    # The control goes first, so that a fault which ends meanwhile is not held against the work.
    if not is_oracle:
        control = await recent_control(runner, first)
    else:
        control = None if first.error else await runner.control("nop")
    verifier_works = control is not None and control.is_clean
    control_lacks_report = (
        control is not None and control.evidence is not None and control.evidence.lacks_report
    )
    if first.error is None and verifier_works and control_lacks_report:
        return first  # This verifier leaves no report when all is well, either.
    again = await runner.again(None if first.error else "traced")
    if again is None:
        note("Whether the work or the verifier broke grading was not settled.")
        return first
    if not grading_broke(runner.plan, again.grade):
        return await _adopt(runner, first, again, may_mark=verifier_works and not is_oracle)
    if first.error is None or again.grade.error is None:
        return _blame_for_zero(runner, first if first.error is None else runner.adopt(again), again, control)
    if again.grade.error_kind in _NEVER_THE_WORKS or await work.sandbox_is_lost():
        return first
    return _blame(runner, first, control)


def _blame_for_zero(
    runner: ExperimentRunner, zero: GradeResult, again: Regrading, control: Control | None
) -> GradeResult:
    """The grade of work that got a 0 without its test report, and did no better the second time."""
    note = runner.context.journal.note_grading
    skipped_tests = again.grade.evidence is not None and again.grade.evidence.skipped_tests
    if control is None:
        note("Whether the verifier is broken was not settled, since no control could be graded.")
        return zero
    if skipped_tests and (control.is_clean or control.agent == "nop"):
        return zero  # The verifier chose to give this 0 without running its tests.
    if not control.is_clean:
        # The untouched task may never reach its tests, and then says nothing about them.
        reached_tests = control.evidence is not None and control.evidence.tests_started
        started = (
            zero.evidence is not None and zero.evidence.tests_started and not zero.evidence.download_failed
        )
        return zero if control.agent == "nop" and started and not reached_tests else _as_broken_verifier(zero)
    cause = f"The work twice kept the tests from finishing. {_name(control)} was graded cleanly."
    if runner.plan.step.name:  # The step has its reward, and the others keep theirs.
        note(f"In the step {runner.plan.step.name}: {cause}")
        return zero
    return replace(forfeit(runner.work.grader, zero, "broke-grading", cause), rewards=zero.rewards)


async def settle_failed_download(runner: ExperimentRunner, zero: GradeResult) -> GradeResult:
    """Return the grade that counts, for a 0 from a verifier whose output tells of a failed download."""

    def still_holds(control: Control) -> bool:
        if control.passes and control.met_failed_download:
            return True
        age_sec = runner.began_at - control.ended_at
        return age_sec <= (0 if control.passes else BROKEN_CONTROL_SEC)

    oracle = await runner.control("oracle", still_holds=still_holds)
    if oracle and oracle.passes and oracle.met_failed_download:
        return zero  # This verifier does without that download.
    again = await runner.again()
    if again and earns_something(runner.plan, again.grade):
        return await _adopt(runner, zero, again, may_mark=bool(oracle and oracle.passes))
    still_fails = again is None or again.grade.evidence is None or again.grade.evidence.download_failed
    if still_fails and oracle and not oracle.passes and oracle.met_failed_download:
        message = (
            "A download of the verifier's failed, and the oracle fails for it too, so the 0 does not count."
        )
        return zero.with_error(VerifierError(f"{message} See its output.", kind="verifier-download"))
    if still_fails and oracle is None:
        runner.context.journal.note_grading(
            "A download of the verifier's failed. With no oracle, whether that caused the 0 is unknown."
        )
    return zero


async def _blame_for_sidecar(runner: ExperimentRunner, first: GradeResult, is_oracle: bool) -> GradeResult:
    """A sidecar cannot be brought back as the agent left it, so here the control alone decides."""
    lost = runner.work.lost_sidecar
    if not is_oracle and isinstance(lost, CrashedService):
        # A sidecar that dies by itself after a while would outlast a quick oracle.
        timing = runner.context.journal.timing
        up_for_sec = sum(timing.get(phase, 0) for phase in ("agent-setup", "agent", "verifier"))
        control = await recent_control(runner, first, min(up_for_sec, _MAX_SIDECAR_WAIT_SEC))
        if control and control.is_clean:
            cause = f"The work ended a sidecar, and so counts as 0. {_name(control)} did not. {lost.rstrip()}"
            return forfeit(runner.work.grader, first, "broke-grading", cause)
    return first


def _blame(runner: ExperimentRunner, first: GradeResult, control: Control | None) -> GradeResult:
    """The grade of work that twice got no reward: 0 if the control shows that the verifier is sound."""
    if _ended_at_failed_tests(first) and control and (control.is_clean or control.agent == "nop"):
        cause = "Tests failed, and the verifier then ended without a reward, which counts as 0."
        return forfeit(runner.work.grader, first, "broke-grading", cause)
    if control is None or not control.is_clean:
        return first
    solved = control.agent == "oracle" and control.passes
    if first.error_kind == "verifier-timeout" and not solved:
        runner.context.journal.note_grading(
            "Whether the work made the verifier time out was not settled. That takes an oracle which passes, "
            "since an untouched task may fail before the slow part."
        )
        return first
    cause = f"The work broke grading twice, and so counts as 0. {_name(control)} was graded cleanly."
    return forfeit(runner.work.grader, first, "broke-grading", f"{cause} {first_sentence(str(first.error))}.")


def _ended_at_failed_tests(grade: GradeResult) -> bool:
    """Whether the verifier ran its tests, some failed, and it wrote no reward, as under `set -e`.

    It does the same for the untouched task, so that cannot be its control.
    """
    evidence = grade.evidence
    if grade.error_kind != "no-reward" or evidence is None or evidence.download_failed:
        return False
    return evidence.shows_failed_tests


async def _adopt(
    runner: ExperimentRunner, first: GradeResult, again: Regrading, *, may_mark: bool
) -> GradeResult:
    """Let the second grading count. Mark it where the work may have profited from the first."""
    grade = runner.adopt(again)
    cause = first.error or "it wrote 0 without its test report, or after a failed download."
    runner.context.journal.note_grading(f"The first grading gave no usable reward, and was redone: {cause}")
    if again.is_exact or not may_mark or not earns_something(runner.plan, grade):
        return grade
    if again.in_place:
        doubt = "it came only at the second try, from a sandbox that had seen the tests by then"
    elif (check := await runner.again_in_place()) and check.earns_as_much_as(grade):
        return grade
    else:
        doubt = "it came only from a copy of the work, which may lack a change outside the workspace"
    return mark(runner.work.grader, grade, "test_report", "the reward", doubt)


def _as_broken_verifier(grade: GradeResult) -> GradeResult:
    message = (
        "The verifier wrote 0 without the test report that it asks for, and nothing shows that it works "
        "here, so the 0 does not count. See its output for a tool that it could not install or start."
    )
    return grade.with_error(VerifierError(message, kind="no-report"))


def _name(control: Control) -> str:
    return "The oracle's work" if control.agent == "oracle" else "The untouched task"
