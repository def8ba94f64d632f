"""Reading the host names in a sandbox's traffic. Whatever is malformed raises `ValueError`."""

import functools
import re
import ssl
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address

#: Types of DNS record.
A, CNAME, AAAA = 1, 5, 28
#: The DNS response code NXDOMAIN.
NO_SUCH_NAME = 3

_DNS_HEADER_BYTES = 12
#: A response, with recursion desired and available.
_RESPONSE_FLAGS = 0x8180
_CLASS_INTERNET = 1
#: A length byte with these bits set starts a pointer to a name elsewhere in the message.
_POINTER_BITS = 0xC0
_POINTER_TO_QUESTION = _POINTER_BITS << 8 | _DNS_HEADER_BYTES
#: What follows a record's name: its type, its class, its time to live and the size of its data.
_RECORD_FIELDS = struct.Struct(">HHIH")
#: Bounds the reading of a name, whose pointers may form a loop.
_MAX_NAME_PARTS = 256
_TLS_HANDSHAKE_START = b"\x16\x03"

_LABEL = re.compile(rb"[\w*-]+")
_METHODS = b"GET HEAD POST PUT DELETE CONNECT OPTIONS TRACE PATCH".split()
_REQUEST_LINE = re.compile(rb"(?:CONNECT +(\S+)|\S+ +(?:[a-z]+://([^/?\s]*))?\S*) +HTTP/1\.\d\s*", re.I)


class IncompleteData(Exception):
    """An error raised when more bytes are needed to tell which host a connection asks for."""


@dataclass(frozen=True)
class DnsMessage:
    """A DNS message with one question."""

    name: str
    type: int

    header_and_question: bytes
    aliases: tuple[str, ...]
    addresses: tuple[IPv4Address, ...]

    def answer(self, addresses: Sequence[IPv4Address] = (), code: int = 0) -> bytes:
        """A response to the question, with these addresses and this response code. It is not to be cached."""
        message_id = self.header_and_question[:2]
        question = self.header_and_question[_DNS_HEADER_BYTES:]
        header = message_id + struct.pack(">5H", _RESPONSE_FLAGS | code, 1, len(addresses), 0, 0)
        record_head = _POINTER_TO_QUESTION.to_bytes(2) + _RECORD_FIELDS.pack(A, _CLASS_INTERNET, 0, 4)
        return header + question + b"".join(record_head + address.packed for address in addresses)


def read_dns_message(packet: bytes) -> DnsMessage:
    """Parse a DNS query or response."""
    try:
        questions, answers = struct.unpack_from(">HH", packet, 4)
        if questions != 1:
            raise ValueError("not one question")
        name, offset = _read_name(packet, _DNS_HEADER_BYTES)
        question_type, _ = struct.unpack_from(">HH", packet, offset)
        offset += 4
        header_and_question = packet[:offset]
        aliases, addresses = [], []
        for _ in range(answers):
            _, offset = _read_name(packet, offset)
            kind, _, _, size = _RECORD_FIELDS.unpack_from(packet, offset)
            offset += _RECORD_FIELDS.size
            if kind == CNAME:
                aliases.append(_read_name(packet, offset)[0])
            elif kind == A:
                addresses.append(IPv4Address(packet[offset : offset + size]))
            offset += size
    except (struct.error, IndexError) as error:
        raise ValueError("cut short") from error
    return DnsMessage(name, question_type, header_and_question, tuple(aliases), tuple(addresses))


def _read_name(packet: bytes, offset: int) -> tuple[str, int]:
    """The host name at `offset`, and the offset of what follows it."""
    labels: list[bytes] = []
    # Where a name has pointers, what follows it comes after the first of them.
    end = 0
    for _ in range(_MAX_NAME_PARTS):
        size = packet[offset]
        if size == 0:
            return b".".join(labels).decode().lower(), end or offset + 1
        if size >= _POINTER_BITS:
            end = end or offset + 2
            offset = (size & ~_POINTER_BITS) << 8 | packet[offset + 1]
        elif _LABEL.fullmatch(label := packet[offset + 1 : offset + 1 + size]):
            labels.append(label)
            offset += 1 + size
        else:
            break
    raise ValueError("not a host name")


def names_in_opening(data: bytes) -> list[str]:
    """The hosts that a connection's first bytes ask for: none, unless it speaks TLS or HTTP."""
    if _TLS_HANDSHAKE_START.startswith(data[:2]):
        return [_server_name(data)]
    data = data.lstrip()
    first_line, newline, _ = data.partition(b"\n")
    if not newline and any((method + b" ").startswith(first_line[: len(method) + 1]) for method in _METHODS):
        raise IncompleteData
    request = _REQUEST_LINE.fullmatch(first_line)
    if not request:
        return []
    head, *rest = re.split(rb"\n\r?\n", data, maxsplit=1)
    if not rest:
        raise IncompleteData
    hosts = [*filter(None, request.groups()), *re.findall(rb"^host[ \t]*:(.*)", head, re.I | re.M)]
    # Without the user's name, a final dot or the port.
    return [re.sub(r"^.*@|\.?(:\d*)?$", "", host.strip().decode("ascii").lower()) for host in hosts]


class _ServerNameRecorder(ssl.SSLObject):
    """The server's side of a TLS handshake, which notes the name that the client asked for."""

    server_name: str | None = None


@functools.cache
def _recording_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sslobject_class = _ServerNameRecorder
    context.sni_callback = lambda recorder, name, _: setattr(recorder, "server_name", name)
    return context


def _server_name(hello: bytes) -> str:
    """The server name in a TLS ClientHello.

    OpenSSL reads the message, however it is split. The handshake then fails for want of a certificate.
    """
    incoming = ssl.MemoryBIO()
    incoming.write(hello)
    recorder = _recording_context().wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with suppress(ssl.SSLError):
        try:
            recorder.do_handshake()
        except ssl.SSLWantReadError:
            raise IncompleteData from None
    if name := getattr(recorder, "server_name", None):
        return str(name).lower().removesuffix(".")
    raise ValueError("TLS without a server name")
