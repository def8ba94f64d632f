"""Allowlists, denylists and changes of network between phases.

A gate (shim/gate.c) joins each container's network namespace from a container of its own, which alone may
change the firewall there. Rules outlive their gate, so losing one closes the network and never opens it.
"""

import asyncio
import re
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address

from pytest_benchflow.core.backend import Network, SandboxSpec
from pytest_benchflow.core.errors import SandboxError, UnsupportedError
from pytest_benchflow.sandbox.docker.container_group import ContainerGroup
from pytest_benchflow.sandbox.docker.engine import AttachedProcess, Json
from pytest_benchflow.sandbox.docker.policy import NO, YES, Policy, PolicyDecision

QUERY, REPLY, CONNECT = b"QRC"


def is_gated(spec: SandboxSpec) -> bool:
    """Whether the engine's own choice of a network or none is not enough."""
    modes = {each.mode for each in (spec.network, *spec.later_networks)}
    return modes not in ({"public"}, {"no-network"})


class Line:
    """The conversation with one gate."""

    def __init__(self, name: str, stream: AttachedProcess) -> None:
        self.name = name
        self._stream = stream
        self._buffer = bytearray()

    async def question(self) -> tuple[int, bytes]:
        while len(self._buffer) < (end := 8 + int.from_bytes(self._buffer[4:8], "little")):
            chunk = await self._stream.read()
            if chunk is None:
                raise SandboxError("The container that guards the sandbox's network was lost. Run again.")
            if chunk[0] == 2:
                raise UnsupportedError(
                    f"The engine's kernel cannot enforce this network mode ({chunk[1].decode()}). "
                    "It needs Linux 5.2 or later, with nftables."
                )
            self._buffer += chunk[1]
        kind, data = self._buffer[0], bytes(self._buffer[8:end])
        del self._buffer[:end]
        return kind, data

    async def answer(self, answer: PolicyDecision) -> None:
        head = struct.pack("<3I", answer.verdict, len(answer.rules), len(answer.data))
        await self._stream.write(head + answer.rules + answer.data)


class Gates:
    """The gates of one sandbox. `resolvers` is the engine's list of them, filled here when first needed."""

    def __init__(self, site: ContainerGroup, resolvers: list[str]) -> None:
        self._site = site
        self._resolvers = resolvers
        self._containers: list[str] = []
        self._peers: Mapping[str, Sequence[IPv4Address]] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._network: Network | None = Network() if is_gated(site.spec) else site.spec.network

    async def guard(
        self, containers: Sequence[str], peers: Mapping[str, Sequence[IPv4Address]] | None = None
    ) -> None:
        """Put one container of each network namespace under the first policy. The agent's comes first."""
        self._containers, self._peers = list(containers), peers or {}
        await self.apply(self._site.spec.network)

    async def apply(self, network: Network) -> None:
        if network == self._network:
            return
        if not is_gated(self._site.spec):
            raise UnsupportedError(
                f"The sandbox was not started with {network.mode} among its later_networks."
            )
        self._network = None
        for name in self.close():
            await self._site.remove(name)
        if network.hosts and not self._resolvers:
            self._resolvers[:] = await self._find_resolvers()
        for container in self._containers:
            state = await self._site.engine.call("GET", f"/containers/{container}/json", ignore=[404])
            # A service that has ended sends nothing, and is never started again.
            if state and state["State"]["Running"]:
                await self._enforce(container, Policy(network, self._peers, self._resolvers))
        self._network = network

    def close(self) -> list[str]:
        """Stop answering, and return the gates that were up."""
        serving, self._serving = self._serving, {}
        for task in serving.values():
            with suppress(RuntimeError):
                task.cancel()
        return list(serving)

    async def _open(self, network_mode: str) -> Line:
        host: Json = {
            "NetworkMode": network_mode,
            "CapDrop": ["ALL"],
            "CapAdd": ["NET_ADMIN"],
        }
        if self._site.engine.info.get("PidsLimit"):
            host["PidsLimit"] = 4096
        return Line(*await self._site.start("gate", "gate", host))

    async def _find_resolvers(self) -> list[str]:
        """Those of a fresh container. The agent can rewrite the sandbox's own list."""
        line = await self._open("bridge")
        _, hello = await line.question()
        await self._site.remove(line.name)
        return [each.decode() for each in re.findall(rb"^nameserver\s+([\d.]+)\s", hello[4:] + b"\n", re.M)]

    async def _enforce(self, container: str, policy: Policy) -> None:
        line = await self._open(f"container:{container}")
        await line.answer(policy.start((await line.question())[1]))
        await line.question()
        if policy.needs_gate:
            await line.answer(PolicyDecision(YES))
            self._serving[line.name] = asyncio.create_task(self._serve(line, policy))
        else:
            await self._site.remove(line.name)

    async def _serve(self, line: Line, policy: Policy) -> None:
        handlers = {QUERY: policy.query, REPLY: policy.reply, CONNECT: policy.connect}
        with suppress(SandboxError, UnsupportedError):
            while True:
                kind, data = await line.question()
                try:
                    answer = handlers[kind](data)
                except ValueError:
                    answer = PolicyDecision(NO)
                await line.answer(answer)
        # Left without the network that it was promised, the agent would fail and be scored for it.
        with suppress(SandboxError):
            await self._site.engine.call("POST", f"/containers/{self._containers[0]}/kill")
