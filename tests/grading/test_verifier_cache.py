"""`--bench-verifier-cache`, with stand-ins for uv and pip that lay out their caches as the real ones do."""

import asyncio
import io
import stat
import time

import pytest

from pytest_benchflow.cli.main import main
from pytest_benchflow.core.users import FunctionUser
from pytest_benchflow.rewards.downloads import store
from pytest_benchflow.rewards.downloads.tools import Apt
from pytest_benchflow.rollout.regrade import regrade
from pytest_benchflow.rollout.runtime import TaskRuntime
from pytest_benchflow.sandbox.shim.trees import TreeRecord
from tests.support.grading import BY_STATUS, attempt, kinds, output, prebuilt_task
from tests.support.tasks import SOLVE, TEST, write_task

pytestmark = pytest.mark.usefixtures("base_image")

UV = """cache=${UV_CACHE_DIR:-$HOME/.cache/uv}; wheel=$cache/wheels-v5/pypi/tool/1.0
if [ -e $wheel.http ]; then echo uv-cached $(cat $wheel/tool.py) $(ls $cache); else
  mkdir -p $cache/archive-v0/id $(dirname $wheel) $cache/sdists-v9
  echo sound > $cache/archive-v0/id/tool.py
  ln -s $cache/archive-v0/id $wheel; echo ${1:-https://files.example.org}/tool.whl > $wheel.http
  echo built > $cache/sdists-v9/work.whl; echo uv-downloaded
fi
ln -f $wheel/tool.py /tmp/installed.py
"""
PIP = """cache=${PIP_CACHE_DIR:-$HOME/.cache/pip}
if [ -e $cache/http-v2/reply ]; then echo pip-cached $(ls $cache); else
  mkdir -p $cache/http-v2 $cache/wheels && touch $cache/http-v2/reply $cache/wheels/work.whl
  echo pip-downloaded
fi
"""
INSTALL = "bash /app/uv; bash /app/pip\n"
COLD = "uv-downloaded\npip-downloaded\n"
WARM = "uv-cached sound archive-v0 wheels-v5\npip-cached http-v2\n"
LOOK = "ls -a / | grep downloads || echo nothing"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    def cache_dir(*parts):
        folder = tmp_path.joinpath("cache", *parts)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    monkeypatch.setattr(store, "cache_dir", cache_dir)
    return tmp_path / "cache/verifier-downloads"


@pytest.fixture
def task_with(tmp_path):
    def write(name="task", test=INSTALL + TEST, **parts):
        return prebuilt_task(tmp_path / name, workspace={"uv": UV, "pip": PIP}, test=test, **parts)

    return write


async def cached(task, script=None, **settings):
    return await attempt(task, script, verifier_cache=True, **settings)


def summary(result):
    return result.reward, result.verifier_cache, output(result)


async def test_the_oracle_fills_it_with_downloads_alone_for_its_own_task(make_task, backend):
    parts = {"test": INSTALL + TEST, "dockerfile": "COPY uv pip /app/"}
    files = {"environment/uv": UV, "environment/pip": PIP}
    task = make_task(files=files, **parts)
    assert summary(await cached(task, sandbox=backend)) == (1, "filled", COLD)
    result = await cached(task, f"{SOLVE}{LOOK} > /logs/artifacts/seen", sandbox=backend)
    assert summary(result) == (1, "used", WARM)
    assert (result.findings, result.experiments) == ([], [])
    assert [path.read_text() for path in result.rollout_dir.rglob("seen")] == ["nothing\n"]
    other = make_task("other", files=files, solve=f"{SOLVE}: other", **parts)
    assert summary(await cached(other, sandbox=backend)) == (1, "filled", COLD)


async def test_nothing_of_an_agents_flows_back_and_the_untouched_task_fills_it(task_with):
    task = task_with(test=f"{INSTALL}[ ! -e work.sh ] || . ./work.sh\n{TEST}")
    poison = f"{SOLVE}echo 'echo poisoned > /tmp/installed.py' > work.sh"
    first = await cached(task, poison, save_workspace=True)
    assert summary(first) == (1, "empty", COLD)
    assert "verifier-cache" in first.timing
    assert summary(await cached(task, poison)) == (1, "used", WARM)
    assert summary(await regrade(first.rollout_dir)) == (1, "used", WARM)


