"""What a network policy lets through. The gate asks, and this answers."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, ip_network
from typing import NamedTuple

from pytest_benchflow.core.backend import Network
from pytest_benchflow.sandbox.docker import firewall, packets

#: The verdicts. MORE asks the gate for more of a connection's bytes, or to pass a query on to the resolvers.
NO, YES, MORE = range(3)
#: Past this many addresses, lookups make no further ones reachable.
MAX_ADDRESSES = 10_000


class PolicyDecision(NamedTuple):
    """The answer to a gate's request: a verdict, firewall changes to apply, and data for the gate."""

    verdict: int
    rules: bytes = b""
    data: bytes = b""


class NetworkPolicy:
    """The rules for which name lookups and connections a sandbox may make.

    Where names matter, an address is reachable only once a lookup of a permitted name has given it.

    `peers` are the addresses of the task's own services by name, which every mode leaves in reach.
    """

    def __init__(
        self, network: Network, peers: Mapping[str, Sequence[IPv4Address]], resolvers: Sequence[str]
    ) -> None:
        self._mode = network.mode
        self._peers = peers
        self._resolvers = b"".join(IPv4Address(each).packed for each in resolvers)
        self._names: list[str] = []
        self._subnets: list[firewall.Subnet] = []
        self._reachable: set[IPv4Address] = set()
        self._port = 0
        for host in network.hosts if network.mode in ("allowlist", "denylist") else ():
            try:
                self._subnets.append(ip_network(host.strip("[]"), strict=False))
            except ValueError:
                self._names.append(host.lower().removesuffix("."))

    @property
    def needs_gate(self) -> bool:
        """Whether the gate must stay, or the firewall's rules do it all."""
        return bool(self._names) or (self._mode in ("allowlist", "no-network") and bool(self._peers))

    def permits(self, name: str) -> bool:
        """Whether a host name may be reached. It must be in lower case, with no final dot."""
        if self._mode == "denylist":
            return not any(
                name == each or name.endswith("." + each.removeprefix("*.")) for each in self._names
            )
        return any(name.endswith(each[1:]) if each.startswith("*.") else name == each for each in self._names)

    def start(self, hello: bytes) -> PolicyDecision:
        """The first firewall rules, for a new gate whose `hello` names its two ports."""
        self._port, dns_port = struct.unpack_from(">HH", hello)
        peer_addresses: set[IPv4Address] = set()
        for addresses in self._peers.values():
            peer_addresses.update(addresses)
        peers = [ip_network(address) for address in sorted(peer_addresses)]
        if self._mode == "public":
            return PolicyDecision(YES, firewall.open_all())
        if self._mode == "denylist" and not self._names:
            return PolicyDecision(YES, firewall.block(self._subnets, peers))
        listed = self._subnets if self._mode == "allowlist" else []
        return PolicyDecision(YES, firewall.allow([*peers, *listed], dns_port))

    def query(self, packet: bytes) -> PolicyDecision:
        """Answer a DNS query here, or name the resolvers that the gate is to pass it on to."""
        lookup = packets.read_dns_message(packet)
        if lookup.name in self._peers:
            addresses = self._peers[lookup.name] if lookup.type == packets.A else ()
            return PolicyDecision(YES, data=lookup.answer(addresses))
        if not self.permits(lookup.name):
            return PolicyDecision(YES, data=lookup.answer(code=packets.NO_SUCH_NAME))
        if lookup.type == packets.AAAA:
            return PolicyDecision(YES, data=lookup.answer())
        return PolicyDecision(MORE, data=self._resolvers)

    def reply(self, packet: bytes) -> PolicyDecision:
        """Check a resolver's reply, and make the addresses in it reachable through the gate."""
        lookup = packets.read_dns_message(packet)
        names = [lookup.name]
        if self._mode == "denylist":
            names += lookup.aliases
        if not all(map(self.permits, names)):
            return PolicyDecision(YES, data=lookup.answer(code=packets.NO_SUCH_NAME))
        # A listed address is the firewall's to accept or refuse, whatever name led to it.
        listed = [*self._subnets, ip_network("127.0.0.0/8"), ip_network("0.0.0.0/8")]
        unlisted = {address for address in lookup.addresses if not any(address in each for each in listed)}
        new = unlisted - self._reachable
        if not new or len(self._reachable) > MAX_ADDRESSES:
            return PolicyDecision(YES, data=packet)
        self._reachable |= new
        return PolicyDecision(YES, firewall.through_gate([*map(ip_network, new)], self._port), packet)

    def connect(self, opening: bytes) -> PolicyDecision:
        """Judge a connection by its first bytes.

        Many names can share an address, so TLS and HTTP must also ask for a permitted one.
        """
        with suppress(packets.IncompleteData):
            return PolicyDecision(YES if all(map(self.permits, packets.names_in_opening(opening))) else NO)
        return PolicyDecision(MORE)
