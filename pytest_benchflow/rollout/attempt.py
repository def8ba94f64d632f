"""One attempt's frame: its folder, what it must clean up, and the result that it always ends with."""

import asyncio
import shlex
import time
import traceback
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from pytest_benchflow import __version__
from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import ProviderSettings, SandboxProvider
from pytest_benchflow.core.calling import describe
from pytest_benchflow.core.config import Conditions, RolloutConfig, RunSettings
from pytest_benchflow.core.consent import check_consents
from pytest_benchflow.core.errors import BenchError, UnsupportedError, VerifierError
from pytest_benchflow.core.job import new_job_id
from pytest_benchflow.core.journal import Journal, Observer
from pytest_benchflow.core.open_files import allow_open_files
from pytest_benchflow.core.records import RewardEvent, StoredConfig
from pytest_benchflow.core.result import Fault, RolloutResult
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.core.trajectory import write_atif
from pytest_benchflow.models.proxy.model_proxy import ModelProxy
from pytest_benchflow.rollout.folders import claim, folder_of, placed
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.registry import get_provider
from pytest_benchflow.sandbox.sweep import hold_job
from pytest_benchflow.tasks.digest import task_digest
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.model import Task

_T = TypeVar("_T")
_NOT_STORED = {"user", "rubric", "pre_agent_hooks", "jobs_dir", "job_name", "rollout_name"}


def provider_for(config: RunSettings) -> SandboxProvider:
    settings = ProviderSettings(config.sandbox_options, config.ca_bundle, config.image_cache)
    return get_provider(config.sandbox, settings)


def config_from(given: object, field: str, settings: dict[str, Any]) -> RolloutConfig:
    """`settings` on top of `given`, which is a config or else the value of `field`."""
    if not isinstance(given, RolloutConfig):
        return RolloutConfig(**{field: given, **settings})
    if not settings:
        return given
    changes = RolloutConfig(**{"task_path": given.task_path, **settings})
    return given.model_copy(update={name: getattr(changes, name) for name in changes.model_fields_set})


@dataclass(frozen=True)
class CallerContext:
    """What a job or the plugin adds to a config. `task` and `provider` replace those that it names."""

    job_id: str | None = None
    observer: Observer | None = None
    task: Task | None = None
    provider: SandboxProvider | None = None


