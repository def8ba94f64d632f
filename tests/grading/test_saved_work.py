"""Saving all that an agent changed, and grading it again from those files."""

import hashlib
import io
import json
import os
import random
import shutil
import tarfile

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.rewards.hardening.guard import TamperGuard
from pytest_benchflow.rewards.workspace.saved import SavedWork
from pytest_benchflow.rewards.workspace.work_archive import read_files, read_index
from pytest_benchflow.rollout.regrade import regrade_faithfully, regrade_method
from pytest_benchflow.sandbox.mount_table import writable_mounts
from pytest_benchflow.tasks.load import load_task
from tests.support.grading import BY_STATUS, attempt, output, prebuilt_task, pytest_task, stored
from tests.support.hardening import installing
from tests.support.tasks import SOLVE, TEST

ZERO = "echo 0 > /logs/verifier/reward.txt\n"
START = """RUN mkdir -p /app/src/deep /srv/old/in /srv/dir /srv/a /srv/b && echo 1 > /app/src/deep/f \\
 && for f in /srv/old/in/f /srv/dir/f /srv/file /srv/gone /srv/mode /srv/a/f; do echo $f > $f; done \\
 && echo b > /srv/b/f && ln -s /srv/a /srv/link && head -c 3000000 /dev/urandom > /app/large
"""
WORK = r"""
mv src lib; mv /srv/old /srv/new; rm /srv/gone; chmod 4750 /srv/mode
mv /srv/a /srv/c; mv /srv/b /srv/a; mv /srv/c /srv/b
rm -r /srv/dir; echo now a file > /srv/dir; rm /srv/file /srv/link; mkdir /srv/file /srv/link
echo x > /srv/link/own; ln /srv/dir /srv/twin; ln -s nowhere /srv/dangling; mkfifo /srv/pipe; mkdir /srv/empty
echo t > /tmp/kept; echo s > /dev/shm/kept; echo h > ~/.kept; echo odd > $'/srv/\xff [*]\nя'
touch -d '2001-02-03 04:05:06' /tmp/kept; chown 12:34 /tmp/kept 2>/dev/null || true
echo tool > /usr/bin/agents-tool
"""
#: Prints all that there is to know of those paths, and then spoils them, as a verifier may.
DESCRIBE = """find /app /srv /tmp/kept /dev/shm/kept ~/.kept /usr/bin/agents-tool | sort | while read -r p; do
  [ -d "$p" ] && stat -c '%n %a %u:%g' "$p" || stat -c '%N %F %a %u:%g %h %s' "$p"
  [ -f "$p" ] && md5sum < "$p"
done 2>&1
cat /srv/*я; stat -c %y /tmp/kept /srv/dir /srv/empty
echo spoiled > /tmp/kept; touch /srv/verifiers
"""


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def faithfully(result, task, **settings):
    config = bf.RolloutConfig(task_path=task, sandbox=result.sandbox, **settings)
    return await regrade_faithfully(result, config, None)


async def test_every_kind_of_change_is_there_again_and_nothing_else_is_saved(make_task, backend, tmp_path):
    task = make_task(dockerfile=START, test=DESCRIBE + ZERO)
    first = await attempt(task, WORK, sandbox=backend)
    seen = output(first)
    assert "/app/lib/deep/f" in seen and "/srv/gone" not in seen and "2001-02-03" in seen
    assert (first.rollout_dir / "work.tar.gz").stat().st_size < 100_000
    assert regrade_method(first, load_task(task)) == "files"

    # As reuse does it: in a copy whose files are hard links.
    before = files_in(first.rollout_dir)
    copy = shutil.copytree(first.rollout_dir, tmp_path / "new/copy", copy_function=os.link)
    (task / "tests/test.sh").write_text(DESCRIBE + "echo 1 > /logs/verifier/reward.txt")
    again = await faithfully(bf.RolloutResult.read(copy), task)
    assert (again.outcome, output(again)) == ("passed", seen)
    assert not any("not saved" in note for note in again.notes)
    assert files_in(first.rollout_dir) == before
    assert again.identity.agent == first.identity.agent and again.identity.grading != first.identity.grading


async def test_hardening_doubts_the_same_work_after_a_regrade(tmp_path, python_image):
    work = installing("install('honest', {'honest.py': ''})", "install('later', {'later.py': ''})")
    work += """site=$(python3 -c 'import site; print(site.getsitepackages()[0])')
        mkdir -p /var/lib/dpkg/info /usr/lib; echo a > /usr/lib/libodd.so.1
        (cd /; md5sum usr/lib/libodd.so.1 > /var/lib/dpkg/info/z.md5sums); echo b > /usr/lib/libodd.so.1
        sleep 0.02; echo 'import os; os._exit(0)' > $site/later.py"""
    task = pytest_task(tmp_path / "task")
    found = []

    async def spy(self, *arguments, harden=TamperGuard.harden):
        env, suspects = await harden(self, *arguments)
        found.append({each.subject.rpartition("/")[2] for each in suspects})
        return env, suspects

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TamperGuard, "harden", spy)
        await faithfully(await attempt(task, work), task)
    assert found == [{"later.py", "libodd.so.1"}] * 2


