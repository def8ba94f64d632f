"""The firewall rules of a sandbox's network namespace.

They are nftables rules, encoded as the netlink messages that the kernel takes, so that no image needs the
`nft` program.
"""

import struct
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_network

Subnet = IPv4Network | IPv6Network
#: The gate's own packets carry this, and only a process with a network capability can set it.
OWN_MARK = 0xBF10
TCP, UDP, ICMPV6 = 6, 17, 58
_DNS_PORT = 53
_NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT = 135, 136

_TABLE = b"benchflow\0"
# The numbers below are those of the kernel's netlink and nf_tables headers.
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE = 0, 2, 3, 6
_BATCH_BEGIN, _BATCH_END = 16, 17
_NFTABLES_SUBSYSTEM = 10
_FLAG_REQUEST, _FLAG_CREATE, _FLAG_APPEND = 0x1, 0x400, 0x800
_FAMILY_INET, _FAMILY_IPV4, _FAMILY_IPV6 = 1, 2, 10
_VERDICT_REGISTER, _DATA_REGISTER = 0, 1
_VERDICT_ACCEPT = 1
_REJECT_WITH_RESET, _REJECT_WITH_ICMP = 1, 2
_ICMP_PROHIBITED = b"\3"
_EQUAL, _AT_MOST, _AT_LEAST = 0, 3, 5
_META_MARK, _META_DEVICE_TYPE, _META_FAMILY, _META_PROTOCOL = 3, 9, 15, 16
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_OUTPUT_HOOK = 3
_LOOPBACK_DEVICE = 772
_NAT_PRIORITY, _FILTER_PRIORITY = -150, 0
# Offsets in a packet's headers.
_IPV4_DESTINATION, _IPV6_DESTINATION, _DESTINATION_PORT, _ICMP_TYPE = 16, 24, 2, 0
#: A netlink header (length, type, flags, sequence, port) and netfilter's (family, version, resource id).
_HEADER = struct.Struct("<IHHII4B")
# The engine's resolver also listens on ports of its own there, which would answer for any name.
_ENGINE_RESOLVER = ip_network("127.0.0.11")


def _attributes(*values: bytes | int | None) -> bytes:
    """Netlink attributes, numbered from 1 by their position. None skips a number."""
    packed = b""
    for number, value in enumerate(values, 1):
        if value is not None:
            data = struct.pack(">i", value) if isinstance(value, int) else value
            padding = bytes(-len(data) % 4)
            packed += struct.pack("<HH", 4 + len(data), number) + data + padding
    return packed


def _expression(name: bytes, *values: bytes | int) -> bytes:
    """One nftables expression. A rule is expressions joined: first its matches, then its action."""
    return _attributes(_attributes(name + b"\0", _attributes(*values)))


def _compare(operator: int, value: bytes) -> bytes:
    return _expression(b"cmp", _DATA_REGISTER, operator, _attributes(value))


def _match_meta(key: int, value: bytes) -> bytes:
    return _expression(b"meta", _DATA_REGISTER, key) + _compare(_EQUAL, value)


def _match_range(header: int, offset: int, first: bytes, last: bytes) -> bytes:
    """Matches a packet whose field at `offset` in `header` lies between `first` and `last`."""
    load = _expression(b"payload", _DATA_REGISTER, header, offset, len(first))
    return load + _compare(_AT_LEAST, first) + _compare(_AT_MOST, last)


def _match_destination(subnet: Subnet) -> bytes:
    if subnet.version == 4:
        family, offset = _FAMILY_IPV4, _IPV4_DESTINATION
    else:
        family, offset = _FAMILY_IPV6, _IPV6_DESTINATION
    first, last = subnet.network_address.packed, subnet.broadcast_address.packed
    return _match_meta(_META_FAMILY, bytes([family])) + _match_range(_NETWORK_HEADER, offset, first, last)


def _match_protocol(protocol: int) -> bytes:
    return _match_meta(_META_PROTOCOL, bytes([protocol]))


def _redirect(port: int) -> bytes:
    load = _expression(b"immediate", _DATA_REGISTER, _attributes(port.to_bytes(2)))
    return load + _expression(b"redir", _DATA_REGISTER)


_ACCEPT = _expression(b"immediate", _VERDICT_REGISTER, _attributes(None, _attributes(_VERDICT_ACCEPT)))
_ACCEPT_FROM_GATE = _match_meta(_META_MARK, struct.pack("<I", OWN_MARK)) + _ACCEPT


def _reject_rules(match: bytes = b"") -> list[bytes]:
    """Rules that reject what matches. It is not dropped, so that tools fail without waiting for a timeout."""
    return [
        match + _match_protocol(TCP) + _expression(b"reject", _REJECT_WITH_RESET),
        match + _expression(b"reject", _REJECT_WITH_ICMP, _ICMP_PROHIBITED),
    ]