class Attempt:
    """`result` starts as errored, and is filled in as the phases go."""

    def __init__(self, config: RolloutConfig, caller: CallerContext | None = None) -> None:
        self._caller = caller = caller or CallerContext()
        self.config = config = placed(config)
        self.journal = Journal(folder_of(config), caller.observer)
        self.journal.redactor.add_env(config.agent_env)
        self.sandbox: LiveSandbox | None = None
        self.result = RolloutResult(
            runner_version=__version__,
            task=config.task_path.absolute().name,
            task_path=str(config.task_path.absolute()),
            dataset=config.dataset,
            agent=config.agent,
            model=config.model,
            variant=config.variant,
            skill_mode=config.skill_mode,
            trial=config.trial,
            outcome="errored",
            threshold=config.threshold,
            sandbox=config.sandbox,
            overrides=_overrides(config),
            rollout_dir=self.journal.folder,
        )
        self._job_id = caller.job_id or new_job_id()
        self._stack = AsyncExitStack()
        self._proxy: ModelProxy | None = None
        self._start = time.monotonic()

    def claim_folder(self) -> None:
        self.result.attempt = claim(self.journal.folder)
        stored = self.config.model_dump(mode="json", exclude=_NOT_STORED, exclude_defaults=True)
        self.journal.write(layout.CONFIG, StoredConfig(config=stored).model_dump())

    async def open_scope(self, branch: str = "") -> Scope:
        """Load the task, and reach the backend. `branch` keeps a continuation's recording apart."""
        config, result = self.config, self.result
        self._stack.enter_context(hold_job(self._job_id))
        allow_open_files()
        scratch = self._stack.enter_context(scratch_folder())
        check_consents(config.allow)
        task = self._caller.task or load_task(config.task_path)
        result.task, result.task_path = task.name, str(task.path)
        result.task_digest = await asyncio.to_thread(task_digest, task.path, config.context_root)
        if task.unsupported:
            raise UnsupportedError(f"{task.manifest}: cannot run. {' '.join(task.unsupported)}")
        provider = self._caller.provider or provider_for(config)
        result.task_image = provider.capabilities.task_image
        await provider.check()
        key = "__".join(
            filter(None, (task.path.name, result.variant or result.agent, result.model, result.skill_mode))
        )
        key += f"__t{config.trial:02}" if config.trial > 1 else ""
        proxy = self._open_proxy(key + branch)
        return Scope(task, config, self.journal, provider, self._job_id, proxy, scratch)

    def _open_proxy(self, key: str) -> ModelProxy:
        """`key` names its recording, which a rollout that errored or was abandoned does not replace."""
        self._proxy = proxy = ModelProxy(
            self.config, self.journal, job_dir=self.journal.folder.parent, key=key
        )
        self._stack.push_async_callback(lambda: proxy.close(finished=self.result.outcome != "errored"))
        return proxy

    def score(self, reward: float, rewards: dict[str, float]) -> None:
        result = self.result
        result.reward, result.rewards, result.fault = reward, rewards, result.agent_fault
        result.outcome = "passed" if reward >= result.threshold else "failed"
        self.journal.append(layout.REWARD_EVENTS, asdict(RewardEvent("terminal", reward, "verifier")))

    def fail(self, error: Exception) -> None:
        result = self.result
        result.reward = result.rewards = None
        result.outcome = "unscored" if isinstance(error, VerifierError) else "errored"
        result.fault = Fault.of(error if isinstance(error, BenchError) else self._unforeseen(error))

    async def finish(self) -> RolloutResult:
        """Clean up and write the result, even if cancelled meanwhile: finished work is never lost."""
        return await _uninterrupted(asyncio.ensure_future(self._finish()))

    async def abandon(self) -> None:
        """Clean up and write no result, so that a resumed job runs the rollout again."""
        await _uninterrupted(asyncio.ensure_future(self._clean_up()))

    async def _finish(self) -> RolloutResult:
        result, journal = self.result, self.journal
        if self.sandbox and self.config.keep and result.outcome != result.expected:
            with suppress(BenchError):
                result.kept, self.sandbox = shlex.join(await self.sandbox.keep()), None
        await self._clean_up()
        if self._proxy:
            result.usage, result.judge_usage = self._proxy.usage, self._proxy.judge_usage
        result.n_tool_calls = journal.n_tool_calls or result.n_tool_calls
        result.notes, result.findings = journal.notes, journal.findings
        result.timing = {**result.timing, **journal.timing, "total": round(time.monotonic() - self._start, 3)}
        record = journal.redactor.value(result.model_dump(mode="python"))
        self.result = result = RolloutResult.model_validate(record)
        try:
            await asyncio.to_thread(write_atif, result)
            journal.write(layout.RESULT, {**record, "started_at": result.started_at.isoformat()})
        except OSError as error:
            self.fail(error)
        return result

    async def _clean_up(self) -> None:
        if self.sandbox:
            self._stack.push_async_callback(self.sandbox.stop)
            self.sandbox = None
        try:
            with self.journal.phase("teardown"):
                await self._stack.aclose()
        except Exception as error:
            self.journal.note(f"Cleaning up failed ({error}). Run `pytest-benchflow clean`.")

    def _unforeseen(self, error: Exception) -> BenchError:
        if isinstance(error, OSError) and error.strerror:
            place = error.filename or self.journal.folder
            return BenchError(
                f"{place}: {error.strerror}. Mend that on this machine, then resume.", kind="host"
            )
        with suppress(OSError), self.journal.log(layout.TRACEBACK, None) as log:
            log("".join(traceback.format_exception(error)).encode("utf-8", "replace"))
        return BenchError(
            f"Unexpected {describe(error)}. Please report it, with the rollout's {layout.TRACEBACK}."
        )


def _overrides(config: RolloutConfig) -> dict[str, Any]:
    return config.model_dump(
        mode="json", include=set(Conditions.model_fields) - {"sandbox"}, exclude_defaults=True
    )


async def _uninterrupted(task: "asyncio.Future[_T]") -> _T:
    """Wait for `task` to end, and only then pass on a cancellation."""
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return task.result()
