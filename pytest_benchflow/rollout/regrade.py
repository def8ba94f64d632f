"""Scoring a finished rollout again, from what it saved, without running the agent."""

import asyncio
import shutil
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import BenchError, ConfigError, VerifierError
from pytest_benchflow.core.files import explain_invalid, read_text
from pytest_benchflow.core.records import StoredConfig
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.core.trajectory import write_atif
from pytest_benchflow.rewards.workspace.saved import MANIFEST, ArtifactManifest, SavedState, list_briefly
from pytest_benchflow.rollout import steps
from pytest_benchflow.rollout.artifacts import PUBLISHED, parcels_from
from pytest_benchflow.rollout.attempt import Attempt, CallerContext
from pytest_benchflow.rollout.environment import Blueprint, build_image, check_blueprint, open_sandbox
from pytest_benchflow.rollout.examiner import LIFETIME_MARGIN_SEC
from pytest_benchflow.rollout.folders import next_shelf
from pytest_benchflow.rollout.grading import Grade, Grader, stage_folder
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.rollout.setup import enter_stage, run_hooks
from pytest_benchflow.tasks.model import ResolvedStep

_Record = TypeVar("_Record", bound=BaseModel)
_REFUSED = "It was not regraded: "
#: How the notes start that describe a grading, and so go with it.
_GRADING_NOTES = ("The reward ", "The verifier gave ", "Grading attempt ", "Regraded ", _REFUSED)


async def regrade(
    rollout_dir: str | Path,
    *,
    config: RolloutConfig | None = None,
    caller: CallerContext | None = None,
    partial: bool = False,
) -> RolloutResult:
    """The new result. Where it cannot be regraded, the stored one, with a note that says why.

    A low reward is refused when some of the agent's work was not saved, unless `partial` accepts it.
    """
    folder = Path(rollout_dir)
    stored = stored_result(folder)
    try:
        return await score_again(stored, config or stored_config(folder), caller, partial=partial)
    except BenchError as error:
        notes = [note for note in stored.notes if not note.startswith(_REFUSED)]
        return stored.model_copy(update={"notes": [*notes, f"{_REFUSED}{error}"]})


def stored_result(folder: Path) -> RolloutResult:
    return _read(folder / layout.RESULT, RolloutResult).model_copy(update={"rollout_dir": folder.absolute()})


def stored_config(folder: Path, **changes: Any) -> RolloutConfig:
    values = _read(folder / layout.CONFIG, StoredConfig).config
    task_path = stored_result(folder).task_path or values.get("task_path")
    # Consent is the present user's to give, and is not taken from a file that someone else may have sent.
    return RolloutConfig(**{**values, "task_path": task_path, "allow": [], "scenes": [], **changes})


async def score_again(
    stored: RolloutResult,
    config: RolloutConfig,
    caller: CallerContext | None = None,
    *,
    partial: bool = False,
) -> RolloutResult:
    """Like `regrade`, but raises where it refuses. The earlier result is kept under `attempts/`."""
    folder = stored.rollout_dir.resolve()
    if stored.outcome == "errored":
        raise ConfigError("The rollout errored before it could be graded. Run it again with --bench-resume.")
    place = {"jobs_dir": folder.parent.parent, "job_name": folder.parent.name, "rollout_name": folder.name}
    # A recording of the judge's calls alone would replace the agent's.
    attempt = Attempt(config.model_copy(update={**place, "keep": False, "record": None}), caller)
    attempt.result = result = stored.model_copy(deep=True)
    attempt.journal.notes += [note for note in stored.notes if not note.startswith(_GRADING_NOTES)]
    attempt.journal.findings += stored.findings
    try:
        scope = await attempt.open_scope()
        await _Regrading(attempt, scope, stored, partial).run()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as cause:
        raise ConfigError(
            f"{folder}: what it saved cannot be read ({cause}). Run the rollout again."
        ) from None
    finally:
        await attempt.abandon()
    journal = attempt.journal
    result.notes, result.findings = journal.notes, journal.findings
    result.timing = {**stored.timing, "verifier": journal.timing.get("verifier", 0)}
    if scope.proxy.judge_usage:
        result.judge_usage = scope.proxy.judge_usage
    record = journal.redactor.value(result.model_dump(mode="json"))
    await asyncio.to_thread(write_atif, result)
    journal.write(layout.RESULT, record)
    return RolloutResult.model_validate(record)


