"""Whatever comes out of a sandbox, or lies in an archive, the host refuses it or stays within bounds."""

import asyncio
import io
import stat
import struct
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.errors import ConfigError, SandboxError
from pytest_benchflow.sandbox.shim.channel import CHUNK, EXIT, OUTPUT, Channel
from pytest_benchflow.sandbox.shim.folders import records_to_folder
from pytest_benchflow.sandbox.shim.trees import HARD_LINK, TreeRecord, tar_to_records

SEEDED = settings(derandomize=True, max_examples=150, deadline=None, database=None)


class FakeShim:
    """A process that answers the first request with `reply(id)`, then ends."""

    def __init__(self, reply):
        self._reply = reply
        self._chunks = asyncio.get_running_loop().create_future()

    async def write(self, data):
        if not self._chunks.done():
            self._chunks.set_result(iter(self._reply(struct.unpack_from("<I", data)[0])))

    async def read(self):
        chunk = next(await self._chunks, None)
        return None if chunk is None else (OUTPUT, chunk)


def frame(id, kind, payload, size=None):
    return struct.pack("<III", id, kind, len(payload) if size is None else size) + payload


@pytest.mark.parametrize(
    "reply",
    [
        lambda id: [frame(id, OUTPUT, b"", size=2**32 - 1)],
        lambda id: [frame(id, EXIT, b"x")],
        lambda id: [frame(id, 99, b"")],
        lambda id: iter(lambda: frame(id, OUTPUT, bytes(CHUNK)), None),
        lambda id: iter(lambda: frame(id, OUTPUT, b"") * 1000, None),
    ],
    ids=["huge frame", "short number", "unknown kind", "past the window", "endless empty frames"],
)
async def test_a_bad_frame_loses_the_sandbox(reply):
    with pytest.raises(SandboxError, match="not the shim's"):
        await Channel(FakeShim(reply), "test").open("spawn").wait()


@SEEDED
@given(st.lists(st.tuples(st.sampled_from([None, 0, 2**31]), st.integers(0, 9), st.binary(max_size=6))))
def test_any_frames_give_an_answer_or_our_error(frames):
    async def ask():
        channel = Channel(FakeShim(lambda id: [frame(other or id, *rest) for other, *rest in frames]), "test")
        try:
            assert isinstance((await channel.ask("hello"))[0], int)
        except SandboxError as error:
            assert "was lost" in str(error)

    asyncio.run(ask())


async def test_a_nul_is_refused_before_it_can_split_a_word():
    with pytest.raises(ConfigError, match="NUL"):
        Channel(FakeShim(list), "test").open("spawn", "a\0b")


PATHS = st.sampled_from(["/a", "/b", "/a/b", "/a/secret", "/a/b/secret", "/../secret", "secret", "/a/", ""])
LINKS = st.sampled_from(
    [".", "..", "a/..", "b/..", "../secret", "a/../secret", "/a", "/../secret", "/a/secret"]
)
KINDS = st.sampled_from([(stat.S_IFDIR, 0), (stat.S_IFLNK, 0), (stat.S_IFREG, 0), (stat.S_IFREG, HARD_LINK)])


@SEEDED
@given(st.lists(st.tuples(PATHS, KINDS, LINKS), max_size=5))
def test_no_stream_reaches_out_of_a_download(tmp_path_factory, entries):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "secret").write_text("canary")
    records = [
        TreeRecord(path, kind | 0o777, 0, link=link, flags=flags) for path, (kind, flags), link in entries
    ]
    stream = b"".join(map(bytes, [TreeRecord("", stat.S_IFDIR | 0o755, 0), *records]))
    with suppress(ValueError, OSError):
        records_to_folder(io.BytesIO(stream), outside / "target", "/app")
    assert {path.name for path in outside.iterdir()} == {"secret", "target"}
    assert ((outside / "secret").read_text(), (outside / "secret").stat().st_nlink) == ("canary", 1)
    assert all(path.resolve().is_relative_to(outside / "target") for path in (outside / "target").rglob("*"))


@pytest.mark.parametrize(("name", "kind"), [("../out", tarfile.REGTYPE), ("disk", tarfile.BLKTYPE)])
def test_a_bad_member_is_refused(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type = kind
    with tarfile.open(tmp_path / "bad.tar", "w") as tar:
        tar.addfile(member)
    with pytest.raises(ConfigError, match=r"bad\.tar: cannot be unpacked"):
        tar_to_records(tmp_path / "bad.tar", io.BytesIO(), replace_root=True)