def _accept_rules(subnets: Sequence[Subnet]) -> list[bytes]:
    """Rules that accept the loopback, IPv6 neighbour discovery, and what goes to `subnets`."""
    loopback = _match_meta(_META_DEVICE_TYPE, struct.pack("<H", _LOOPBACK_DEVICE))
    discovery = _match_protocol(ICMPV6) + _match_range(
        _TRANSPORT_HEADER, _ICMP_TYPE, bytes([_NEIGHBOUR_SOLICITATION]), bytes([_NEIGHBOUR_ADVERTISEMENT])
    )
    destinations = [_match_destination(subnet) for subnet in (ip_network("127.0.0.0/8"), *subnets)]
    return [match + _ACCEPT for match in (loopback, discovery, *destinations)]


def _message(kind: int, body: bytes, flags: int = _FLAG_CREATE | _FLAG_APPEND) -> bytes:
    length = _HEADER.size + len(body)
    message_type = _NFTABLES_SUBSYSTEM << 8 | kind
    return _HEADER.pack(length, message_type, _FLAG_REQUEST | flags, 0, 0, _FAMILY_INET, 0, 0, 0) + body


def _batch(*messages: bytes) -> bytes:
    """Messages as one batch, which the kernel applies all at once, or not at all."""

    def marker(kind: int) -> bytes:
        return _HEADER.pack(_HEADER.size, kind, _FLAG_REQUEST, 0, 0, 0, 0, 0, _NFTABLES_SUBSYSTEM)

    return marker(_BATCH_BEGIN) + b"".join(messages) + marker(_BATCH_END)


def _add_rules(chain: bytes, rules: Iterable[bytes]) -> bytes:
    return b"".join(_message(_NEW_RULE, _attributes(_TABLE, chain + b"\0", None, rule)) for rule in rules)


def _add_chain(kind: bytes, priority: int, rules: Iterable[bytes]) -> bytes:
    """Messages that make a chain for outgoing packets, named after its `kind`, with these rules."""
    name = kind + b"\0"
    hook = _attributes(_OUTPUT_HOOK, priority)
    chain = _message(_NEW_CHAIN, _attributes(_TABLE, None, name, hook, None, None, name))
    return chain + _add_rules(kind, rules)


_ADD_TABLE = _message(_NEW_TABLE, _attributes(_TABLE), _FLAG_CREATE)
# The table is added first, since deleting one that does not exist would fail the batch.
_REMOVE_TABLE = _ADD_TABLE + _message(_DELETE_TABLE, _attributes(_TABLE), 0)


def open_all() -> bytes:
    """A batch that removes all of our rules."""
    return _batch(_REMOVE_TABLE)


def block(subnets: Sequence[Subnet], peers: Sequence[Subnet]) -> bytes:
    """A batch that lets everything out, except to `subnets`. `peers` stay in reach in any case."""
    rules = _accept_rules(peers)
    for subnet in subnets:
        rules += _reject_rules(_match_destination(subnet))
    return _batch(_REMOVE_TABLE, _ADD_TABLE, _add_chain(b"filter", _FILTER_PRIORITY, rules))


def allow(subnets: Sequence[Subnet], dns_port: int) -> bytes:
    """A batch that lets nothing out, except to `subnets`, and sends name lookups to the gate's `dns_port`."""
    port = _DNS_PORT.to_bytes(2)
    lookups = (
        _match_destination(ip_network("0.0.0.0/0"))
        + _match_protocol(UDP)
        + _match_range(_TRANSPORT_HEADER, _DESTINATION_PORT, port, port)
    )
    nat_rules = [
        _ACCEPT_FROM_GATE,
        # Lookups at a server of the task's own, on the usual loopback address, do not go to the gate.
        _match_destination(ip_network("127.0.0.1")) + _ACCEPT,
        lookups + _redirect(dns_port),
    ]
    filter_rules = [
        _ACCEPT_FROM_GATE,
        *_reject_rules(_match_destination(_ENGINE_RESOLVER)),
        *_accept_rules(subnets),
        *_reject_rules(),
    ]
    return _batch(
        _REMOVE_TABLE,
        _ADD_TABLE,
        _add_chain(b"nat", _NAT_PRIORITY, nat_rules),
        _add_chain(b"filter", _FILTER_PRIORITY, filter_rules),
    )


def through_gate(addresses: Sequence[Subnet], port: int) -> bytes:
    """A batch that adds to the rules of `allow`: connections to these addresses go to the gate's `port`."""
    rules = [_match_destination(address) + _match_protocol(TCP) + _redirect(port) for address in addresses]
    return _batch(_add_rules(b"nat", rules))
