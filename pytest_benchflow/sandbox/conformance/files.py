"""The conformance checks of moving, scanning and restoring files."""

import hashlib
import random
from dataclasses import replace

import pytest

from pytest_benchflow.core.errors import ConfigError, TaskError
from pytest_benchflow.sandbox.conformance.check_context import CheckContext
from pytest_benchflow.sandbox.live import SandboxFileError, TooLargeError
from pytest_benchflow.sandbox.snapshots import list_snapshots, restore, snapshot


async def check_reading_and_writing(context: CheckContext) -> None:
    path = f"{context.folder}/new folder/ファイル"
    data = random.Random(0).randbytes(2_500_000)
    assert await context.sandbox.read_file(path) is None
    await context.sandbox.write_file(path, data, mode=0o751)
    assert await context.sandbox.read_file(path, len(data)) == data
    assert await context.sh("stat -c %a new*/*") == "751\n"
    with pytest.raises(TooLargeError):
        await context.sandbox.read_file(path, len(data) - 1)


async def check_only_regular_files_are_read(context: CheckContext) -> None:
    await context.sh("mkfifo fifo; ln -s /etc/passwd link; mkdir folder")
    for name in ("fifo", "link", "folder"):
        with pytest.raises(SandboxFileError, match=name):
            await context.sandbox.read_file(f"{context.folder}/{name}")


async def check_wiping_follows_no_link(context: CheckContext) -> None:
    await context.sh(
        "mkdir real; echo safe > real/file; for l in a b c; do ln -s real $l; done; ln -s real/file d"
    )
    (context.host / "file").write_text("new")
    await context.sandbox.make_dir(f"{context.folder}/a", empty=True)
    await context.sandbox.remove(f"{context.folder}/b")
    await context.sandbox.upload(context.host, f"{context.folder}/c", replace=True)
    await context.sandbox.write_file(f"{context.folder}/d", b"new")
    assert await context.sh("cat real/file; find . -type l; ls a; cat c/file d") == "safe\nnewnew"


async def check_a_users_link_lends_no_power(context: CheckContext) -> None:
    context.needs("users")
    await context.sh("mkdir -m 700 private; echo safe > private/file; chmod 777 .")
    await context.sh("ln -s private link", user="4321")
    with pytest.raises(SandboxFileError):
        await context.sandbox.read_file(f"{context.folder}/link/file")
    with pytest.raises(SandboxFileError):
        await context.sandbox.remove(f"{context.folder}/link/file")


async def check_removing_a_deep_tree(context: CheckContext) -> None:
    await context.sandbox.write_file(context.folder + "/d" * 150, b"")
    await context.sandbox.remove(f"{context.folder}/d")
    assert await context.sh("ls -A") == ""


async def check_uploads_keep_modes_and_links(context: CheckContext) -> None:
    (context.host / "sub").mkdir()
    (context.host / "sub/.run").write_text("#!/bin/sh\necho ran\n")
    (context.host / "sub/.run").chmod(0o750)
    (context.host / "link").symlink_to("sub/.run")
    (context.host / "skipped").touch()
    await context.sh("touch old")
    await context.sandbox.upload(context.host, context.folder, ignore=lambda path: path.name == "skipped")
    assert await context.sh("./link; stat -c '%a %u' sub/.run; ls") == "ran\n750 0\nlink\nold\nsub\n"


async def check_uploads_refuse_links_that_leave(context: CheckContext) -> None:
    (context.host / "task").mkdir()
    (context.host / "secret").write_text("canary")
    (context.host / "task/link").symlink_to("../secret")
    with pytest.raises(TaskError, match="outside"):
        await context.sandbox.upload(context.host / "task", context.folder)
    assert await context.sh("ls") == ""


