"""The compact log gives back the plain one's bytes, is far smaller, and outlives a crash at any byte."""

import gzip
import io
import json
import random

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core import layout
from pytest_benchflow.core.call_log import (
    COMPACT_MODEL_CALLS,
    CallLogWriter,
    compact_log,
    expand_log,
    logged_calls,
)
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.line_deltas import SLOTS, LineEncoder, decode_lines

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def conversation(turns, seed=0, in_one_message=False):
    """The calls of an agent whose prompts and outputs are random, so that gzip alone gains little."""
    noise = random.Random(seed)
    system, messages = noise.randbytes(4000).hex(), []
    for turn in range(turns):
        messages.append({"role": "user", "content": noise.randbytes(300).hex() + "\né"})
        sent = [*messages[:-1], messages[-1] | {"cache_control": {"type": "ephemeral"}}]
        if in_one_message:
            sent = [{"role": "user", "content": "".join(each["content"] for each in messages)}]
        yield {
            "turn": turn,
            "request": {"model": "m" * 40, "messages": sent, "system": system},
            "response": {},
        }


def write(folder, calls, compact=True, secret=None):
    journal = Journal(folder)
    if secret:
        journal.redactor.add(secret)
    writer = CallLogWriter(journal, compact=compact)
    for call in calls:
        writer.append(call)
    return folder / (COMPACT_MODEL_CALLS if compact else layout.MODEL_CALLS)


FRAGMENTS = [b',"', b', "', b"a" * 40, b"b" * 33, b'key":"' + b"0123456789" * 5, b"\xff\xc3", b"\r\n", b"}"]


@QUICK
@given(
    st.lists(st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=5)).map(b"".join), max_size=SLOTS + 8)
)
def test_any_lines_come_back_as_they_were(lines):
    stored = b"".join(map(LineEncoder().encode, lines))
    assert list(decode_lines(io.BytesIO(stored))) == lines


@QUICK
@given(st.binary(max_size=40) | st.lists(st.integers(-1, 99) | st.lists(st.integers(-1, 99), max_size=4)))
def test_any_member_is_a_line_or_a_value_error(pieces):
    header = pieces if isinstance(pieces, bytes) else json.dumps({"slot": 0, "pieces": pieces}).encode()
    try:
        (line,) = decode_lines(io.BytesIO(gzip.compress(header + b"\n" + b"x" * 50)))
    except ValueError:
        return
    assert line == b"x" * sum(each for each in pieces if isinstance(each, int))


@pytest.mark.parametrize(
    "calls",
    [
        conversation(80),
        conversation(80, in_one_message=True),
        (call for turn in zip(*(conversation(80, seed) for seed in range(10)), strict=True) for call in turn),
    ],
    ids=["one conversation", "one growing message", "ten side by side"],
)
def test_it_is_under_a_twentieth_and_expands_to_the_same_bytes(tmp_path, calls):
    calls = list(calls)
    plain, compact = write(tmp_path / "a", calls, compact=False), write(tmp_path / "b", calls)
    assert compact.stat().st_size < plain.stat().st_size / 20
    expand_log(tmp_path / "b")
    assert (tmp_path / "b" / layout.MODEL_CALLS).read_bytes() == plain.read_bytes()
    assert not compact.exists()


def test_a_crash_at_any_byte_keeps_the_finished_calls_and_more_can_follow(tmp_path):
    calls = [{"turn": turn, "request": {"system": "Be brief. " * 9}} for turn in range(3)]
    ends = [write(tmp_path / str(count), calls[:count]).stat().st_size for count in (1, 2, 3)]
    log = tmp_path / "3" / COMPACT_MODEL_CALLS
    whole = log.read_bytes()
    for size in range(len(whole) + 1):
        log.write_bytes(whole[:size])
        finished = calls[: sum(end <= size for end in ends)]
        assert list(logged_calls(tmp_path / "3", strict=True)) == finished
        write(tmp_path / "3", calls[:2], compact=False)
        assert list(logged_calls(tmp_path / "3", strict=True)) == finished + calls[:2]


def test_secrets_are_taken_out_as_in_the_plain_form(tmp_path):
    calls = [{"request": {"text": "the key is sk-0123456789abcdef"}, "response": "half a pair \ud83d"}]
    plain = write(tmp_path / "a", calls, compact=False, secret="sk-0123456789abcdef")
    compact = write(tmp_path / "b", calls, secret="sk-0123456789abcdef")
    assert b"the key is [redacted]" in gzip.decompress(compact.read_bytes())
    expand_log(tmp_path / "b")
    assert (tmp_path / "b" / layout.MODEL_CALLS).read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("compact", [False, True])
def test_adding_to_a_log_that_two_jobs_share_leaves_the_other_alone(tmp_path, compact):
    first = write(tmp_path / "a", [{"turn": 1}], compact)
    second = tmp_path / "b" / first.relative_to(tmp_path / "a")
    second.parent.mkdir(parents=True)
    second.hardlink_to(first)
    write(tmp_path / "b", [{"turn": 2}], not compact)
    assert [len(list(logged_calls(tmp_path / name))) for name in "ab"] == [1, 2]


def test_damage_is_named_and_nothing_is_removed(tmp_path):
    log = write(tmp_path, conversation(3))
    damaged = log.read_bytes()[:-8] + b"\0" * 8
    log.write_bytes(damaged)
    assert len(list(logged_calls(tmp_path))) == 2
    for read in (expand_log, lambda folder: list(logged_calls(folder, strict=True))):
        with pytest.raises(ConfigError, match=r"llm\.compact\.gz: is damaged after 2 calls"):
            read(tmp_path)
    assert {path: path.read_bytes() for path in log.parent.iterdir()} == {log: damaged}


def test_the_original_stays_if_the_compact_form_does_not_give_it_back(tmp_path, monkeypatch):
    log = write(tmp_path, conversation(3), compact=False)
    encode = LineEncoder.encode
    monkeypatch.setattr(LineEncoder, "encode", lambda self, line: encode(self, line.replace(b"1", b"2")))
    with pytest.raises(ConfigError, match="left as it is"):
        compact_log(tmp_path)
    assert list(log.parent.iterdir()) == [log]


@pytest.mark.parametrize("convert", [compact_log, expand_log])
def test_a_killed_conversion_is_finished_but_two_different_logs_are_refused(tmp_path, convert):
    calls = list(conversation(3))
    plain = write(tmp_path / "a", calls, compact=False)
    compact = write(tmp_path / "b", calls)
    (tmp_path / "b" / layout.MODEL_CALLS).write_text('{"turn": 9}\n')
    with pytest.raises(ConfigError, match="holds calls that"):
        convert(tmp_path / "b")
    plain.replace(tmp_path / "b" / layout.MODEL_CALLS)
    convert(tmp_path / "b")
    assert len(list(compact.parent.iterdir())) == 1
    assert list(logged_calls(tmp_path / "b")) == calls
