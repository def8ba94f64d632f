"""Running one stage's verifier: beside the agent, in a sidecar or in a sandbox of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_benchflow.agents.protocol import AGENT_ROOT
from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image
from pytest_benchflow.core.errors import BenchError, SandboxError, SetupError, VerifierError
from pytest_benchflow.core.journal import tail_of
from pytest_benchflow.rewards.verifier.reward_file import finalise_rewards
from pytest_benchflow.rewards.verifier.sandbox import VerifierPlan, VerifierRun, VerifierSandbox
from pytest_benchflow.rewards.verifier.script import OUTPUT_NAME
from pytest_benchflow.rewards.workspace.checkpoint import Checkpoint
from pytest_benchflow.rewards.workspace.saved import list_briefly
from pytest_benchflow.rollout.artifacts import Parcel
from pytest_benchflow.rollout.environment import Blueprint, open_sandbox
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, ProcessInfo

if TYPE_CHECKING:
    from pytest_benchflow.rewards.rubrics.strategies import Scorer

#: Added to the verifier's own limit, for setting up and copying.
LIFETIME_MARGIN_SEC = 1800


@dataclass(frozen=True)
class Grade:
    reward: float
    rewards: dict[str, float]
    #: The end of the verifier's output.
    output: str


def new_station(scope: Scope, sandbox: LiveSandbox, *, alone: bool = False) -> VerifierSandbox:
    return VerifierSandbox(
        sandbox, scope.provider, scope.journal, scope.scratch, alone=alone, foreign=(AGENT_ROOT,)
    )


def not_run(error: BenchError) -> VerifierError:
    message = f"The verifier could not be run, which is not the agent's result: {error}"
    return VerifierError(message, kind="verifier-sandbox", retryable=True)


def in_spite_of(lost: str | None, grade: Grade, scope: Scope) -> Grade:
    """A pass stands without a sidecar. A failure may be the sidecar's, and the sidecar's the agent's."""
    if lost and grade.reward < scope.config.threshold:
        raise SandboxError(
            f"A sidecar was lost, so the reward of {grade.reward:g} does not count. Check the service, "
            f"and whether the agent ended it. {lost}",
            kind="sidecar",
            retryable=False,
        )
    if lost:
        scope.journal.note(f"A sidecar was lost. {lost}")
    return grade


