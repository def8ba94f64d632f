"""The users that a `task.md` describes."""

import re

from pytest_benchflow.core.users import BaseUser, RoundResult
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.client import complete
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.tasks.model import SimulatedUser

_DONE = "[done]"
_BRIEF = """You play the user of an AI agent that is working on your request. Stay in character.

{persona}

Facts that only you know. Give one only when the agent asks for it:
{facts}

Answer with your next message to the agent and nothing else. If you have nothing to add, answer {done}"""


def _passed(result: RoundResult, threshold: float) -> bool:
    reward = (result.rewards or {}).get("reward")
    return reward is not None and reward >= threshold


class ScriptedUser(BaseUser):
    """Gives each private fact once, when the agent's reply names it."""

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

    def __init__(self, scope: Scope, described: SimulatedUser) -> None:
        self._scope = scope
        self._endpoint = resolve_endpoint(
            described.model, dialect="chat", config=scope.config, purpose="user"
        )
        facts = "\n".join(f"- {name}: {fact}" for name, fact in described.private_facts.items()) or "(none)"
        self._brief = _BRIEF.format(persona=described.persona or "", facts=facts, done=_DONE)
        self._said: list[str] = []

    async def run(self, round: int, instruction: str, round_result: RoundResult | None = None) -> str | None:
        prompt = instruction
        if round_result is not None:
            if _passed(round_result, self._scope.config.threshold):
                return None
            self._said.append(f"The agent:\n{round_result.reply}")
            route = await self._scope.proxy.route(self._endpoint, "user", purpose="user")
            prompt = (await complete(route, "\n\n".join(self._said), system=self._brief)).strip()
            if not prompt or prompt.casefold().endswith(_DONE):
                return None
        self._said.append(f"You:\n{prompt}")
        return prompt


def described_user(scope: Scope, described: SimulatedUser) -> BaseUser:
    return ModelUser(scope, described) if described.model else ScriptedUser(described, scope.config.threshold)
