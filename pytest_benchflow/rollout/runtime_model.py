"""`RuntimeModel`, a `TaskRuntime`'s route through the model proxy, which its caller uses from the host."""

from typing import Self

from pytest_benchflow.agents.environment import ModelLink
from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.agents.settings import endpoint_if_asked
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.scenes import Role
from pytest_benchflow.models.proxy.model_proxy import Route
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.model_use import ModelUnreachedError

_ROLE = "agent"


class RuntimeModel:
    """The route to a runtime's model, or the reason why there is none.

    A caller who reaches the model in a way of their own gives `model` only as a label. So a route that cannot
    be opened is a fault only once the caller has asked for it.
    """

    def __init__(self, context: RolloutContext, route: Route | BenchError | None) -> None:
        self._context = context
        self._route = route
        self._was_asked_for = False

    @classmethod
    async def open(cls, context: RolloutContext) -> Self:
        """Open the route, if the config has a model or a base URL."""
        config, task = context.config, context.task
        setup = AgentSetup(task, config, Role(_ROLE, config.agent, config.model), context.journal)
        networks = [step.agent.network or task.environment.network for step in task.resolved_steps]
        offline = any(network.mode != "public" for network in networks)
        try:
            endpoint = endpoint_if_asked(setup)
            return cls(
                context, await context.proxy.route(endpoint, _ROLE, offline=offline) if endpoint else None
            )
        except BenchError as error:
            return cls(context, error)

    def link(self) -> ModelLink:
        """The proxy's address and token. Raises where there is no route."""
        if self._route is None:
            raise ConfigError(
                'This runtime has no model, and so no proxy. Give it one, as in model="openai/gpt-5.5".'
            )
        self._was_asked_for = True
        if isinstance(self._route, BenchError):
            raise self._route
        return ModelLink.at(self._route.port, self._route)

    @property
    def is_busy(self) -> bool:
        """Whether a call is in flight."""
        return isinstance(self._route, Route) and self._route.busy()

    def error(self) -> BenchError | None:
        """What the caller's calls are left with, if they end now. Only an `AgentError` is still graded."""
        if not self._was_asked_for:
            return None
        if isinstance(self._route, BenchError):
            return self._route
        proxy = self._context.proxy
        error = proxy.unrecovered_fault(_ROLE)
        if proxy.was_called and not proxy.reached_model and (error is None or error.graded):
            return ModelUnreachedError(
                f"No call reached the model, so there is nothing to score. {error or ''}".strip()
            )
        return error
