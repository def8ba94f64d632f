"""Choosing the control that can show whether a verifier works on this machine now."""

from pytest_benchflow.rollout.experiments.controls import Control
from pytest_benchflow.rollout.experiments.runner import ExperimentRunner
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.sandbox.records import SandboxFileError

#: A control that took more of the verifier's limit says little about a machine that is busier now.
_CLOSE_TO_LIMIT = 0.25


async def recent_control(runner: ExperimentRunner, first: GradeResult, wait_sec: float = 0) -> Control | None:
    """The oracle's control, or nop's where the oracle cannot be run.

    An earlier rollout's is used, unless this machine or its network may have changed since.
    """

    def is_new(control: Control) -> bool:
        return control.ended_at >= runner.began_at

    def still_holds(control: Control) -> bool:
        if control.was_graded and control.waited_sec < wait_sec:
            return False
        close_to_limit = control.verifier_sec > _CLOSE_TO_LIMIT * runner.plan.launch.timeout_sec
        timed_out = first.error_kind == "verifier-timeout"
        return is_new(control) or not (control.is_clean and timed_out and close_to_limit)

    # Waiting longer than this rollout needs lets the next ones use the same control.
    oracle = await runner.control("oracle", still_holds=still_holds, wait_sec=1.5 * wait_sec)
    control = oracle or await runner.control("nop", still_holds=still_holds, wait_sec=1.5 * wait_sec)
    if control is None or is_new(control) or not control.is_clean or not _machine_in_doubt(runner, first):
        return control
    # The untouched task can show that the verifier still works, without the oracle's running again.
    untouched = await runner.control("nop", still_holds=is_new)
    if oracle is None:
        return untouched
    if untouched and untouched.is_clean and untouched.met_failed_download <= oracle.met_failed_download:
        return oracle
    return await runner.control("oracle", still_holds=is_new, wait_sec=1.5 * wait_sec)


def _machine_in_doubt(runner: ExperimentRunner, grade: GradeResult) -> bool:
    """Whether grading may have failed because the network, the disk or the backend is out of order."""
    if grade.error_kind in ("verifier-sandbox", "artifact"):
        cause = grade.error.__cause__ if grade.error else None
        return not isinstance(cause, SandboxFileError) and getattr(cause, "kind", None) != "sandbox-full"
    # A download can fail without a word.
    return runner.plan.hints.may_download or (grade.evidence is not None and grade.evidence.download_failed)