@dataclass
class Examiner:
    scope: Scope
    assignment: VerifierPlan
    scorer: "Scorer | None"
    scratch: Path
    #: Where the verifier's logs go.
    logs: Path
    #: How often the grading alone may be redone.
    retries: int
    #: What the agent has running.
    running: Sequence[ProcessInfo] = ()
    #: Those of them that are the agent's own programs, waiting for the next prompt.
    idle: Collection[int] = ()
    #: The latest attempt.
    run: VerifierRun | None = None

    @property
    def deadline_sec(self) -> float:
        """Bounds the hardening and copying around the verifier too, should the sandbox stop answering."""
        verifier, config = self.assignment.suite.step.verifier, self.scope.config
        commands = sum(config.scaled("verifier", each.timeout_sec) for each in verifier.collect)
        once = self.assignment.launch.timeout_sec + config.scaled("setup", LIFETIME_MARGIN_SEC)
        return commands + once * (1 + self.retries)

    async def in_place(self, station: VerifierSandbox, entries: dict[str, Entry] | None = None) -> Grade:
        """`entries` is the workspace, where it has just been scanned."""
        checkpoint = await self._checkpoint(station) if self.retries else None

        async def attempt(run: VerifierRun, number: int) -> Grade:
            if number == 1:
                run.entries = entries
            elif checkpoint:
                await self._take_back(station, checkpoint)
            return await self._beside_agent(station, run)

        return await self._persist(attempt)

    async def traceless(self, station: VerifierSandbox) -> Grade:
        """In place, leaving the agent and its work as they were."""
        checkpoint = await self._checkpoint(station)
        try:
            return await self.in_place(station)
        finally:
            try:
                await self._take_back(station, checkpoint)
            except SandboxError as error:
                # The agent would go on with the tests in sight, or without a part of its work.
                message = f"A check between rounds could not be undone: {error}"
                raise BenchError(message, kind="verifier-sandbox", retryable=True) from None

    async def apart(self, blueprint: Blueprint, image: Image, parcels: Sequence[Parcel]) -> Grade:
        """In a fresh sandbox, which gets nothing of the agent's but the parcels."""
        scope, service = self.scope, self.assignment.suite.step.verifier.service

        async def attempt(run: VerifierRun, _: int) -> Grade:
            async with AsyncExitStack() as stack:
                sandbox = await open_sandbox(scope, blueprint, image, lifetime_sec=self.deadline_sec)
                stack.push_async_callback(sandbox.stop)
                for network in blueprint.networks:
                    await sandbox.set_network(network)
                place = sandbox if service == "main" else await sandbox.service(service)
                station = new_station(scope, place, alone=True)
                stack.push_async_callback(station.workspace.originals.close)
                await station.watch(self.assignment)
                for parcel in parcels:
                    await parcel.deliver(place)
                grade = await self._score(station, run)
                return in_spite_of(await sandbox.lost_service(), grade, scope)

        return await self._persist(attempt)

    async def _persist(self, attempt: Callable[[VerifierRun, int], Awaitable[Grade]]) -> Grade:
        """Each failed attempt's output is kept."""
        number = 1
        while True:
            self.run = VerifierRun(self.logs)
            try:
                return await attempt(self.run, number)
            except (VerifierError, SandboxError, SetupError) as error:
                if number > self.retries or error.kind == "hardening":
                    raise
                self.scope.journal.note(f"Grading attempt {number} gave no reward, and was redone: {error}")
            shelf = self.logs.with_name(layout.VERIFIER_ATTEMPTS_DIR)
            shelf.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self.logs.rename(shelf / str(number))
            await asyncio.sleep(self.scope.config.retry.wait_sec(number - 1))
            number += 1

    async def _beside_agent(self, station: VerifierSandbox, run: VerifierRun) -> Grade:
        task, verifier = self.scope.task, self.assignment.suite.step.verifier
        if Blueprint.of(task).networks:
            await station.sandbox.set_network(verifier.network or task.environment.network)
        if verifier.service == "main":
            run.agent_processes_alive = bool(self.running)
            return await self._score(station, run)
        service = await station.sandbox.service(verifier.service)
        sidecar = new_station(self.scope, service, alone=True)
        try:
            return await self._score(sidecar, run)
        finally:
            await sidecar.clear(self.assignment)

    async def _score(self, station: VerifierSandbox, run: VerifierRun) -> Grade:
        scope, assignment = self.scope, self.assignment
        one_at_a_time, runs = asyncio.Lock(), count()

        async def run_script(command: str | None = None, cwd: str | None = None) -> dict[str, float]:
            async with one_at_a_time:
                if next(runs) and not assignment.built_in:
                    await station.clear(assignment)
                    await station.restore_agent_files()
                return await station.verify(assignment, run, command, cwd)

        if self.scorer is None:
            rewards = await run_script()
        else:
            from pytest_benchflow.rewards.rubrics.scoring import Scoring

            stage, journal = assignment.suite.step, scope.journal
            scoring = Scoring(
                station.sandbox, scope.task, stage, scope.config, journal, scope.proxy, run_script
            )
            rewards = finalise_rewards(await self.scorer(scoring), assignment.rules)
        return Grade(rewards["reward"], rewards, tail_of(run.folder / OUTPUT_NAME, lines=400, limit=2**16))

    async def _checkpoint(self, station: VerifierSandbox) -> Checkpoint:
        return await Checkpoint.take(station.workspace, self.scratch / "checkpoint.tar")

    async def _take_back(self, station: VerifierSandbox, checkpoint: Checkpoint) -> None:
        """Leave no trace of a verifier's processes and files, or of what it did to the workspace."""
        origins, pids = {each.origin for each in self.running}, {each.pid for each in self.running}
        others = await station.process_owners.others()
        if strays := [each.pid for each in others if each.origin not in origins and each.pid not in pids]:
            await station.sandbox.kill(strays)
        await station.clear(self.assignment)
        await station.restore_agent_files()
        # Neither a job's name nor its command line tells it from the agent, whose fork it may be.
        jobs = ({each.pid for each in others} - {*strays} | pids) - {*self.idle}
        busy = bool(jobs or await station.process_owners.services())
        if left := await checkpoint.roll_back(self.assignment.suite.step.tests_dirs, busy=busy):
            self.scope.journal.note(
                f"Other programs ran during a check, so changes to {list_briefly(left)} were not taken back."
            )