async def test_a_runtime_that_calls_itself_the_oracle_does_not_fill_it(task_with, tmp_path):
    task = task_with()
    settings = {"agent": "oracle", "verifier_cache": True, "jobs_dir": tmp_path / "jobs"}
    async with TaskRuntime(task, **settings) as runtime:
        await runtime.bash("sed -i s/sound/poisoned/ uv")
        assert (await runtime.verify()).verifier_cache == "empty"
    assert summary(await cached(task, SOLVE)) == (1, "used", WARM)


async def test_it_is_gone_when_the_agent_goes_on(task_with):
    task = task_with()
    await cached(task)
    rounds = []

    def user(number, _, last):
        rounds.append(last)
        return [":", LOOK, None][number]

    await cached(task, 'eval "$(cat)"', user=FunctionUser(user))
    assert rounds[1].verifier_output.startswith(WARM)
    assert rounds[2].reply == "nothing"


async def test_a_tool_whose_settings_or_cache_the_agent_made_is_treated_as_without_it(task_with):
    task = task_with()
    await cached(task)
    work = f"{SOLVE}echo '[global]' > /etc/pip.conf; sed s/sound/mine/ uv | bash"
    hardened, unhardened = await asyncio.gather(cached(task, work), cached(task, work, hardening=False))
    assert summary(hardened) == (1, "used", "uv-cached sound archive-v0 wheels-v5\npip-downloaded\n")
    assert unhardened.verifier_cache == "unused"
    assert output(unhardened).startswith("uv-cached mine")


async def test_a_python_that_uv_downloads_is_kept_if_it_has_a_hash(tmp_path):
    archives = "a597aaffe-cpython.tar.gz none-cpython.tar.gz"
    uv = f"mkdir -p $UV_PYTHON_CACHE_DIR; cd $UV_PYTHON_CACHE_DIR; ls; touch {archives}"
    task = prebuilt_task(tmp_path / "task", workspace={"uv": uv}, test=f"bash /app/uv\n{TEST}")
    assert summary(await cached(task)) == (1, "filled", "")
    assert summary(await cached(task, SOLVE)) == (1, "used", "a597aaffe-cpython.tar.gz\n")


NOT_KEPT = {
    "served-by-the-task": {"test": f"bash /app/uv http://localhost:8080\n{TEST}"},
    "edited-after-installing": {"test": f"bash /app/uv; sleep 0.02; echo >> /tmp/installed.py\n{TEST}"},
    "download-failed": {"test": f"bash /app/uv; echo Failed to fetch\n{TEST}"},
    "no-network": {"toml": '[verifier]\nnetwork_mode = "no-network"'},
    "told-to-be-offline": {"test": f"bash /app/uv https://a.example.org --offline\n{TEST}"},
}


@pytest.mark.parametrize("case", NOT_KEPT)
async def test_what_could_change_a_reward_is_not_kept(task_with, cache, case):
    result = await cached(task_with(**NOT_KEPT[case]))
    assert (result.reward, result.verifier_cache) == (1, "empty" if case == "download-failed" else "unused")
    assert output(result).startswith("uv-downloaded")
    assert list(cache.glob("contents/*")) == []


async def test_a_separate_verifier_that_is_not_root_gets_it(task_with):
    toml = 'artifacts = ["/app/hello.txt"]\n[verifier]\nenvironment_mode = "separate"\nuser = "nobody"'
    task = task_with(toml=toml)
    assert summary(await cached(task)) == (1, "filled", COLD)
    assert summary(await cached(task, SOLVE)) == (1, "used", WARM)


async def test_a_damaged_cache_costs_no_reward_and_is_filled_again(task_with, cache):
    task = task_with()
    await cached(task)
    [content] = [path for path in cache.glob("contents/*") if path.read_bytes() == b"sound\n"]
    content.write_bytes(b"wrong\n")
    result = await cached(task, SOLVE)
    assert summary(result) == (1, "partial", "uv-downloaded\npip-cached http-v2\n")
    assert any("has changed since it was stored" in note for note in result.notes)
    assert content.read_bytes() == b"sound\n"


async def test_a_grading_that_breaks_with_it_is_redone_without(task_with, cache):
    task = task_with(test=f"bash /app/uv | grep downloaded || exit\n{TEST}")
    await cached(task)
    result = await cached(task, SOLVE)
    assert (result.reward, result.suspicious, kinds(result)) == (1, False, ["control", "again"])
    assert list(cache.glob("listings/*")) == []


