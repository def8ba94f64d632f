"""The digests of live Python objects, and of files that are read once."""

import functools
import logging
import threading
import time
from pathlib import Path

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core import file_hashes
from pytest_benchflow.core.code_digest import object_digest

SOURCE = """
HINT = "look again"
def helper(): return HINT
def user(round, instruction, result, limit=3): return helper()
def unrelated(): return 1
"""


class Counting(bf.BaseUser):
    def __init__(self, hint, **more):
        self.hint, self.calls, self.more, self.itself = hint, [], more, self
        self.lock, self.log = threading.Lock(), logging.getLogger(hint + str(time.time()))

    async def run(self, round, instruction, round_result=None):
        self.calls.append(round)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("look again", "give up", False),
        ("return HINT", "return HINT * 2", False),
        ("limit=3", "limit=4", False),
        ("return 1", "return 2", True),
        ("HINT =", "\n\nHINT =", True),
    ],
)
@pytest.mark.parametrize("has_file", [True, False])
def test_a_function_counts_with_the_code_and_data_that_it_uses(tmp_path, old, new, is_same, has_file):
    digests = []
    for name, source in (("a.py", SOURCE), ("b.py", SOURCE.replace(old, new))):
        if has_file:
            (tmp_path / name).write_text(source)
        names = {"__name__": name}
        exec(compile(source, str(tmp_path / name), "exec"), names)
        digests.append(object_digest(bf.FunctionUser(names["user"])))
    assert (digests[0] == digests[1]) == is_same


def test_closures_partials_lambdas_and_our_own_objects_differ_by_what_they_hold():
    def closure(word):
        return lambda: word

    things = [closure("a"), closure("b"), functools.partial(closure, "a"), functools.partial(closure, "b")]
    things += [lambda: 1, lambda: 2, bf.LLMJudgeRewardFunc("Good?"), bf.LLMJudgeRewardFunc("Bad?")]
    assert len({object_digest(each) for each in things}) == len(things)
    assert object_digest(closure("a")) == object_digest(things[0])


async def test_an_object_counts_as_it_was_first_seen_without_its_places_and_keys(tmp_path):
    user = Counting("a", url="http://localhost:1", port=1, api_key="sk-1", out=tmp_path / "one")
    digest = object_digest(user)
    await user.run(0, "")
    same = Counting("a", url="http://localhost:2", port=2, api_key="sk-2", out=str(tmp_path / "two"))
    assert object_digest(user) == object_digest(same) == digest
    assert object_digest(Counting("b", **same.more)) != digest


@pytest.mark.parametrize("size", [10, 2**20])
def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch, size):
    file, reads = tmp_path / "data", []
    read = file_hashes._read_hash
    monkeypatch.setattr(file_hashes, "_read_hash", lambda name: reads.append(Path(name)) or read(name))
    hashes = []
    for byte in (b"a", b"b"):
        file.write_bytes(byte * size)
        time.sleep(0.03)
        hashes += [file_hashes.file_hash(file), file_hashes.file_hash(file)]
    assert hashes[0] == hashes[1] != hashes[2] == hashes[3]
    assert reads == [file, file]
    file_hashes._hash_of_version.cache_clear()  # As in another worker.
    assert file_hashes.file_hash(file) == hashes[3]
    assert len(reads) == (2 if size == 2**20 else 3)
