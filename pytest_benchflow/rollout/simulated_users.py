"""The simulated users that a `task.md` describes: one that follows a script, and one played by a model."""

import re

from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.core.users import BaseUser, RoundResult
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.client import complete
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.tasks.model import SimulatedUser

_DONE = "[done]"
_SYSTEM_PROMPT = """You play the user of an AI agent that is working on your request. Stay in character.

{persona}

Facts that only you know. Give one only when the agent asks for it:
{facts}

Answer with your next message to the agent and nothing else. If you have nothing to add, answer {done}"""


def _passed(result: RoundResult, threshold: float) -> bool:
    reward = (result.rewards or {}).get("reward")
    return reward is not None and reaches(reward, threshold)


class ScriptedUser(BaseUser):
    """A user without a model, who gives each private fact once, when the agent's reply names it."""

    def __init__(self, described: SimulatedUser, threshold: float) -> None:
        self._untold = dict(described.private_facts)
        self._threshold = threshold

    async def run(self, round: int, instruction: str, round_result: RoundResult | None = None) -> str | None:
        if round_result is None:
            return instruction
        words = set(re.findall(r"[^\W_]+", round_result.reply.casefold()))
        asked = [name for name in self._untold if words >= set(re.findall(r"[^\W_]+", name.casefold()))]
        if not asked or _passed(round_result, self._threshold):
            return None
        return "\n".join(f"{name}: {self._untold.pop(name)}" for name in asked)


class ModelUser(BaseUser):
    """A model that plays the persona. It sees the agent's replies, and never the verifier's output."""

    def __init__(self, context: RolloutContext, described: SimulatedUser) -> None:
        self._context = context
        self._endpoint = resolve_endpoint(
            described.model, dialect="chat", config=context.config, purpose="user"
        )
        facts = "\n".join(f"- {name}: {fact}" for name, fact in described.private_facts.items()) or "(none)"
        self._system_prompt = _SYSTEM_PROMPT.format(persona=described.persona or "", facts=facts, done=_DONE)
        self._transcript: list[str] = []

    async def run(self, round: int, instruction: str, round_result: RoundResult | None = None) -> str | None:
        prompt = instruction
        if round_result is not None:
            if _passed(round_result, self._context.config.threshold):
                return None
            self._transcript.append(f"The agent:\n{round_result.reply}")
            route = await self._context.proxy.route(self._endpoint, "user", purpose="user")
            prompt = (
                await complete(route, "\n\n".join(self._transcript), system=self._system_prompt)
            ).strip()
            if not prompt or prompt.casefold().endswith(_DONE):
                return None
        self._transcript.append(f"You:\n{prompt}")
        return prompt


def simulated_user(context: RolloutContext, described: SimulatedUser) -> BaseUser:
    """The user that a task describes."""
    return (
        ModelUser(context, described)
        if described.model
        else ScriptedUser(described, context.config.threshold)
    )