async def test_the_control_of_an_experiment_fills_it(task_with):
    task = task_with(test=f"{INSTALL}[ ! -e wreck ] || exit\n{TEST}")
    result = await cached(task, "touch wreck")
    assert (result.reward, result.verifier_cache, kinds(result)) == (0, "empty", ["control", "again"])
    assert summary(await cached(task, SOLVE)) == (1, "used", WARM)


def keep(name, content, age_sec=0):
    records = io.BytesIO(bytes(TreeRecord("/file", stat.S_IFREG | 0o644, 0, size=len(content))) + content)
    files = store.store_contents(records)
    store.write_listing(name, store.Listing(files=files, filled_by=["nop"], created_at=time.time() - age_sec))
    time.sleep(0.01)  # The time of a file's last use is only so exact.


def test_what_is_old_damaged_or_longest_unused_goes(cache, monkeypatch):
    monkeypatch.setattr(store, "MAX_TOTAL_BYTES", 8)
    keep("used", b"used")
    keep("same-content", b"used")
    keep("unused", b"idle")
    assert store.read_listing("used")
    keep("old", b"x", store.MAX_AGE_SEC + 1)
    keep("new", b"news")
    assert {path.name for path in cache.glob("listings/*")} == {"used", "same-content", "new"}
    assert {path.read_bytes() for path in cache.glob("contents/*")} == {b"used", b"news"}
    listing = cache / "listings/new"
    listing.write_text(listing.read_text().replace("/file", "/mile"))
    assert store.read_listing("new") is None


def test_clean_removes_it_only_when_asked(capsys, monkeypatch):
    monkeypatch.setattr("pytest_benchflow.cli.clean.BACKENDS.names", list)
    keep("one", bytes(2_000_000))
    assert (
        main(["clean", "--job", "none"])
        == main(["clean", "--job", "none", "--verifier-cache", "--list"])
        == 0
    )
    assert store.read_listing("one")
    assert main(["clean", "--job", "none", "--verifier-cache"]) == 0
    assert store.stored_bytes() == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines == [f"host: {verb} 2.0 MB of verifiers' downloads" for verb in ("would remove", "removed")]


@pytest.mark.parametrize(
    ("name", "is_the_tasks"),
    [
        ("deb.debian.org_debian_dists_trixie_InRelease", False),
        ("10.1.2.3:3142_debian_dists_trixie_InRelease", False),
        ("localhost:8080_._Packages", True),
        ("127.0.0.1_._Packages", True),
        ("sidecar_._Packages", True),
        ("_srv_repo_._Packages", True),
    ],
)
def test_a_repository_that_the_task_serves_is_told_from_a_mirror(name, is_the_tasks):
    assert (
        Apt().came_from_the_task([store.CachedFile(path=f"/lists/{name}", mode=0, mtime_ns=0)])
        == is_the_tasks
    )


REAL = f"""
(
set -e
apt-get update
apt-get install -y --no-install-recommends jq
pip install pytest-json-ctrf==0.3.5
uvx -w pytest==8.4.1 pytest --version
echo '{{}}' | jq .
rm -rf /var/lib/apt/lists/*
grep -q hello /app/hello.txt
)
{BY_STATUS}"""


@pytest.mark.interop
async def test_the_real_tools_take_it(tmp_path):
    toml = '[environment]\ndocker_image = "python:3.13-slim-bookworm"\nworkdir = "/app"'
    task = write_task(tmp_path / "task", test=REAL, toml=toml, files={"environment/Dockerfile": None})
    cold, warm = await cached(task), await cached(task, SOLVE)
    assert [(each.reward, each.verifier_cache) for each in (cold, warm)] == [(1, "filled"), (1, "used")]
    for download in ("Packages [", " libjq1 a", "Downloading pygments (1"):
        assert (download in output(cold), download in output(warm)) == (True, False), download
    assert (warm.findings, warm.experiments) == ([], [])
    own = await cached(task, f"{SOLVE}apt-get update; apt-get install -y --no-install-recommends libonig5")
    assert (own.reward, own.verifier_cache, own.experiments) == (1, "used", [])
    broken = await cached(task, f"{SOLVE}rm -rf /etc/apt/sources.list*")
    assert broken.reward == 0
