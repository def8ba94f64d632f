"""One attempt at a rollout: its folder, what it must clean up, and its result.

Phases return what they found, and `Attempt` alone puts that into the result. `run`, `TaskRuntime`, `regrade`,
`build` and hosted environments each work inside one.
"""

import asyncio
import shlex
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from pytest_benchflow import __version__
from pytest_benchflow.agents.solutions import solution_in
from pytest_benchflow.core import layout
from pytest_benchflow.core.additions import added_secrets
from pytest_benchflow.core.backend import ProviderSettings, SandboxProvider
from pytest_benchflow.core.config import Conditions, RetryConfig, RolloutConfig, RunSettings
from pytest_benchflow.core.consent import check_consents
from pytest_benchflow.core.continuation import EarlierCalls, EarlierLogs
from pytest_benchflow.core.errors import (
    BenchError,
    NotApplicableError,
    TaskError,
    UnsupportedError,
    VerifierError,
)
from pytest_benchflow.core.job import new_job_id
from pytest_benchflow.core.journal import Journal, Observer
from pytest_benchflow.core.open_files import raise_open_file_limit
from pytest_benchflow.core.records import RewardEvent, StoredConfig
from pytest_benchflow.core.redacted_fields import redact_record
from pytest_benchflow.core.result import (
    Fault,
    RolloutResult,
    StepRecord,
    usage_of_earlier_attempts,
    write_result,
)
from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.core.trajectory import write_atif
from pytest_benchflow.core.user_code import describe_exception, stray_cancellation_error
from pytest_benchflow.models.proxy.model_proxy import ModelProxy
from pytest_benchflow.rollout.additions import task_with_additions, with_additions_read
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.context_root import without_stored_solutions
from pytest_benchflow.rollout.earlier_attempts import find_earlier_logs
from pytest_benchflow.rollout.folders import folder_of, prepare_folder, with_folder_names
from pytest_benchflow.rollout.grading_notes import store_grading_notes
from pytest_benchflow.rollout.phase_results import GradeResult, TurnsResult
from pytest_benchflow.rollout.rubric_labels import copy_labels_to_review
from pytest_benchflow.rollout.steps import StepContext, combine_rewards
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.registry import get_provider
from pytest_benchflow.sandbox.sweep import hold_job
from pytest_benchflow.tasks.digest import task_digest
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.model import ResolvedStep, Task
from pytest_benchflow.tasks.published import dataset_fields
from pytest_benchflow.tasks.solutions import StoredSolution

_T = TypeVar("_T")
#: The kind of the fault in `ungraded.json`.
CUT_OFF = "cut-off"
#: The settings that `config.json` leaves out: Python objects, and the folder's own place.
_NOT_STORED = {"user", "rubric", "pre_agent_hooks", "jobs_dir", "job_name", "rollout_name"}


@dataclass(frozen=True)
class CallerContext:
    """What a job or the plugin passes to a rollout besides its config. It is never stored."""

    #: The label on the rollout's sandboxes, by which they are found if the caller dies.
    job_id: str | None = None
    #: Sees the rollout's phases and output as they happen.
    observer: Observer | None = None
    #: In place of loading the config's `task_path`.
    task: Task | None = None
    #: In place of the backend that the config names.
    provider: SandboxProvider | None = None
    #: Whether the caller can skip a control that does not apply. If not, a cheat is graded all the same.
    may_skip: bool = False
    #: Is given the agent's sandbox in place of its removal, for a person to look at, and must then stop it.
    take_sandbox: Callable[[LiveSandbox], Awaitable[None]] | None = None
    #: Another rollout's calls, which answer this one's as far as they can.
    earlier_calls: EarlierCalls | None = None
    #: Why the agent runs again, where an earlier one had finished and was only to be graded again.
    not_regraded: str | None = None
    #: Is given each step as the agent left it, before that is saved and graded.
    before_grading: Callable[[StepContext], Awaitable[None]] | None = None
    #: The job whose cap holds, where the rollout's folder lies elsewhere.
    job_dir: Path | None = None
    #: The id of the job's present run, which all of its workers share.
    run_id: str | None = None


