"""Checks of the user's settings that several kinds of agent share."""

from typing import TYPE_CHECKING, Any

from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import ConfigError, UnsupportedError

if TYPE_CHECKING:
    from pytest_benchflow.agents.definition import Definition
    from pytest_benchflow.models.providers.endpoints import Endpoint


def refuse_settings(setup: AgentSetup, agent: str, *, effort: bool = True, options: bool = True) -> None:
    """A setting that is recorded but has no effect would make the result lie."""
    given = {
        "--bench-effort": effort and setup.role.reasoning_effort,
        "--bench-agent-option": options and setup.config.agent_options,
        "--bench-agent-version": setup.config.agent_version,
    }
    for option, value in given.items():
        if value:
            raise UnsupportedError(
                f"The agent {agent} takes no {option}. Remove it, or pass the value with --bench-agent-env."
            )


def endpoint_if_asked(setup: AgentSetup) -> "Endpoint | None":
    """For an agent that may need no model at all."""
    model, config = setup.role.model, setup.config
    return _resolve(model, dialect="chat", config=config) if model or config.base_url else None


def endpoint_for(definition: "Definition", model: str | None, config: RunSettings) -> "Endpoint | None":
    if definition.model == "none" or (definition.model == "optional" and not (model or config.base_url)):
        return None
    if definition.model == "required" and not model:
        raise ConfigError(f"The agent {definition.name} has no model of its own. Pass --model PROVIDER/ID.")
    return _resolve(model, dialect=definition.dialect or "chat", config=config, login=definition.login)


def _resolve(model: str | None, **keywords: Any) -> "Endpoint":
    """Imported late, so that the controls never load the providers."""
    from pytest_benchflow.models.providers.endpoints import resolve_endpoint

    return resolve_endpoint(model, **keywords)
