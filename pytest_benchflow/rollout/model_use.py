"""Refusing to score a rollout in which no call reached the model, as its reward says nothing of that."""

from collections.abc import Sequence

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import AgentError, BenchError
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.roles import ResolvedRole


class ModelUnreachedError(BenchError):
    """The agents of a rollout were given a model, and none of their calls reached it."""

    phase = "agent"
    kind = "no-model-call"


def check_model_was_reached(
    context: RolloutContext, roles: Sequence[ResolvedRole], agent_error: AgentError | None
) -> None:
    """Raise if `roles` have played without reaching their models. `agent_error` is how they ended, if badly.

    A user's own agent may have no use for the model that a run names. One that never tried it gets a note.
    """
    with_model = [role for role in roles if role.plan.endpoint]
    if not with_model or context.proxy.reached_model:
        return
    needed_model = any(role.plan.needs_model for role in with_model)
    ended_before_calling = agent_error is not None and any(role.role.model for role in with_model)
    if not (needed_model or context.proxy.was_called or ended_before_calling):
        if any(role.role.model for role in with_model):
            context.journal.note("The agent made no call through the proxy, so no model's usage is recorded.")
        return

    sentences = ["No call reached the model, so there is nothing to score.", str(agent_error or "")]
    if agent_error and agent_error.kind == "agent-overflow":
        sentences.append("Choose a model, or a setting of its server, with a longer context.")
    elif layout.AGENT_LOG not in str(agent_error):
        sentences.append(f"See {layout.AGENT_LOG}.")
    raise ModelUnreachedError(" ".join(filter(None, sentences)))
