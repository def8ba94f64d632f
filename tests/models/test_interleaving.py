"""How an agent happened to join stdout and stderr is no difference, and any other order is one."""

import random

import pytest

from pytest_benchflow.models.proxy.interleaving import interleaved_pairs

CODEX = "Chunk ID: d16879\nWall time: 0.1 seconds\nOutput:\n"


def joined(chance, *streams):
    turns = [number for number, stream in enumerate(streams) for _ in stream]
    chance.shuffle(turns)
    lines = [iter(stream) for stream in streams]
    return [next(lines[number]) for number in turns]


@pytest.mark.parametrize(("heading", "stderr"), [(CODEX, "step {}"), ("", "gcc: warning: number {}")])
def test_any_two_joinings_of_the_same_streams_are_paired(heading, stderr):
    chance = random.Random(0)
    for _ in range(200):
        out = [str(chance.randrange(4)) for _ in range(chance.randrange(8))]
        err = [stderr.format(chance.randrange(3)) for _ in range(chance.randrange(5))]
        old, new = joined(chance, out, err), joined(chance, out, err)
        assert [new[place] for _, place in interleaved_pairs(old, new, heading)] == old


@pytest.mark.parametrize(
    ("heading", "old", "new"),
    [(CODEX, "abc", "cba"), (CODEX, "ab", "abb"), (CODEX, "aab", "abb"), ("", "ab", "ba")],
)
def test_another_order_or_other_lines_are_not(heading, old, new):
    assert interleaved_pairs(old, new, heading) is None