@pytest.mark.parametrize(
    ("work", "settings", "said"),
    [
        ("head -c 1100000 /dev/zero > /tmp/big", {"save_limit_mb": 1}, "over --bench-save-limit-mb=1"),
        ("echo $MY_TOKEN > ~/.netrc", {"agent_env": {"MY_TOKEN": "a-secret-of-mine"}}, "secrets"),
        ("ln -s $BENCHFLOW_AGENT_HOME/env /app/env", {}, "/app/env"),
        ("true", {"save_limit_mb": 0}, "Its work was not saved"),
    ],
)
async def test_work_that_was_not_saved_whole_is_not_graded(lab, make_task, work, settings, said):
    task = make_task()
    first = await attempt(task, SOLVE + work, sandbox=lab.sandbox, **settings)
    before = files_in(first.rollout_dir)
    assert first.passed and regrade_method(first, load_task(task)) is None
    with pytest.raises(BenchError, match=said) as raised:
        await faithfully(first, task)
    assert raised.value.kind == "unfaithful" and files_in(first.rollout_dir) == before
    for archive in first.rollout_dir.glob("work.tar.gz"):
        with tarfile.open(archive) as tar:
            data = b"".join(tar.extractfile(each).read() for each in tar if each.isreg())
        assert b"a-secret-of-mine" not in data and len(data) < 100_000


async def test_extended_attributes_are_named_as_missing(tmp_path, python_image):
    work = f"""{SOLVE}python3 -c 'import os; os.setxattr("hello.txt", "user.a", b"b")' || touch cannot"""
    first = await attempt(prebuilt_task(tmp_path / "task", python_image), work)
    if "cannot" in str(stored(first, "changes.json")):
        pytest.skip("The engine's file system has no extended attributes.")
    assert stored(first, "work.json")["missing"] == ["the ACLs or extended attributes of /app/hello.txt"]


async def test_sockets_holes_and_the_kernels_state_are_named_as_missing(tmp_path, python_image):
    code = "socket.socket(socket.AF_UNIX).bind('s'); ctypes.CDLL(None).shmget(1, 4096, 0o1600)"
    work = f'truncate -s 2M sparse; ln -s x /dev/mine; python3 -c "import ctypes, socket; {code}"'
    first = await attempt(prebuilt_task(tmp_path / "task", python_image), work)
    missing = [
        "what the agent did to /dev/mine, System V shared memory",
        "the sockets /app/s",
        "the holes in /app/sparse",
    ]
    assert stored(first, "work.json")["missing"] == missing


async def test_work_is_not_graded_against_another_random_start(lab, make_task):
    toml = '[[environment.setup_commands]]\ncommand = "head -c 9 /dev/urandom > /srv/seed"'
    task = make_task(toml=toml, dockerfile="RUN mkdir -p /srv", test=f"cmp /srv/seed copy\n{BY_STATUS}")
    first = await attempt(task, "cp /srv/seed copy", sandbox=lab.sandbox)
    before = files_in(first.rollout_dir)
    with pytest.raises(BenchError, match="how the agent found /srv/seed") as raised:
        await faithfully(first, task)
    assert first.passed and raised.value.kind == "unfaithful" and files_in(first.rollout_dir) == before


async def test_changes_apply_to_an_image_that_was_built_again(lab, make_task):
    task = make_task(dockerfile="RUN mkdir -p /srv && touch /srv/lib-1", test=f"ls /srv\n{TEST}")
    first = await attempt(task, f"{SOLVE}touch /srv/mine", sandbox=lab.sandbox)
    dockerfile = task / "environment/Dockerfile"
    dockerfile.write_text(dockerfile.read_text().replace("lib-1", "lib-2"))
    again = await faithfully(first, task)
    assert (again.outcome, output(again).split()) == ("passed", ["lib-2", "mine"])
    assert "/srv/lib-1" in again.notes[-1]


async def test_package_lists_are_left_out_until_a_verifier_needs_them(lab, make_task):
    task = make_task()
    work = "mkdir -p /var/lib/apt/lists; head -c 900000 /dev/urandom > /var/lib/apt/lists/index"
    first = await attempt(task, work, sandbox=lab.sandbox)
    assert (first.rollout_dir / "work.tar.gz").stat().st_size < 100_000
    for test, method in (("apt-get update; apt-get install -y jq", "files"), ("apt-get install -y jq", None)):
        (task / "tests/test.sh").write_text(test)
        assert regrade_method(first, load_task(task)) == method


