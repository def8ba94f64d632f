"""How an agent reaches its model, as far as that changes what the agent sends."""

from typing import TYPE_CHECKING, Self

from pydantic import BaseModel

if TYPE_CHECKING:
    from pytest_benchflow.models.providers.endpoints import Endpoint


class ModelAccess(BaseModel):
    """The facts about an endpoint by which an agent is set up.

    Claude Code has other prompts, skills and tools under a subscription. So a recording keeps these facts,
    and a replay, which has no endpoint, sets the agent up by them.
    """

    #: It is the official API of the maker of the agent's dialect.
    at_maker: bool = False
    #: A subscription pays, and its plan where that is known.
    subscription: bool = False
    plan: str | None = None

    @classmethod
    def of(cls, endpoint: "Endpoint") -> Self:
        plans = [api.credential.plan for api in endpoint.apis.values() if api.credential.subscription]
        return cls(at_maker=endpoint.native, subscription=bool(plans), plan=plans[0] if plans else None)
