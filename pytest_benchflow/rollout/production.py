"""The phases of a rollout in its sandbox: build, start, play each stage, grade."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image, Mount
from pytest_benchflow.core.errors import AgentError, ConfigError, UnsupportedError
from pytest_benchflow.core.result import Fault, StepRecord
from pytest_benchflow.core.scenes import Scene, Turn
from pytest_benchflow.rollout import steps
from pytest_benchflow.rollout.attempt import Attempt
from pytest_benchflow.rollout.cast import CastScene
from pytest_benchflow.rollout.director import Director, Venue
from pytest_benchflow.rollout.environment import Blueprint, build_image, check_blueprint, open_sandbox
from pytest_benchflow.rollout.grading import Grade, Grader
from pytest_benchflow.rollout.player import prompt_limit
from pytest_benchflow.rollout.rounds import Rounds
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.rollout.setup import enter_stage, run_hooks
from pytest_benchflow.rollout.skills import skills_for, without_skills
from pytest_benchflow.sandbox.libc import image_libc
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.tasks.model import ResolvedStep

#: Added to the task's own limits, for setting up and copying out, before a provider may end the sandbox.
LIFETIME_MARGIN_SEC = 1800

_WRITTEN_SKILLS = "/tmp/generated-skills"
_WRITE_SKILLS = """Do not solve the task below. Another agent will, in a fresh copy of this environment, \
with nothing from you but the skills that you write now. Look around, then write one or more reusable skills \
that would help it. Save each as {folder}/NAME/SKILL.md, with `name` and `description` in YAML front matter.

The task:

