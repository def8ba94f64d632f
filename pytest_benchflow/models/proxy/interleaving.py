"""Telling whether two outputs differ only in how a command's stdout and stderr were interleaved.

An agent that reads the two through pipes of their own joins them in the order in which they happen to arrive.
"""

import re
from collections import defaultdict, deque
from collections.abc import Sequence

#: Codex's heading of an output. It is known to join the streams so, whatever they hold.
_JOINS_STREAMS = re.compile(r'\AChunk ID: |\AWall time|"chunk_id"')
#: What marks a line as stderr's in any agent's output.
_DIAGNOSTIC = re.compile(r"(?i)warning\b|\berror:|: (?:cannot|no such file|permission denied)|: .*not found$")


def interleaved_pairs(old: Sequence[str], new: Sequence[str], whole: str) -> list[tuple[int, int]] | None:
    """The index of each old line with that of the same new line, if two streams can give both orders.

    `whole` is the output that the lines come from.
    """
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, line in enumerate(new):
        places[line].append(index)
    pairs = [(index, places[line].popleft()) for index, line in enumerate(old) if places[line]]
    if not len(pairs) == len(old) == len(new):
        return None
    any_line_may_move = _JOINS_STREAMS.search(whole) is not None
    # Where each stream's last line has gone. Within a stream, the order stays.
    latest = [-1, -1]
    for index, place in pairs:
        if any_line_may_move:
            stream = 0 if place > latest[0] else 1
        else:
            stream = 1 if _DIAGNOSTIC.search(old[index]) else 0
        if place < latest[stream]:
            return None
        latest[stream] = place
    return pairs