class _Regrading:
    def __init__(self, attempt: Attempt, scope: Scope, stored: RolloutResult, partial: bool) -> None:
        self._attempt, self._scope, self._stored, self._partial = attempt, scope, stored, partial
        self._folder = scope.journal.folder
        self._grader = Grader(scope)
        reached = [step for step in stored.steps if step.reached]
        if [step.name for step in stored.steps] != [
            stage.name for stage in scope.task.resolved_steps if stage.name
        ]:
            raise ConfigError(f"{scope.task.manifest}: its steps have changed. Run the rollout again.")
        self._stage: ResolvedStep = scope.task.resolved_steps[max(0, len(reached) - 1)]
        self._earlier = [Grade((s.rewards or {}).get("reward", 0), s.rewards or {}, "") for s in reached[:-1]]

    async def run(self) -> None:
        scope, result, grader = self._scope, self._attempt.result, self._grader
        if (self._folder / layout.WORKSPACE_DIR).is_dir() and not (
            scope.config.rubric or scope.task.strategy
        ):
            raise ConfigError("A rubric scored it, and none was given now. Pass the rubric in the config.")
        separate = self._stage.verifier.environment_mode == "separate"
        state = self._artifacts_state() if separate else self._workspace_state()
        await grader.prepare()
        shelf = _Shelf(self._folder, stage_folder(self._folder, self._stage))
        try:
            grade = await (self._from_artifacts() if separate else self._from_workspace(state))
            self._accept(grade, state)
        except VerifierError as error:
            if error.retryable or state.missing:
                shelf.put_back()
                raise
            self._attempt.fail(error)
        except BaseException:
            shelf.put_back()
            raise
        result.attempt = shelf.number + 1
        result.verifier_exit_code, result.checks = grader.exit_code, grader.checks
        changed = (
            ", with a task that has changed since" if result.task_digest != self._stored.task_digest else ""
        )
        scope.journal.note(f"Regraded from the saved {'artifacts' if separate else 'workspace'}{changed}.")
        if lost := state.missing + state.doubts:
            scope.journal.note(f"Regraded without what was not saved: {'; '.join(lost)}.")
        if self._earlier:
            scope.journal.note(
                f"Regraded the step {self._stage.name} alone. Earlier steps keep their rewards."
            )

    def _accept(self, grade: Grade, state: SavedState) -> None:
        scope, stage = self._scope, self._stage
        if grade.reward < scope.config.threshold and state.missing and not self._partial:
            raise ConfigError(
                f"The reward would be {grade.reward:g}, perhaps only because this was not saved: "
                f"{'; '.join(state.missing)}. Run the rollout again, or accept the reward with --partial."
            )
        if stage is not scope.task.resolved_steps[-1] and steps.clears(stage, grade):
            raise ConfigError(f"The agent never got the steps after {stage.name}. Run the rollout again.")
        if stage.name:
            self._attempt.result.steps[len(self._earlier)].rewards = grade.rewards
        self._attempt.score(*steps.combine(scope.task, [*self._earlier, grade], scope.journal))

    def _workspace_state(self) -> SavedState:
        if not all((self._folder / name).is_file() for name in (layout.WORKSPACE, layout.SAVED_STATE)):
            raise ConfigError("Its workspace was not saved. Run it again with --bench-save-workspace.")
        state = _read(self._folder / layout.SAVED_STATE, SavedState)
        if state.step != self._stage.name:
            raise ConfigError(f"The saved workspace is that of the step {state.step}. Run the rollout again.")
        if state.hooks and not self._scope.config.pre_agent_hooks:
            state.missing.append("what the pre-agent hooks did")
        return state

    def _artifacts_state(self) -> SavedState:
        state, saved = SavedState(), self._manifest().artifacts
        sources = {each.source for each in saved}
        for each in self._stage.artifacts:
            if not any(source.endswith(each.source.removeprefix("./").rstrip("/")) for source in sources):
                state.missing.append(f"the artifact {each.source}, which the task did not list then")
        for artifact in saved:
            if altered := artifact.redacted + artifact.left_out + ["."] * (artifact.status == "failed"):
                state.missing.append(
                    f"all or part of {list_briefly(altered)} in the artifact {artifact.source}"
                )
        return state

    def _manifest(self) -> ArtifactManifest:
        file = self._artifacts() / MANIFEST
        if not file.is_file():
            raise ConfigError("Its artifacts were not saved. Run the rollout again.")
        return _read(file, ArtifactManifest)

    def _artifacts(self) -> Path:
        return stage_folder(self._folder, self._stage) / layout.ARTIFACTS_DIR

    async def _from_artifacts(self) -> Grade:
        with scratch_folder() as outbox:
            parcels = await asyncio.to_thread(parcels_from, self._artifacts(), self._manifest(), outbox)
            return await self._grader.grade_parcels(self._stage, parcels)

    async def _from_workspace(self, state: SavedState) -> Grade:
        scope, stage, config = self._scope, self._stage, self._scope.config
        blueprint = Blueprint.of(scope.task)
        check_blueprint(scope, blueprint)
        image = await build_image(scope, blueprint)
        if image.ref != self._stored.image:
            state.doubts.append("the image that the agent had, which differs from the task's present one")
        limit = config.scaled("verifier", stage.verifier.timeout_sec) * (1 + config.retry.max_retries)
        lifetime = limit + config.scaled("setup", LIFETIME_MARGIN_SEC)
        self._attempt.sandbox = sandbox = await open_sandbox(scope, blueprint, image, lifetime_sec=lifetime)
        if config.sandbox_user:
            await sandbox.add_user(config.sandbox_user)
        user = config.sandbox_user or stage.agent.user
        await run_hooks(scope, sandbox)
        await enter_stage(scope, sandbox, replace(stage, healthcheck=None), user)
        await self._grader.watch(sandbox, user, stage)
        await sandbox.unpack(self._folder / layout.WORKSPACE, state.workspace or sandbox.workdir)
        if (self._artifacts() / MANIFEST).is_file():
            with scratch_folder() as outbox:
                manifest = self._manifest()
                manifest.artifacts = [each for each in manifest.artifacts if each.source == PUBLISHED]
                for parcel in parcels_from(self._artifacts(), manifest, outbox):
                    await parcel.deliver(sandbox)
        return await self._grader.grade_restored(stage)


class _Shelf:
    """Moves the earlier grading to `attempts/N`. Its `result.json` stays until a new one replaces it."""

    def __init__(self, folder: Path, stage_dir: Path) -> None:
        self._shelf = next_shelf(folder)
        self.number = int(self._shelf.name)
        own = (stage_dir / layout.VERIFIER_DIR, stage_dir / layout.VERIFIER_ATTEMPTS_DIR)
        self._moves = {
            path: self._shelf / path.relative_to(folder) for path in (*own, folder / layout.REWARD_EVENTS)
        }
        self._shelf.mkdir(parents=True)
        shutil.copyfile(folder / layout.RESULT, self._shelf / layout.RESULT)
        for path, shelved in self._moves.items():
            if path.exists():
                shelved.parent.mkdir(parents=True, exist_ok=True)
                path.rename(shelved)

    def put_back(self) -> None:
        for path, shelved in self._moves.items():
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)
            if shelved.exists():
                shelved.rename(path)
        shutil.rmtree(self._shelf)


def _read(file: Path, model: type[_Record]) -> _Record:
    try:
        return model.model_validate_json(read_text(file))
    except ValidationError as error:
        raise ConfigError(f"{file}: is damaged, or not ours. {explain_invalid(error)}") from None
