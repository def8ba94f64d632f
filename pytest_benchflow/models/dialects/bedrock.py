"""Reading Bedrock's stream, in which binary frames wrap Anthropic's events."""

import base64
import struct

from pytest_benchflow.models.dialects.wire import frame, parse_object

#: A frame opens with its own length, that of its headers and a checksum. Another checksum closes it.
_PRELUDE_BYTES = 12
_CHECKSUM_BYTES = 4
#: Anthropic's name for each exception that is not simply a fault of the service.
_ERROR_TYPES = {
    b"throttlingException": "rate_limit_error",
    b"serviceUnavailableException": "overloaded_error",
    b"validationException": "invalid_request_error",
}


class BedrockFrames:
    """A converter of Bedrock's frames into the server-sent events that Anthropic's own API sends."""

    def __init__(self) -> None:
        self._held = b""

    def as_events(self, chunk: bytes) -> bytes:
        """The events of the frames that `chunk` completes."""
        held = self._held + chunk
        events = []
        while len(held) >= _PRELUDE_BYTES:
            frame_length, headers_length = struct.unpack_from(">II", held)
            if len(held) < frame_length or frame_length < _PRELUDE_BYTES + _CHECKSUM_BYTES:
                break
            payload_start = _PRELUDE_BYTES + headers_length
            headers = held[_PRELUDE_BYTES:payload_start]
            payload = parse_object(held[payload_start : frame_length - _CHECKSUM_BYTES]) or {}
            held = held[frame_length:]
            event = parse_object(base64.b64decode(payload.get("bytes", "")))
            if not event:  # A frame without an event is an exception, whose type is among its headers.
                kind = next((kind for name, kind in _ERROR_TYPES.items() if name in headers), "api_error")
                event = {"type": "error", "error": {"type": kind, "message": payload.get("message", "")}}
            events.append(frame("anthropic", event))
        self._held = held
        return b"".join(events)
