"""Network gates, which enforce allowlists, denylists and changes of network between phases.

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
from pytest_benchflow.sandbox.docker.engine import STDERR, AttachedProcess, Json
from pytest_benchflow.sandbox.docker.policy import NO, YES, NetworkPolicy, PolicyDecision

#: What a gate asks about: a DNS query, a resolver's reply, or the first bytes of a connection.
QUERY, REPLY, CONNECT = b"QRC"
#: A request starts with its kind and its length, in four bytes each.
_HEADER_BYTES = 8
#: A gate's first request holds its two ports, and then its /etc/resolv.conf.
_HELLO_PORTS_BYTES = 4
_GATE_PIDS_LIMIT = 4096


def is_gated(spec: SandboxSpec) -> bool:
    """Whether the sandbox needs gates. By itself, an engine gives only a network or none, for good."""
    modes = {each.mode for each in (spec.network, *spec.later_networks)}
    return modes not in ({"public"}, {"no-network"})


def is_always_offline(spec: SandboxSpec) -> bool:
    """Whether the sandbox has no network in any phase, which the engine enforces without a gate."""
    return spec.network.mode == "no-network" and not is_gated(spec)


class GateChannel:
    """The stream over which one gate sends requests and gets our decisions. `name` is its container's."""

    def __init__(self, name: str, stream: AttachedProcess) -> None:
        self.name = name
        self._stream = stream
        self._buffer = bytearray()

    async def read_request(self) -> tuple[int, bytes]:
        """The kind and the data of the gate's next request."""
        while len(self._buffer) < self._request_end():
            chunk = await self._stream.read()
            if chunk is None:
                raise SandboxError("The container that guards the sandbox's network was lost. Run again.")
            stream, output = chunk
            if stream == STDERR:
                raise UnsupportedError(
                    f"The engine's kernel cannot enforce this network mode ({output.decode()}). "
                    "It needs Linux 5.2 or later, with nftables."
                )
            self._buffer += output
        end = self._request_end()
        kind = self._buffer[0]
        data = bytes(self._buffer[_HEADER_BYTES:end])
        del self._buffer[:end]
        return kind, data

    def _request_end(self) -> int:
        return _HEADER_BYTES + int.from_bytes(self._buffer[4:_HEADER_BYTES], "little")

    async def send_decision(self, decision: PolicyDecision) -> None:
        """Answer the gate's last request."""
        head = struct.pack("<3I", decision.verdict, len(decision.rules), len(decision.data))
        await self._stream.write(head + decision.rules + decision.data)


class NetworkGates:
    """The network gates of one sandbox.

    `resolvers` is the list of DNS servers that all sandboxes of the engine share. It is filled here when
    first needed.
    """

    def __init__(self, group: ContainerGroup, resolvers: list[str]) -> None:
        self._group = group
        self._resolvers = resolvers
        self._containers: list[str] = []
        self._peers: Mapping[str, Sequence[IPv4Address]] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        #: The network in force, or None from the start of a change until it has succeeded.
        self._network: Network | None = Network() if is_gated(group.spec) else group.spec.network

    async def guard(
        self, containers: Sequence[str], peers: Mapping[str, Sequence[IPv4Address]] | None = None
    ) -> None:
        """Put containers under the sandbox's first network policy.

        Give one container of each network namespace, with the agent's first. `peers` are the addresses of the
        task's own services, by name.
        """
        self._containers = list(containers)
        self._peers = peers or {}
        await self.apply(self._group.spec.network)

    async def apply(self, network: Network) -> None:
        """Put every guarded container under `network`, replacing the gates of the last policy."""
        if network == self._network:
            return
        if not is_gated(self._group.spec):
            raise UnsupportedError(
                f"The sandbox was not started with {network.mode} among its later_networks."
            )
        self._network = None
        for name in self.close():
            await self._group.remove(name)
        if network.hosts and not self._resolvers:
            self._resolvers[:] = await self._find_resolvers()
        for container in self._containers:
            state = await self._group.engine.call("GET", f"/containers/{container}/json", ignore=[404])
            # A service that has ended sends nothing, and is never started again.
            if state and state["State"]["Running"]:
                await self._enforce(container, NetworkPolicy(network, self._peers, self._resolvers))
        self._network = network

    def close(self) -> list[str]:
        """Stop answering the gates, and return the names of those that were up."""
        serving, self._serving = self._serving, {}
        for task in serving.values():
            with suppress(RuntimeError):
                task.cancel()
        return list(serving)

    async def _start_gate(self, network_mode: str) -> GateChannel:
        host_config: Json = {
            "NetworkMode": network_mode,
            "CapDrop": ["ALL"],
            "CapAdd": ["NET_ADMIN"],
        }
        if self._group.engine.info.get("PidsLimit"):
            host_config["PidsLimit"] = _GATE_PIDS_LIMIT
        name, stream = await self._group.start("gate", "gate", host_config)
        return GateChannel(name, stream)

    async def _find_resolvers(self) -> list[str]:
        """The DNS servers of a fresh container. The sandbox's own list is one that the agent can rewrite."""
        gate = await self._start_gate("bridge")
        _, hello = await gate.read_request()
        await self._group.remove(gate.name)
        resolv_conf = hello[_HELLO_PORTS_BYTES:] + b"\n"
        return [each.decode() for each in re.findall(rb"^nameserver\s+([\d.]+)\s", resolv_conf, re.M)]

    async def _enforce(self, container: str, policy: NetworkPolicy) -> None:
        """Set a container's firewall through a new gate, which stays only if the policy needs it."""
        gate = await self._start_gate(f"container:{container}")
        _, hello = await gate.read_request()
        await gate.send_decision(policy.start(hello))
        # Its second request says that the rules are in force.
        await gate.read_request()
        if policy.needs_gate:
            await gate.send_decision(PolicyDecision(YES))
            self._serving[gate.name] = asyncio.create_task(self._serve(gate, policy))
        else:
            await self._group.remove(gate.name)

    async def _serve(self, gate: GateChannel, policy: NetworkPolicy) -> None:
        """Answer a gate's requests. If the gate is lost, kill the agent's container."""
        handlers = {QUERY: policy.query, REPLY: policy.reply, CONNECT: policy.connect}
        with suppress(SandboxError, UnsupportedError):
            while True:
                kind, data = await gate.read_request()
                try:
                    decision = handlers[kind](data)
                except ValueError:
                    decision = PolicyDecision(NO)
                await gate.send_decision(decision)
        # Left without the network that it was promised, the agent would fail and be scored for it.
        with suppress(SandboxError):
            await self._group.engine.call("POST", f"/containers/{self._containers[0]}/kill")