class Attempt:
    """One try at a rollout, and the only object that changes its result.

    The result starts as `errored`, and is filled in as the phases return. As an `async with` block, an
    attempt turns any error into the result's fault, cleans up, and writes `result.json`. Only a cancelled one
    writes none, so that a resumed job takes the rollout up again.
    """

    #: The task as its folder has it, from `open_context` on. The context's task has the run's additions too.
    written_task: Task

    def __init__(self, config: RolloutConfig, caller: CallerContext | None = None) -> None:
        self._caller = caller or CallerContext()
        self.config = config = with_folder_names(with_additions_read(config))
        self.journal = Journal(folder_of(config), self._caller.observer)
        self.journal.redactor.add_env(config.agent_env)
        for secret in added_secrets(config):
            self.journal.redactor.add(secret)
        self.journal.redactor.add_own_names(str(config.task_path.absolute()))
        self.result = RolloutResult(
            runner_version=__version__,
            task=config.task_path.absolute().name,
            task_path=str(config.task_path.absolute()),
            dataset=config.dataset,
            agent=config.agent,
            model=config.model,
            variant=config.variant,
            skill_mode=config.skill_mode,
            policy_step=config.policy_step,
            trial=config.trial,
            outcome="errored",
            threshold=config.threshold,
            sandbox=config.sandbox,
            overrides=overrides_of(config),
            rollout_dir=self.journal.folder,
            branch=self._caller.earlier_calls.branch if self._caller.earlier_calls else None,
        )
        if why := self._caller.not_regraded:
            self.result.not_regraded = why = why.replace(" Run the rollout again.", "")
            self.journal.note(f"Its agent ran again, as the earlier work could not be regraded. {why}")
        self._job_id = self._caller.job_id or new_job_id()
        self._cleanup = AsyncExitStack()
        self._sandbox: LiveSandbox | None = None
        self._proxy: ModelProxy | None = None
        self._earlier_logs: EarlierLogs | None = None
        self._forfeit: Fault | None = None
        self._started = time.monotonic()

    @property
    def only_rebuilds(self) -> bool:
        """Whether the agents are to repeat an earlier rollout's log, and never call a model."""
        return self._earlier_logs is not None and not self._earlier_logs.live

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        error = stray_cancellation_error(error) or error
        if isinstance(error, Exception):
            self.fail(error)
        elif error is not None:
            await self.clean_up()
            return False
        await self.finish()
        return True

    # Beginning

    def claim_folder(self) -> None:
        """Make the rollout's folder, move an earlier attempt's files aside, and write `config.json`."""
        self.result.attempt = prepare_folder(self.journal.folder)
        self.store_config()
        self._earlier_logs = find_earlier_logs(
            self.journal.folder, self._caller.earlier_calls, continues=self.config.continue_rollouts
        )

    def store_config(self) -> None:
        """Write `config.json`, with as much of the rollout's identity as is known."""
        settings = self.config.model_dump(mode="json", exclude=_NOT_STORED, exclude_defaults=True)
        stored = StoredConfig(config=settings, identity=self.result.identity)
        self.journal.write(
            layout.CONFIG, stored.model_dump(exclude=None if stored.identity else {"identity"})
        )

    def start_from(self, stored: RolloutResult, notes: list[str]) -> None:
        """Take a stored result as this attempt's, to grade it again. Of its notes, keep only `notes`."""
        self.result = stored.model_copy(deep=True)
        self.journal.notes += notes
        self.journal.findings += stored.findings

    async def open_context(self, recording_suffix: str = "") -> RolloutContext:
        """Load the task, reach the backend, and return what the phases need.

        `recording_suffix` keeps the recording of a fork's continuation apart from its parent's.
        """
        config = self.config
        self._cleanup.enter_context(hold_job(self._job_id))
        raise_open_file_limit()
        scratch = self._cleanup.enter_context(scratch_folder())
        check_consents(config.allow)
        if config.dataset:
            self.record(**await asyncio.to_thread(dataset_fields, config.dataset, config.task_path))
        self.written_task = task = self._caller.task or load_task(config.task_path)
        self.record(task=task.name, task_path=str(task.path))
        self.journal.redactor.add_own_names(task.name)
        self.record(task_digest=await asyncio.to_thread(task_digest, task.path, config.context_root))
        self._expect_stored_reward(task)
        if task.unsupported:
            raise UnsupportedError(f"{task.manifest}: cannot run. {' '.join(task.unsupported)}")
        provider = self._caller.provider or provider_for(config)
        self.record(task_image=provider.capabilities.task_image)
        await provider.check()
        proxy = self.open_proxy(self._recording_name(task) + recording_suffix)
        if config.context_root and config.context_root.is_dir() and task.dockerfile:
            places = (config.context_root, task.dockerfile, scratch / "context-root", config.jobs_dir)
            root = await asyncio.to_thread(without_stored_solutions, *places)
            config = config.model_copy(update={"context_root": root})
        if self._caller.take_sandbox and "keep" in provider.capabilities.features:
            # The phases then leave the sandbox up, and ready for a person to enter.
            config = config.model_copy(update={"keep": True})
        return RolloutContext(
            task_with_additions(task, config, self.journal),
            config,
            self.journal,
            provider,
            self._job_id,
            proxy,
            scratch,
            self._remove_at_end,
            self._caller.may_skip,
            run_id=self._caller.run_id,
        )

    def _expect_stored_reward(self, task: Task) -> None:
        """Record what a stored solution should get. A broken one is left to its agent's preflight."""
        if name := solution_in(self.config.agent):
            with suppress(TaskError):
                reward = StoredSolution.read(task.path, name).reward
                expected = "passed" if reaches(reward, self.result.threshold) else "failed"
                self.record(expected_reward=reward, expected=expected)

    def open_proxy(self, recording_name: str) -> ModelProxy:
        """Make the rollout's model proxy, which closes with the attempt.

        An attempt that errored or was cancelled does not replace an earlier recording of that name.
        """
        proxy = ModelProxy(
            self.config,
            self.journal,
            job_dir=self._caller.job_dir or self.journal.folder.parent,
            key=recording_name,
            task_path=self.config.task_path.absolute(),
            earlier_logs=self._earlier_logs,
        )
        self._cleanup.push_async_callback(lambda: proxy.close(finished=self.result.outcome != "errored"))
        self._proxy = proxy
        return proxy

    def _recording_name(self, task: Task) -> str:
        result = self.result
        parts = [task.path.name, result.variant or result.agent, result.model, result.skill_mode]
        if self.config.trial > 1:
            parts.append(f"t{self.config.trial:02}")
        return "__".join(part for part in parts if part)

    def _remove_at_end(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox

    # Recording what the phases return

    def record(self, **fields: Any) -> None:
        """Set fields of the result."""
        for name, value in fields.items():
            setattr(self.result, name, value)

    def record_steps(self, task: Task) -> None:
        """List the task's steps in the result, each as not yet reached."""
        names = [step.name for step in task.resolved_steps if step.name]
        self.result.steps = [StepRecord(name=name, reached=False) for name in names]

    def record_turns(self, turns: TurnsResult) -> None:
        """Record how a step's turns ended. Of the agent's own failures, the first one stays."""
        self.record(n_prompts=turns.n_prompts, agent_exit_code=turns.exit_code)
        if turns.agent_error and not self.result.agent_fault:
            self.result.agent_fault = Fault.of(turns.agent_error)

    def record_grade(self, step: ResolvedStep, grade: GradeResult) -> None:
        """Record what grading a step found, whether or not it gave a reward."""
        result = self.result
        result.verifier_exit_code = grade.exit_code
        result.checks += grade.checks or []
        result.isolation = grade.isolation or result.isolation
        result.verifier_cache = grade.verifier_cache or result.verifier_cache
        result.experiments += grade.experiments
        result.suspicious |= grade.suspicious
        self._forfeit = grade.forfeit
        for record in result.steps:
            if record.name == step.name:
                record.reached, record.suspicious = True, grade.suspicious
                record.rewards = grade.rewards or record.rewards

    def score_steps(self, context: RolloutContext, step_rewards: Sequence[dict[str, float]]) -> None:
        """Score the rollout by the steps that were graded, or by the last alone where that forfeits all."""
        if self._forfeit:
            self.score(step_rewards[-1]["reward"], step_rewards[-1])
        else:
            self.score(*combine_rewards(context, step_rewards))

    @property
    def is_forfeited(self) -> bool:
        """Whether grading has found that the rollout counts as 0."""
        return self._forfeit is not None

    def score(self, reward: float, rewards: dict[str, float], *, passes: bool | None = None) -> None:
        """Give the rollout its reward. Unless `passes` says, the threshold decides whether it has passed."""
        passes = reaches(reward, self.result.threshold) if passes is None else passes
        outcome = "passed" if passes and not self._forfeit else "failed"
        fault = self._forfeit or self.result.agent_fault
        self.record(outcome=outcome, reward=reward, rewards=rewards, fault=fault)
        self.journal.append(layout.REWARD_EVENTS, asdict(RewardEvent("terminal", reward, "verifier")))

    def fail(self, error: Exception) -> None:
        """Leave the rollout without a reward: `unscored` for a verifier's error, and else `errored`."""
        outcome = "unscored" if isinstance(error, VerifierError) else "errored"
        explained = error if isinstance(error, BenchError) else self._explain_unexpected(error)
        self.record(outcome=outcome, reward=None, rewards=None, fault=Fault.of(explained))

    def _explain_unexpected(self, error: Exception) -> BenchError:
        if isinstance(error, OSError) and error.strerror:
            place = error.filename or self.journal.folder
            return BenchError(
                f"{place}: {error.strerror}. Mend that on this machine, then resume.", kind="host"
            )
        with suppress(OSError), self.journal.log(layout.TRACEBACK, None) as log:
            log("".join(traceback.format_exception(error)).encode("utf-8", "replace"))
        return BenchError(
            f"Unexpected {describe_exception(error)}. "
            f"Please report it, with the rollout's {layout.TRACEBACK}."
        )

    # Ending

    async def finish(self) -> RolloutResult:
        """Clean up and store the result, even if cancelled meanwhile: finished work is never lost."""
        return await _run_to_end(self._finish())

    async def clean_up(self) -> None:
        """Remove the sandbox and close the proxy, even if cancelled meanwhile. This stores no result."""
        await _run_to_end(self._clean_up())

    def store_ungraded(self, step: ResolvedStep) -> None:
        """Write `ungraded.json`, to say that the agent has finished `step`, its last, and need not run again.

        A control costs nothing to run again, and has no such file.
        """
        if self.result.control or self.only_rebuilds:
            return
        fault = Fault(phase="verifier", kind=CUT_OFF, message="Its grading was cut off.", retryable=True)
        steps = [
            each.model_copy(update={"reached": True}) if each.name == step.name else each
            for each in self.result.steps
        ]
        so_far = {"outcome": "unscored", "fault": fault, "steps": steps}
        result = self.result.model_copy(update=so_far | self._measured() | self._journalled())
        store_grading_notes(self.journal)
        write_result(self._without_secrets(result), self.journal.folder, layout.UNGRADED)

    async def store_result(self) -> RolloutResult:
        """Take the secrets out of the result, and write the trajectory and then, last, `result.json`."""
        self.record(**self._journalled())
        self.result = self._without_secrets(self.result)
        try:
            await asyncio.to_thread(write_atif, self.result)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            # It is built from model calls, whose form a secret that is spelled like a part of them breaks.
            note = f"{layout.ATIF} was not written, as the logs cannot be read ({type(error).__name__})."
            self.result.notes.append(note)
        store_grading_notes(self.journal)
        copy_labels_to_review(self.result)
        write_result(self.result, self.journal.folder)
        if self.result.outcome != "errored":
            (self.journal.folder / layout.UNGRADED).unlink(missing_ok=True)
        return self.result

    def _journalled(self) -> dict[str, Any]:
        """The fields of the result that the journal has gathered."""
        drift = self.result.replay_drift or self.journal.replay_drift
        return {"notes": self.journal.notes, "findings": self.journal.findings, "replay_drift": drift}

    def _measured(self) -> dict[str, Any]:
        """The fields of the result that say what the attempt has used so far."""
        timing = {**self.journal.timing, "total": round(time.monotonic() - self._started, 3)}
        fields: dict[str, Any] = {"n_tool_calls": self.journal.n_tool_calls, "timing": timing}
        if proxy := self._proxy:
            fields |= {"usage": proxy.usage, "judge_usage": proxy.judge_usage}
            fields |= {"provider_waits": proxy.provider_waits, "other_models": proxy.other_models}
            fields["continued"] = proxy.continued or self.result.continued
        return fields

    def _without_secrets(self, result: RolloutResult) -> RolloutResult:
        redacted = redact_record(self.journal.redactor, layout.RESULT, result.model_dump(mode="python"))
        return RolloutResult.model_validate(redacted)

    async def _finish(self) -> RolloutResult:
        is_skipped = self.result.fault is not None and self.result.fault.kind == NotApplicableError.kind
        if self._sandbox and self.config.keep and not (self.result.as_expected or is_skipped):
            with suppress(BenchError):
                self.record(kept=shlex.join(await self._sandbox.keep()))
                self._sandbox = None
        if self._sandbox and self._caller.take_sandbox:
            await self._caller.take_sandbox(self._sandbox)
            self._sandbox = None
        await self._clean_up()
        if self.result.attempt > 1:
            discarded = await asyncio.to_thread(usage_of_earlier_attempts, self.journal.folder)
            self.record(discarded_usage=discarded)
        self.record(**self._measured())
        try:
            await self.store_result()
        except OSError as error:
            self.fail(error)
        return self.result

    async def _clean_up(self) -> None:
        if self._sandbox:
            self._cleanup.push_async_callback(self._sandbox.stop)
            self._sandbox = None
        try:
            with self.journal.phase("teardown"):
                await self._cleanup.aclose()
        except Exception as error:
            self.journal.note(f"Cleaning up failed ({error}). Run `pytest-benchflow clean`.")


def provider_for(config: RunSettings) -> SandboxProvider:
    """The sandbox backend that the settings name."""
    settings = ProviderSettings(
        config.sandbox_options, config.ca_bundle, config.image_cache, config.image_budget_gb
    )
    return get_provider(config.sandbox, settings)


def overrides_of(config: RolloutConfig) -> dict[str, Any]:
    """The settings that can change a reward and are not at their defaults: a result's `overrides`."""
    names = set(Conditions.model_fields) - {"sandbox"}
    return config.model_dump(mode="json", include=names, exclude_defaults=True)


async def with_retries(
    run_attempt: Callable[[], Awaitable[RolloutResult]], retry: RetryConfig
) -> RolloutResult:
    """Run an attempt, and another after each fault that was not the agent's doing, as `retry` allows."""
    result = await run_attempt()
    for number in range(retry.max_retries):
        if not _worth_retrying(result, retry):
            break
        await asyncio.sleep(retry.wait_sec(number))
        result = await run_attempt()
    return result


def _worth_retrying(result: RolloutResult, retry: RetryConfig) -> bool:
    if result.outcome == "unscored":
        return retry.rerun_unscored
    if result.outcome != "errored" or result.fault is None or not result.fault.retryable:
        return False
    if result.fault.phase == "agent-setup":
        return retry.retry_on_install
    if result.fault.phase == "agent":
        return retry.retry_on_api_error
    return retry.retry_on_infra


async def _run_to_end(work: Coroutine[Any, Any, _T]) -> _T:
    """Wait for `work` to end, and only then pass on a cancellation."""
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return task.result()
