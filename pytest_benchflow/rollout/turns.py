"""The agents' turns: playing a step's scenes in its sandbox. A plain task is one scene of one turn."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

from pytest_benchflow.agents.protocol import AgentContext
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import AgentError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.records import Prompt, Prompts, UserRound
from pytest_benchflow.core.scenes import Turn
from pytest_benchflow.core.user_code import stray_cancellation_as_error
from pytest_benchflow.models.proxy.drift import skill_digests
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.conversation import TimedConversation
from pytest_benchflow.rollout.model_use import check_model_was_reached
from pytest_benchflow.rollout.outbox import Outbox
from pytest_benchflow.rollout.phase_results import TurnsResult
from pytest_benchflow.rollout.roles import ResolvedRole, ResolvedScene, prompt_limit
from pytest_benchflow.rollout.skills import skill_roots, skills_for
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.rollout.users import UserRounds


@dataclass
class _RunningScene:
    """One scene that is under way."""

    resolved: ResolvedScene
    current: StepContext
    #: Carries messages between roles. None where the step has only one.
    outbox: Outbox | None
    #: The user who takes over the scene's last turn, if one does.
    rounds: UserRounds | None
    #: Closes the conversations when the scene ends.
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    #: By role. Each starts at its role's first turn.
    conversations: dict[str, TimedConversation] = field(default_factory=dict)
    #: The processes that started before the first prompt. They are the agents themselves, not their work.
    agent_pids: set[int] = field(default_factory=set)


class SceneRunner:
    """The driver of one rollout's agents: it starts them, prompts them turn by turn, and stops them."""

    def __init__(self, context: RolloutContext, rounds: UserRounds | None) -> None:
        self._context = context
        self._rounds = rounds
        self._sent = Prompts()
        self._roles_started: list[ResolvedRole] = []
        self._n_at_work = 0
        self._exit_code: int | None = None
        #: A timeout that is reported at the end, and does not stop the scenes that follow it.
        self._overrun: AgentError | None = None

    async def play(
        self, scenes: Sequence[ResolvedScene], current: StepContext, *, with_user: bool = True
    ) -> TurnsResult:
        """Play the scenes to their end, or to an agent's own failure, and stop every agent.

        An error is returned, not raised.
        """
        self._overrun = None
        try:
            with stray_cancellation_as_error():
                agent_error = await self._play_in_order(scenes, current, self._rounds if with_user else None)
            check_model_was_reached(self._context, self._roles_started, agent_error)
        except Exception as error:
            return TurnsResult(len(self._sent.prompts), self._exit_code, error=error)
        return TurnsResult(len(self._sent.prompts), self._exit_code, agent_error or self._overrun)

    async def _play_in_order(
        self, scenes: Sequence[ResolvedScene], current: StepContext, rounds: UserRounds | None
    ) -> AgentError | None:
        roles = {name for scene in scenes for name in scene.roles}
        outbox = Outbox(current.sandbox, self._context.journal, roles) if len(roles) > 1 else None
        if outbox:
            await outbox.open()
        agent_errors: list[AgentError] = []
        for group in _parallel_groups(scenes):
            plays = []
            try:
                async with asyncio.TaskGroup() as tasks:
                    for scene in group:
                        has_user = rounds and rounds.takes_over(scene.scene, is_last=scene is scenes[-1])
                        running = _RunningScene(scene, current, outbox, rounds if has_user else None)
                        plays.append(tasks.create_task(self._play_scene(running)))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            agent_errors = [error for play in plays if (error := play.result())]
            if agent_errors:
                break
        if outbox:
            await outbox.close()
        return agent_errors[0] if agent_errors else None

    async def _play_scene(self, running: _RunningScene) -> AgentError | None:
        """Play one scene, and return its agent's own failure if there is one."""
        scene = running.resolved.scene
        *earlier, last = scene.turns
        try:
            async with running.cleanup:
                for turn in earlier:
                    await self._prompt(running, turn.role, self._text_of(running, turn))
                text = self._text_of(running, last)
                if running.rounds:
                    opening = UserRound(round=0, prompt=text, role=last.role, scene=scene.name)
                    prompt = partial(self._prompt, running, last.role)
                    await running.rounds.play(running.current, opening, prompt, running.agent_pids)
                else:
                    await self._prompt(running, last.role, text)
                for conversation in running.conversations.values():
                    self._overrun = self._overrun or conversation.overrun
        except AgentError as error:
            return error
        return None

    def _text_of(self, running: _RunningScene, turn: Turn) -> str:
        text = self._context.task.prompt_for(running.resolved.scene, turn, running.current.step.instruction)
        self._context.journal.own_prompts.append(text)
        return text

    async def _prompt(self, running: _RunningScene, role: str, text: str, round: int | None = None) -> str:
        """Record a prompt, send it to a role's agent, and return the agent's final message."""
        journal, outbox = self._context.journal, running.outbox
        if role not in running.conversations:
            running.conversations[role] = await self._start_agent(running, running.resolved.roles[role])
        conversation = running.conversations[role]
        if outbox:
            text = outbox.deliver(role, text)
        scene_name, step_name = running.resolved.scene.name, running.current.step.name
        self._sent.prompts.append(Prompt(text=text, role=role, scene=scene_name, step=step_name, round=round))
        journal.write(layout.PROMPTS, self._sent.model_dump(exclude_none=True))
        journal.event(Event(type="prompt", role=role, text=text))
        self._n_at_work += 1
        try:
            with journal.phase("agent"):
                reply = await conversation.prompt(text)
        finally:
            self._n_at_work -= 1
            self._exit_code = conversation.exit_code
        if outbox:
            await outbox.collect(role, others_at_work=self._n_at_work > 0)
        return reply

    async def _start_agent(self, running: _RunningScene, role: ResolvedRole) -> TimedConversation:
        sandbox = running.current.sandbox
        with self._context.journal.phase("agent-setup"):
            agent_context = await self._agent_context(running, role)
            self._roles_started.append(role)
            before = await sandbox.processes() if self._rounds else []
            conversation = await TimedConversation.start(self._context, role, agent_context)
            running.cleanup.push_async_callback(conversation.close)
            if self._rounds:
                known_origins = {None, *(process.origin for process in before)}
                after = await sandbox.processes()
                running.agent_pids |= {each.pid for each in after if each.origin not in known_origins}
        return conversation

    async def _agent_context(self, running: _RunningScene, role: ResolvedRole) -> AgentContext:
        """Where a role's agent works, with a route to its model and with its skills."""
        context, current, scene = self._context, running.current, running.resolved.scene
        route = None
        if role.plan.endpoint:
            network = current.step.agent.network or context.task.environment.network
            offline = network.mode != "public" and context.config.agent_options.get("web_search") is not True
            limit_sec = prompt_limit(context, role, current.step)
            route = await context.proxy.route(
                role.plan.endpoint, role.name, offline=offline, time_limit_sec=limit_sec
            )
        skills = skills_for(context, scene, role)
        if (context.config.record or context.config.replay) and context.config.skill_mode != "self-generated":
            context.journal.given_skills[role.name] = await asyncio.to_thread(skill_digests, skills)
        options = context.config.agent_options.values()
        context.journal.own_prompts += [value for value in options if isinstance(value, str)]
        roots = skill_roots(context, scene, role)
        return AgentContext(current.sandbox, current.step, current.user, route, skills, roots)


def _parallel_groups(scenes: Sequence[ResolvedScene]) -> Iterator[list[ResolvedScene]]:
    """The scenes that run together, in order. All of a parallel group start where its first one stands."""
    started = set()
    for resolved in scenes:
        group = resolved.scene.parallel_group
        if group is None:
            yield [resolved]
        elif group not in started:
            started.add(group)
            yield [each for each in scenes if each.scene.parallel_group == group]