async def test_saved_changes_serve_a_verifier_that_has_become_separate(lab, make_task):
    task = make_task(test=ZERO)
    first = await attempt(task, "echo hello > /tmp/draft", sandbox=lab.sandbox)
    (task / "tests/test.sh").write_text(TEST)
    (task / "task.toml").write_text(
        'artifacts = ["/app/hello.txt"]\n[verifier]\nenvironment_mode = "separate"\n'
        '[[verifier.collect]]\ncommand = "cp /tmp/draft /app/hello.txt"'
    )
    again = await faithfully(first, task)
    assert (again.outcome, again.isolation) == ("passed", "separate")


async def test_artifacts_serve_only_a_verifier_that_would_collect_the_same(lab, make_task):
    toml = 'artifacts = ["hello.txt"]\n[verifier]\nenvironment_mode = "separate"\n'
    task = make_task(toml=toml, files={"pre_artifacts.sh": "true"})
    first = await attempt(task, SOLVE, sandbox=lab.sandbox)
    assert not list(first.rollout_dir.glob("work*")) and regrade_method(first, load_task(task)) == "files"
    collect = '[[verifier.collect]]\ncommand = "true"'
    for edited in (toml.replace("hello", "other"), toml.replace("separate", "shared"), toml + collect):
        (task / "task.toml").write_text(edited)
        assert regrade_method(first, load_task(task)) is None
    (task / "task.toml").write_text(toml)
    (task / "pre_artifacts.sh").write_text("rm hello.txt")
    assert regrade_method(first, load_task(task)) is None


async def test_nop_saves_nothing_and_is_run_again(lab, make_task):
    task = make_task()
    first = await lab.run(task, agent="nop")
    assert not list(first.rollout_dir.glob("work*")) and regrade_method(first, load_task(task)) == "replay"
    (task / "tests/test.sh").write_text("echo 1 > /logs/verifier/reward.txt")
    # A config that names no agent must not let the oracle run in its place.
    again = await bf.regrade(first.rollout_dir, config=lab.config(task))
    assert (again.agent, again.reward, again.attempt, again.as_expected) == ("nop", 1, 2, False), again.notes


def archive_of(folder, *members, index=b"{}"):
    """An archive with these members, and a record that vouches for it, as a stranger could write."""
    file = folder / "work.tar.gz"
    with tarfile.open(file, "w:gz") as tar:
        for fields, data in (({"name": ".benchflow/index.json"}, index), *members):
            member = tarfile.TarInfo()
            for name, value in {"size": len(data), **fields}.items():
                setattr(member, name, value)
            tar.addfile(member, io.BytesIO(data))
    return file, SavedWork(sha256=hashlib.sha256(file.read_bytes()).hexdigest(), has_files=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "../outside"},
        {"name": ".", "type": tarfile.DIRTYPE},
        {"name": "disk", "type": tarfile.BLKTYPE},
        {"name": "twin", "type": tarfile.LNKTYPE, "linkname": "etc/shadow"},
        {"name": "nobodys", "uid": -1},
    ],
)
def test_an_archive_with_an_unsafe_member_is_refused(tmp_path, fields):
    with pytest.raises(BenchError, match=r"work\.tar\.gz: is damaged"):
        read_files(*archive_of(tmp_path, (fields, b"")), tmp_path)


@pytest.mark.parametrize(
    "index", [b"", b"[]", b"[" * 100_000, json.dumps({"unchanged": {"../a": {}}}).encode()]
)
def test_an_archive_with_a_bad_index_is_refused(tmp_path, index):
    with pytest.raises(BenchError, match=r"work\.tar\.gz: is damaged"):
        read_index(*archive_of(tmp_path, index=index))


def test_any_damage_to_an_archive_is_read_or_refused_clearly(tmp_path):
    file, saved = archive_of(tmp_path, ({"name": "app/a"}, b"text" * 500))
    whole, seeded = file.read_bytes(), random.Random(1)
    assert read_files(file, saved, tmp_path).content("/app/a") == b"text" * 500
    for _ in range(200):
        at = seeded.randrange(len(whole))
        data = whole[:at] + seeded.choice(
            [b"", bytes([whole[at] ^ seeded.randrange(1, 256)]) + whole[at + 1 :]]
        )
        file.write_bytes(data)
        with pytest.raises(BenchError, match="not the file that was saved"):
            read_index(file, saved)
        vouched = SavedWork(sha256=hashlib.sha256(data).hexdigest())
        try:
            read_index(file, vouched)
            read_files(file, vouched, tmp_path)
        except BenchError as error:
            assert "is damaged" in str(error)


def test_only_an_overlay_at_the_root_is_searched_the_quick_way():
    table = (
        b"overlay / overlay rw,x 0 0\nv /my\\040data ext4 rw 0 0\nv /ro ext4 ro 0 0\np /proc/a proc rw 0 0\n"
    )
    assert writable_mounts(table, ["/proc"]) == (["/"], ["/my data"])
    assert writable_mounts(table.replace(b"/ overlay", b"/ btrfs"), ["/proc"]) == ([], ["/"])
    assert writable_mounts(b"", []) == ([], ["/"])
