"""Playing a stage's scenes and turns in a sandbox. A plain task is one scene of one turn."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

from pytest_benchflow.agents.protocol import AgentContext
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import AgentError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.records import Prompt, Prompts, UserRound
from pytest_benchflow.core.scenes import Turn
from pytest_benchflow.rollout.cast import CastScene
from pytest_benchflow.rollout.grading import Grade
from pytest_benchflow.rollout.outbox import Outbox
from pytest_benchflow.rollout.player import Player
from pytest_benchflow.rollout.rounds import Rounds
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.rollout.skills import skill_roots, skills_for
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.tasks.model import ResolvedStep


@dataclass(frozen=True)
class Venue:
    """Where a stage's scenes play, and as whom."""

    sandbox: LiveSandbox
    stage: ResolvedStep
    user: str | None
    #: Runs the soft check, given the agents' own processes. Without one, no user takes part.
    check: Callable[[Collection[int]], Awaitable[Grade]] | None = None


@dataclass
class _Cue:
    """One scene under way."""

    venue: Venue
    cast: CastScene
    stack: AsyncExitStack
    players: dict[str, Player] = field(default_factory=dict)
    #: What its agents started before their first prompt, which is themselves and no work of theirs.
    resident: set[int] = field(default_factory=set)


class Director:
    def __init__(self, scope: Scope, rounds: Rounds | None) -> None:
        self._scope = scope
        self._rounds = rounds
        self._outbox: Outbox | None = None
        self._at_work = 0
        self.prompts = Prompts()
        self.exit_code: int | None = None

    async def play(self, scenes: Sequence[CastScene], venue: Venue) -> AgentError | None:
        """Play until the end or an agent's own failure, which is returned. Every agent is then stopped."""
        roles = {name for cast in scenes for name in cast.parts}
        self._outbox = Outbox(venue.sandbox, self._scope.journal, roles) if len(roles) > 1 else None
        if self._outbox:
            await self._outbox.open()
        failure = None
        for group in _groups(scenes):
            try:
                async with asyncio.TaskGroup() as tasks:
                    plays = [
                        tasks.create_task(self._scene(cast, venue, cast is scenes[-1])) for cast in group
                    ]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            if failure := next(filter(None, (play.result() for play in plays)), None):
                break
        if self._outbox:
            await self._outbox.close()
        return failure

    async def _scene(self, cast: CastScene, venue: Venue, last: bool) -> AgentError | None:
        scene, rounds = cast.scene, self._rounds
        try:
            async with AsyncExitStack() as stack:
                cue = _Cue(venue, cast, stack)
                *earlier, final = scene.turns
                for turn in earlier:
                    await self._turn(cue, turn.role, self._text(cue, turn))
                if rounds and venue.check and (last or rounds.every_scene) and scene.parallel_group is None:
                    opening = UserRound(
                        round=0, prompt=self._text(cue, final), role=final.role, scene=scene.name
                    )
                    await rounds.play(
                        venue.stage,
                        opening,
                        lambda text, n: self._turn(cue, final.role, text, n),
                        partial(venue.check, cue.resident),
                    )
                else:
                    await self._turn(cue, final.role, self._text(cue, final))
        except AgentError as error:
            return error
        return None

    def _text(self, cue: _Cue, turn: Turn) -> str:
        return self._scope.task.prompt_for(cue.cast.scene, turn, cue.venue.stage.instruction)

    async def _turn(self, cue: _Cue, role: str, text: str, round: int | None = None) -> str:
        journal = self._scope.journal
        player = cue.players.get(role) or await self._seat(cue, role)
        text = self._outbox.deliver(role, text) if self._outbox else text
        place = {"scene": cue.cast.scene.name, "step": cue.venue.stage.name, "round": round}
        self.prompts.prompts.append(Prompt.model_validate({"text": text, "role": role, **place}))
        journal.write(layout.PROMPTS, self.prompts.model_dump(exclude_none=True))
        journal.event(Event(type="prompt", role=role, text=text))
        self._at_work += 1
        try:
            with journal.phase("agent"):
                reply = await player.prompt(text)
        finally:
            self._at_work -= 1
            self.exit_code = player.conversation.exit_code
        if self._outbox:
            await self._outbox.collect(role, others_at_work=self._at_work > 0)
        return reply

    async def _seat(self, cue: _Cue, role: str) -> Player:
        scope, venue, part = self._scope, cue.venue, cue.cast.parts[role]
        with scope.journal.phase("agent-setup"):
            network, endpoint = (
                venue.stage.agent.network or scope.task.environment.network,
                part.plan.endpoint,
            )
            offline = network.mode != "public" and scope.config.agent_options.get("web_search") is not True
            route = await scope.proxy.route(endpoint, role, offline=offline) if endpoint else None
            skills, roots = skills_for(scope, cue.cast.scene, part), skill_roots(scope, cue.cast.scene, part)
            seat = AgentContext(venue.sandbox, venue.stage, venue.user, route, skills, skill_roots=roots)
            earlier = await venue.sandbox.processes() if self._rounds else []
            cue.players[role] = player = await Player.start(scope, part, seat)
            cue.stack.push_async_callback(player.conversation.close)
            if self._rounds:
                origins = {None, *(each.origin for each in earlier)}
                cue.resident |= {p.pid for p in await venue.sandbox.processes() if p.origin not in origins}
        return player


def _groups(scenes: Sequence[CastScene]) -> Iterator[list[CastScene]]:
    """Scenes in order. All of a parallel group start where its first one stands."""
    started = set()
    for cast in scenes:
        group = cast.scene.parallel_group
        if group is None:
            yield [cast]
        elif group not in started:
            started.add(group)
            yield [each for each in scenes if each.scene.parallel_group == group]