{instruction}"""


class Production:
    """Making one runs preflight. Without scenes, the caller drives the sandbox itself."""

    def __init__(self, attempt: Attempt, scope: Scope, scenes: Sequence[CastScene] = ()) -> None:
        self._attempt, self._scope, self._scenes = attempt, scope, scenes
        self._parts = [part for cast in scenes for part in cast.parts.values()]
        self._rounds = Rounds.of(scope) if scenes and not attempt.result.control else None
        self._director = Director(scope, self._rounds)
        self._grader = Grader(scope)
        self._blueprint = Blueprint.of(scope.task)
        self._grades: list[Grade] = []
        self._check()
        attempt.result.roles = list({part.role.name: part.record() for part in self._parts}.values())
        attempt.result.steps = [
            StepRecord(name=stage.name, reached=False) for stage in scope.task.resolved_steps if stage.name
        ]

    @property
    def sandbox(self) -> LiveSandbox:
        assert self._attempt.sandbox is not None
        return self._attempt.sandbox

    async def build(self) -> tuple[Image, list[Mount]]:
        scope, result = self._scope, self._attempt.result
        if scope.config.skill_mode in ("without", "self-generated"):
            self._blueprint = await without_skills(scope, self._blueprint)
        await self._grader.prepare()
        image = await build_image(scope, self._blueprint)
        result.image, result.emulated = image.ref, image.emulated
        libc = partial(image_libc, scope.provider, image, scope.job_id)
        with scope.journal.phase("agent-setup"):
            mounts = [
                mount for part in self._parts for mount in await part.agent.mounts(part.setup, image, libc)
            ]
        return image, list({mount.key: mount for mount in mounts}.values())

    async def start(self) -> None:
        calls_a_model = any(part.plan.endpoint for part in self._parts)
        if calls_a_model:
            await self._scope.proxy.check_job_cap()
        image, mounts = await self.build()
        if calls_a_model:
            self._scope.proxy.load_meanwhile()
        if (
            self._scope.config.skill_mode == "self-generated"
            and self._parts
            and not self._attempt.result.control
        ):
            await self._open(image, mounts)
            await self._write_skills()
        await self._open(image, mounts)

    async def enter(self, stage: ResolvedStep) -> Venue:
        """Set up a stage, and hand the sandbox to the agent."""
        venue = await self._venue(stage)
        with self._scope.journal.phase("setup"):
            await self._grader.watch(venue.sandbox, venue.user)
        await self._agent_network(stage)

        async def check(idle: Collection[int]) -> Grade:
            try:
                return await self._grader.check(stage, idle)
            finally:
                await self._agent_network(stage)

        return replace(venue, check=check)

    async def play(self, venue: Venue, scenes: Sequence[CastScene] | None = None) -> None:
        result = self._attempt.result
        try:
            failure = await self._director.play(scenes or self._scenes, venue)
        finally:
            result.n_prompts = len(self._director.prompts.prompts)
            result.agent_exit_code = self._director.exit_code
        self.note_failure(failure)

    def note_failure(self, failure: AgentError | None) -> None:
        if failure and not self._attempt.result.agent_fault:
            self._attempt.result.agent_fault = Fault.of(failure)

    async def grade(self, stage: ResolvedStep) -> bool:
        """Grade a stage. Returns whether another follows; if none does, the attempt is scored."""
        scope, result, grader = self._scope, self._attempt.result, self._grader
        step = result.steps[len(self._grades)] if stage.name else StepRecord(name="")
        step.reached = True
        try:
            grade = await grader.grade(stage)
        finally:
            result.verifier_exit_code, result.isolation = grader.exit_code, grader.isolation
            result.checks += grader.checks
        step.rewards = grade.rewards
        self._grades.append(grade)
        if len(self._grades) < len(scope.task.resolved_steps) and steps.clears(stage, grade):
            return True
        self._attempt.score(*steps.combine(scope.task, self._grades, scope.journal))
        return False

    def _check(self) -> None:
        scope, blueprint = self._scope, self._blueprint
        check_blueprint(scope, blueprint)
        users = {scope.config.sandbox_user}
        users.update(
            phase.user for stage in scope.task.resolved_steps for phase in (stage.agent, stage.verifier)
        )
        if users - {None, "root", "0"} and "users" not in scope.provider.capabilities.features:
            raise UnsupportedError(
                f"{scope.task.manifest}: the {scope.provider.name} sandbox has no user but root here. "
                "Choose another --sandbox."
            )
        for cast in self._scenes:
            for part in cast.parts.values():
                skills_for(scope, cast.scene, part)
        if self._rounds and not self._rounds.every_scene and self._scenes[-1].scene.parallel_group:
            raise ConfigError(
                "A user answers the last turn, which is in a parallel group. Add a scene after it."
            )

    async def _open(self, image: Image, mounts: Sequence[Mount]) -> None:
        scope, config = self._scope, self._scope.config
        self._attempt.sandbox = sandbox = await open_sandbox(
            scope, self._blueprint, image, mounts=mounts, lifetime_sec=self._lifetime()
        )
        with scope.journal.phase("setup"):
            if config.skill_mode in ("without", "self-generated") and scope.task.environment.skills_dir:
                await sandbox.make_dir(scope.task.environment.skills_dir, empty=True)
            if config.sandbox_user and config.sandbox_user not in ("root", "0"):
                await sandbox.add_user(config.sandbox_user)
                await _hand_over_workspace(sandbox, config.sandbox_user)
            await run_hooks(scope, sandbox)

    async def _venue(self, stage: ResolvedStep) -> Venue:
        user = self._scope.config.sandbox_user or stage.agent.user
        with self._scope.journal.phase("setup"):
            await enter_stage(self._scope, self.sandbox, stage, user)
        return Venue(self.sandbox, stage, user)

    async def _agent_network(self, stage: ResolvedStep) -> None:
        if self._blueprint.networks:
            await self.sandbox.set_network(stage.agent.network or self._blueprint.settings.network)

    async def _write_skills(self) -> None:
        """In a sandbox of its own, so that nothing but the skills reaches the agent that solves the task."""
        stage, part, journal = self._scope.task.resolved_steps[0], self._parts[0], self._scope.journal
        turn = Turn(
            part.role.name, _WRITE_SKILLS.format(folder=_WRITTEN_SKILLS, instruction=stage.instruction)
        )
        venue = await self._venue(stage)
        await self._agent_network(stage)
        await self.play(venue, [CastScene(Scene("write-skills", turns=[turn]), {part.role.name: part})])
        if not await venue.sandbox.download(_WRITTEN_SKILLS, journal.folder / layout.SKILLS_DIR):
            journal.note("The agent wrote no skills.")
        await venue.sandbox.stop()

    def _lifetime(self) -> float | None:
        scope, rounds = self._scope, self._rounds.limit * len(self._scenes) if self._rounds else 0
        total = scope.config.scaled("setup", LIFETIME_MARGIN_SEC)
        total += sum(
            scope.config.scaled("setup", each.timeout_sec) for each in scope.task.environment.setup_commands
        )
        for stage in scope.task.resolved_steps:
            limits = [
                prompt_limit(scope, cast.parts[turn.role], stage)
                for cast in self._scenes
                for turn in cast.scene.turns
            ]
            known = [limit for limit in limits if limit is not None]
            if not limits or known != limits:
                return None
            checks = 1 + rounds + scope.config.retry.max_retries
            total += (
                sum(known)
                + rounds * max(known)
                + checks * scope.config.scaled("verifier", stage.verifier.timeout_sec)
            )
        return total


async def _hand_over_workspace(sandbox: LiveSandbox, user: str) -> None:
    if sandbox.workdir != "/":
        await sandbox.chown(sandbox.workdir, user)
