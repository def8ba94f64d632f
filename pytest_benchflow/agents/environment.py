"""What every agent is given in its sandbox: a home, the way to its model, and the task's MCP servers."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pytest_benchflow.agents.protocol import AGENT_ROOT, AgentContext, AgentSetup
from pytest_benchflow.core.consent import HOST_SECRETS
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.core.names import slug
from pytest_benchflow.core.templates import resolve_env

if TYPE_CHECKING:
    from pytest_benchflow.models.proxy.model_proxy import Route
    from pytest_benchflow.tasks.settings import McpServer

_homes: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ModelLink:
    """How to reach the proxy. `url` has no path: OpenAI's clients want `/v1` after it."""

    url: str
    token: str
    model: str | None

    @property
    def env(self) -> dict[str, str]:
        """Under our own names, and those that the makers' SDKs read."""
        urls = ("BENCHFLOW_MODEL_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
        tokens = ("BENCHFLOW_MODEL_TOKEN", "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY")
        env = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            **dict.fromkeys(urls, self.url),
            **dict.fromkeys(tokens, self.token),
        }
        return {**env, "BENCHFLOW_MODEL": self.model} if self.model else env

    @classmethod
    def at(cls, port: int, route: "Route") -> "ModelLink":
        return cls(f"http://127.0.0.1:{port}", route.token, route.model)


def role_env(setup: AgentSetup) -> dict[str, str]:
    """The role's variables with their templates filled. The user's own need no consent."""
    own = {name: value for name, value in setup.role.env.items() if setup.config.agent_env.get(name) == value}
    tasks = {name: value for name, value in setup.role.env.items() if name not in own}
    return {
        **resolve_env(own, [HOST_SECRETS], setup.journal, "--bench-agent-env"),
        **resolve_env(tasks, setup.config.allow, setup.journal, f"The env of the role {setup.role.name}"),
    }


async def link_model(seat: AgentContext) -> ModelLink | None:
    return ModelLink.at(await seat.sandbox.relay(seat.route.port), seat.route) if seat.route else None


def link_env(setup: AgentSetup, seat: AgentContext, link: ModelLink | None) -> dict[str, str]:
    """Keep calls to the relay away from the task's HTTP proxy, and collect the agent's spans if asked."""
    if link is None:
        return {}
    env: dict[str, str] = {}
    known = {**seat.sandbox.env, **role_env(setup)}
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in known):
        exempt = [known.get("NO_PROXY"), known.get("no_proxy"), "127.0.0.1"]
        env |= dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(dict.fromkeys(filter(None, exempt))))
    if setup.config.agent_spans:
        env |= {
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{link.url}/v1/traces",
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json",
            "OTEL_EXPORTER_OTLP_TRACES_HEADERS": f"Authorization=Bearer%20{link.token}",
            "OTEL_BSP_SCHEDULE_DELAY": "500",
        }
    return env


async def make_home(setup: AgentSetup, seat: AgentContext) -> str:
    """An empty folder that this conversation alone owns. Its path repeats from run to run, for replay."""
    name = slug(setup.role.name)
    taken = _homes.setdefault(seat.sandbox, Counter())
    taken[name] += 1
    home = f"{AGENT_ROOT}/homes/{name}" + (f"+{taken[name]}" if taken[name] > 1 else "")
    await seat.sandbox.make_dir(f"{AGENT_ROOT}/homes")
    await seat.sandbox.make_dir(home, mode=0o700, owner=owner_of(seat), empty=True)
    return home


def owner_of(seat: AgentContext) -> str:
    return seat.user or seat.sandbox.image.user


def check_mcp(setup: AgentSetup, agent: str, abilities: Collection[str]) -> None:
    """Refuse a task whose MCP servers the agent would not see as declared."""
    for server in setup.task.environment.mcp_servers:
        needs = [
            server.transport,
            *(key for key in ("tools", "include_tags", "exclude_tags") if getattr(server, key) is not None),
        ]
        if lacking := [need for need in needs if need not in abilities]:
            raise UnsupportedError(
                f"{setup.task.manifest}: the MCP server {server.name!r} needs `{lacking[0]}`, which the "
                f"agent {agent} cannot use. `pytest-benchflow agents NAME` shows what another one takes."
            )
    mcp_servers(setup)


def mcp_servers(setup: AgentSetup) -> list["McpServer"]:
    """The task's servers, with their templates filled and `cwd` folded into the command."""
    servers = []
    for server in setup.task.environment.mcp_servers:
        where = f"{setup.task.manifest} (MCP server {server.name})"
        env = resolve_env(server.env, setup.config.allow, setup.journal, where)
        update: dict[str, Any] = {"env": env, "headers": _fill_headers(setup, server.headers, where)}
        if server.cwd and server.command:
            enter = ["-c", 'cd "$0" && exec "$@"', server.cwd, server.command, *server.args]
            update |= {"command": "/bin/sh", "args": enter, "cwd": None}
        servers.append(server.model_copy(update=update))
    return servers


def mcp_json(setup: AgentSetup) -> dict[str, Any]:
    """The task's servers in the `mcpServers` form that most MCP clients read."""
    kinds = {"streamable-http": "http", "sse": "sse"}
    return {
        "mcpServers": {
            server.name: {"type": "stdio", "command": server.command, "args": server.args, "env": server.env}
            if server.transport == "stdio"
            else {"type": kinds[server.transport], "url": server.url, "headers": server.headers}
            for server in mcp_servers(setup)
        }
    }


def _fill_headers(setup: AgentSetup, headers: Mapping[str, str], where: str) -> dict[str, str]:
    """A header's template is often only part of it, as in `Bearer ${TOKEN}`."""

    def fill(name: str, value: str) -> str:
        return re.sub(
            r"\$\{[^}]+\}",
            lambda template: resolve_env({name: template[0]}, setup.config.allow, setup.journal, where)[name],
            value,
        )

    return {name: fill(name, value) for name, value in headers.items()}