async def check_downloads_stay_in_their_target(context: CheckContext) -> None:
    await context.sh(
        "mkdir -p sub/cache; echo text > sub/file; chmod 4755 sub/file; touch sub/cache/a b.tmp\n"
        "ln -s sub/file inside; ln -s $PWD/sub absolute; ln -s /etc/passwd out; ln -s .. up\n"
        "ln -s . here; ln -s here/.. sly; mkfifo fifo"
    )
    assert await context.sandbox.download(context.folder, context.host / "got", exclude=["cache", "*.tmp"])
    assert sorted(path.name for path in (context.host / "got").iterdir()) == [
        "absolute",
        "here",
        "inside",
        "sub",
    ]
    assert [path.name for path in (context.host / "got/sub").iterdir()] == ["file"]
    assert (
        (context.host / "got/inside").read_text()
        == (context.host / "got/absolute/file").read_text()
        == "text\n"
    )
    assert (context.host / "got/sub/file").stat().st_mode & 0o7777 == 0o755
    assert await context.sandbox.download(f"{context.folder}/sub/file", context.host / "one")
    for name in ("missing", "out"):
        assert not await context.sandbox.download(f"{context.folder}/{name}", context.host / name)
        assert not (context.host / name).exists()


async def check_downloads_are_capped(context: CheckContext) -> None:
    await context.sh("dd if=/dev/zero of=sparse bs=1 count=1 seek=8000000000")
    with pytest.raises(TooLargeError):
        await context.sandbox.download(context.folder, context.host / "got", limit=1 << 20)
    assert not (context.host / "got").exists()
    await context.sandbox.remove(context.folder)


async def check_scans_hash_and_prune(context: CheckContext) -> None:
    contents = {f"{context.folder}/{size}": bytes(size) for size in (0, 55, 56, 64, 65535, 65536, 200_000)}
    for path, content in contents.items():
        await context.sandbox.write_file(path, content)
    await context.sh("mkdir -p a/b a/cache pruned; touch a/b/c a/cache/d pruned/e; ln -s /usr link")
    found = await context.sandbox.scan(
        [context.folder, "/missing"], digest=True, prune=["cache", f"{context.folder}/pruned"]
    )
    assert {path.removeprefix(context.folder) for path in found.keys() - contents} == {
        "",
        "/a",
        "/a/b",
        "/a/b/c",
        "/link",
    }
    assert all(
        found[path].digest == hashlib.sha256(content).hexdigest() for path, content in contents.items()
    )
    assert found[f"{context.folder}/link"].link == "/usr"
    assert list(await context.sandbox.scan([f"{context.folder}/a"], depth=0)) == [f"{context.folder}/a"]
    assert "/proc" not in await context.sandbox.scan(["/"], depth=1)


async def check_names_are_listed_by_folder(context: CheckContext) -> None:
    await context.sh("mkdir -p full/sub empty; touch full/.a 'full/b c' full/sub/deep file; ln -s full link")
    found = await context.sandbox.list_names(
        f"{context.folder}/{name}" for name in ("empty", "missing/too", "file", "link", "full")
    )
    assert [sorted(names) for names in found.values()] == [[], [], [], [], [".a", "b c", "sub"]]


async def check_touch_hides_no_change(context: CheckContext) -> None:
    await context.sh("echo one > changed; echo one > same; touch -t 200001010000 changed same; sleep 1.05")
    since = await context.sandbox.clock_ns()
    await context.sh("echo two > changed; touch -r same changed")
    assert list(await context.sandbox.scan([context.folder], since_ns=since)) == [f"{context.folder}/changed"]


async def check_snapshots_are_exact_and_fork(context: CheckContext) -> None:
    await context.sh(
        "mkdir -m 710 .hidden empty; echo text > .hidden/file; chmod 4711 .hidden/file\n"
        "ln .hidden/file twin; ln -s /nowhere dangling; mkfifo fifo; touch \"$(printf 'a\\nb\\377')\""
    )

    async def state(context: CheckContext) -> dict[str, object]:
        found = await context.sandbox.scan([context.folder], digest=True)
        assert await context.sh("[ twin -ef .hidden/file ]") == ""
        return {path: entry._replace(inode=0, ctime_ns=0) for path, entry in found.items()}

    original = await state(context)
    ref = await snapshot(context.sandbox, "first", context.folder)
    await context.sh("rm -r .hidden twin; echo x > .extra; ln -s /etc .hidden; chmod 777 empty")
    await restore(context.sandbox, ref, context.folder)
    assert await state(context) == original
    async with context.fresh() as fork:
        await restore(fork, ref, context.folder)
        assert await state(replace(context, sandbox=fork)) == original
        assert (await list_snapshots(context.sandbox), await list_snapshots(fork)) == (["first"], [])
    with pytest.raises(ConfigError, match="cannot name"):
        await snapshot(context.sandbox, "../escape", context.folder)
