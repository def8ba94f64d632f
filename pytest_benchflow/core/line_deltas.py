"""A compact file of long lines that mostly repeat earlier ones, as the requests of a conversation do.

Each line is one gzip member, so a line can be appended and a crash can only cut the last one short. A member
holds a JSON header, a newline and the line's new bytes. The header's `pieces` make the line up: a number
takes so many of the new bytes, and `[slot, offset, length]` copies from an earlier line. The line is then
kept in the header's `slot`.
"""

import gzip
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, BinaryIO, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt

#: How many earlier lines can be copied from: the latest of so many conversations that run side by side.
SLOTS = 32
MAX_LINE_BYTES = 2**30
#: Lines are compared key by key. JSON has one of these between two keys, with or without a space.
_SEPARATORS = (b',"', b', "')
#: A shorter copy saves nothing.
_MIN_COPY_BYTES = 32
#: More new bytes than this are compressed less and faster, as the writer runs on an event loop.
_THOROUGH_BYTES = 2**17
_BLOCK_BYTES = 2**14

_Slot = Annotated[int, Field(ge=0, lt=SLOTS)]


class _DeltaHeader(BaseModel):
    slot: _Slot
    pieces: list[NonNegativeInt | tuple[_Slot, NonNegativeInt, NonNegativeInt]]


class _KeptLine(NamedTuple):
    line: bytes
    #: Where each of its fields starts, by the field's hash.
    offsets: dict[int, int]


class LineEncoder:
    """The maker of each next line's member. It copies only from its own lines, so it can add to any file."""

    def __init__(self) -> None:
        #: By slot, with the latest last.
        self._kept: dict[int, _KeptLine] = {}

    def encode(self, line: bytes) -> bytes:
        """The bytes to append to the file for this line."""
        separator = max(_SEPARATORS, key=line[:_BLOCK_BYTES].count)
        fields = line.split(separator)
        starts = list(accumulate((len(field) + len(separator) for field in fields), initial=0))
        hashes = list(map(hash, fields))
        pieces: list[int | tuple[int, int, int]] = []
        new_bytes = []
        copied: Counter[int] = Counter()
        done = index = 0
        while index < len(fields):
            start = max(done, starts[index])
            slot, offset, length = self._longest_copy(line, start, hashes[index], start - starts[index])
            if length < _MIN_COPY_BYTES:
                index += 1
                continue
            new_bytes.append(line[done:start])
            pieces += [start - done, (slot, offset, length)]
            copied[slot] += length
            done = start + length
            index = max(index + 1, bisect_right(starts, done) - 1)
        new_bytes.append(line[done:])
        header = _DeltaHeader(slot=self._slot_to_reuse(copied), pieces=[*pieces, len(line) - done])
        self._kept.pop(header.slot, None)
        self._kept[header.slot] = _KeptLine(line, dict(zip(hashes[::-1], starts[-2::-1], strict=True)))
        member = b"".join([header.model_dump_json().encode(), b"\n", *new_bytes])
        return gzip.compress(member, 6 if len(member) < _THOROUGH_BYTES else 1, mtime=0)

    def _longest_copy(
        self, line: bytes, start: int, field_hash: int, into_field: int
    ) -> tuple[int, int, int]:
        """The slot, offset and length of what a kept line that has the same field shares from `start` on."""
        best = (0, 0, 0)
        for slot, kept in self._kept.items():
            if (field_start := kept.offsets.get(field_hash)) is not None:
                offset = field_start + into_field
                if (length := _shared_length(line, start, kept.line, offset)) >= best[2]:
                    best = (slot, offset, length)
        return best

    def _slot_to_reuse(self, copied: Counter[int]) -> int:
        """That of the line which the new one mostly repeats, or else a free one, or else the oldest."""
        for slot, length in copied.most_common(1):
            if length > 0.75 * len(self._kept[slot].line):
                return slot
        return len(self._kept) if len(self._kept) < SLOTS else next(iter(self._kept))


def _shared_length(one: bytes, one_start: int, other: bytes, other_start: int) -> int:
    """For how many bytes two texts agree from these places on, if that is enough for a copy. Otherwise 0."""
    view, limit = memoryview(one), len(one) - one_start
    length, step, is_growing = 0, _MIN_COPY_BYTES, True
    while step:
        at = one_start + length
        if length + step <= limit and other.startswith(view[at : at + step], other_start + length):
            length += step
            step *= 2 if is_growing else 1
        elif not length:
            break
        else:
            step, is_growing = step // 2, False
    return length


class CutShortError(ValueError):
    """The file ends within a line. `whole_bytes` of it come before that line."""

    def __init__(self, whole_bytes: int) -> None:
        super().__init__("it ends within a line")
        self.whole_bytes = whole_bytes


def decode_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield each line as it was given. Raises `ValueError` on coming to one that is damaged or cut short."""
    kept: dict[int, bytes] = {}
    for member in members(file):
        header_json, _, new_bytes = member.partition(b"\n")
        header = _DeltaHeader.model_validate_json(header_json)
        parts, taken, size = [], 0, 0
        for piece in header.pieces:
            if isinstance(piece, int):
                source, offset, length = new_bytes, taken, piece
                taken += piece
            else:
                source, offset, length = kept.get(piece[0], b""), piece[1], piece[2]
            size += length
            if offset + length > len(source) or size > MAX_LINE_BYTES:
                raise ValueError("a line copies more than there is")
            parts.append(memoryview(source)[offset : offset + length])
        kept[header.slot] = b"".join(parts)
        yield kept[header.slot]


def members(file: BinaryIO) -> Iterator[bytes]:
    """Yield the content of each gzip member, once its checksum has been found right."""
    block = b""
    while block := block or file.read(_BLOCK_BYTES):
        start = file.tell() - len(block)
        inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
        content = bytearray()
        while not inflater.eof:
            if not (block := block or file.read(_BLOCK_BYTES)):
                raise CutShortError(start)
            try:
                content += inflater.decompress(block)
            except zlib.error as error:
                raise ValueError(str(error)) from None
            if len(content) > MAX_LINE_BYTES:
                raise ValueError("a line is over 1 GiB")
            block = inflater.unused_data
        yield bytes(content)
