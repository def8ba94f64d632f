"""Tasks that need Docker itself. On a stand-in, each machine is a container with its own engine."""

import asyncio
import copy
import json
from dataclasses import replace

import pytest

from pytest_benchflow.core.backend import ImageSpec, Mount, Network
from pytest_benchflow.core.errors import SandboxError, SetupError
from pytest_benchflow.models.scripted import ScriptedServer
from pytest_benchflow.sandbox.conformance import SandboxConformance
from tests.support.agents import OFFLINE, SOLVE, ended, shell
from tests.support.engines import output, provider_with, quiet, running, unique, until, write_files
from tests.support.images import BASE_IMAGE, docker
from tests.support.rollouts import Lab
from tests.support.standin_engine import ensure_engine_image, missing_programs

COMPOSE = {
    "services": {
        "main": {"depends_on": {"store": {"condition": "service_healthy"}}, "volumes": ["desk:/desk"]},
        "store": {
            "build": "./store",
            "volumes": ["desk:/desk"],
            "healthcheck": {"test": "test -e /desk/open", "interval": "0.3s", "retries": 400},
        },
    },
    "volumes": {"desk": {}},
}
STORE = """FROM {base}
RUN cat /proc/sys/kernel/random/uuid > /built
CMD cp /built /desk/open; until [ -s /desk/order ]; do sleep 0.1; done; mv /desk/order /taken; exec sleep 9999
"""
ORDER = "echo hello > /desk/order; while [ -e /desk/order ]; do sleep 0.1; done"
LISTEN = "docker-proxy -host-ip 0.0.0.0 -host-port 8123 -container-ip 127.0.0.1 -container-port 1 3>/dev/null"


@pytest.fixture(scope="module")
def options(cloud, has_compose):
    if cloud.standin and (missing := missing_programs()):
        pytest.skip(f"NO ENGINE TO NEST: this machine lacks {', '.join(missing)}")
    return {"engine-image": ensure_engine_image()} if cloud.standin else {}


@pytest.fixture(scope="module")
def provider(cloud, options):
    return provider_with(cloud.name, **options)


@pytest.fixture(scope="module")
def base(cloud):
    return BASE_IMAGE if cloud.standin else cloud.base


@pytest.fixture(scope="module")
def environment(base):
    return {
        "Dockerfile": f"FROM {base}\nWORKDIR /app\n",
        "docker-compose.yaml": json.dumps(COMPOSE),
        "store/Dockerfile": STORE.format(base=base),
    }


@pytest.fixture
def task(make_task, environment):
    files = {f"environment/{name}": text for name, text in environment.items()}
    return lambda **parts: make_task(**parts, files=files)


@pytest.fixture
def lab(cloud, tmp_path):
    return Lab(tmp_path, cloud.name)


def spec_of(folder, files):
    write_files(folder, files)
    return ImageSpec("task", folder, folder / "Dockerfile", compose=folder / "docker-compose.yaml")


async def listening_machine(standin):
    """The address of the newest machine, which is the only host that these tests try to reach."""
    name = f"standin-{standin.living()[-1].id}"
    docker("exec", "-d", name, "sh", "-c", LISTEN)
    await until(
        lambda: docker("exec", name, "bash", "-c", ": </dev/tcp/127.0.0.1/8123 && echo up", check=False)
    )
    return docker("inspect", "-f", "{{.NetworkSettings.Networks.bridge.IPAddress}}", name)


async def reaches(sandbox, address):
    return (await sandbox.exec(f": </dev/tcp/{address}/8123", timeout_sec=10)).exit_code == 0


async def test_a_compose_task_is_built_once_and_scored(lab, task, options, standin):
    collect = '[[verifier.collect]]\nservice = "store"\ncommand = "cat /taken /built > /tmp/both"\n'
    toml = f'artifacts = [{{source = "/tmp/both", service = "store"}}]\n{collect}{OFFLINE}\nmemory_mb = 300'
    folder = task(toml=toml, solve=f"{ORDER}; {SOLVE}")
    before = set(standin.machines)
    captures = standin.calls["capture"]
    oracle, nop = await asyncio.gather(
        *(lab.run(folder, agent=agent, sandbox_options=options) for agent in ("oracle", "nop"))
    )
    assert [(each.error, each.reward) for each in (oracle, nop)] == [(None, 1), (None, 0)]
    (word, built), (also_built,) = (
        next(each.rollout_dir.glob("artifacts/**/both")).read_text().split() for each in (oracle, nop)
    )
    assert (word, built, standin.calls["capture"]) == ("hello", also_built, captures + 1)
    machines = [each for id, each in standin.machines.items() if id not in before]
    assert [each.asked["memory_mb"] for each in machines[-2:]] == [300 + 4096] * 2
    assert not any(each.alive for each in machines)


@pytest.mark.interop
async def test_mounts_are_captured_and_the_network_is_limited(provider, environment, standin, tmp_path):
    image = spec_of(tmp_path / "task", environment)
    mounts = (Mount("tool", write_files(tmp_path / "tool", {"file": "mounted"}), "/.benchflow/tool"),)
    async with running(provider, image, mounts=mounts, network=Network("no-network")) as sandbox:
        assert not await reaches(sandbox, await listening_machine(standin))
        assert await output(sandbox, "getent hosts store | wc -l") == "1"
        async with sandbox.private_view(["/tests"]) as view:
            await view.write_file("/tests/secret", b"42")
            assert await output(sandbox, "ls /tests") == ""
    (tmp_path / "tool/file").unlink()
    async with running(provider, image, mounts=mounts) as sandbox:
        assert await output(sandbox, "cat /.benchflow/tool/file") == "mounted"
        assert await reaches(sandbox, await listening_machine(standin))


@pytest.mark.interop
@pytest.mark.parametrize("fault", [{"capture": ["forbidden"]}, {"disk": ["damaged"]}], ids=str)
async def test_without_a_sound_capture_each_rollout_builds(provider, environment, standin, fault, tmp_path):
    image = spec_of(tmp_path, {**environment, "new": unique()})
    standin.faults.update(copy.deepcopy(fault))
    async with running(provider, image) as sandbox:
        assert len(await output(sandbox, "cat /desk/open")) == 36


@pytest.mark.interop
async def test_a_sick_sidecar_is_named_and_leaves_nothing(provider, base, tmp_path):
    side = {"image": base, "command": "sh -c 'echo the cause; exit 4'", "healthcheck": {"test": "false"}}
    write_files(tmp_path, {"docker-compose.yaml": json.dumps({"services": {"side": side}})})
    with pytest.raises(SetupError, match=r"(?s)side exited with code 4.*the cause"):
        async with running(provider, ImageSpec("t", prebuilt=base, compose=tmp_path / "docker-compose.yaml")):
            pass


@pytest.mark.interop
async def test_a_lost_machine_is_a_fault(lab, task, options, standin):
    work = asyncio.create_task(lab.run(task(solve="echo under way; sleep 999"), sandbox_options=options))

    def logs():
        return lab.folder.glob("jobs/**/agent.log")

    await until(lambda: work.done() or any("under way" in each.read_text() for each in logs()))
    assert not work.done(), work.result()
    await asyncio.to_thread(standin.call, standin.end(standin.living()[-1]))
    result = await work
    assert (result.outcome, result.reward, result.fault.kind) == ("errored", None, "sandbox")


@pytest.mark.interop
async def test_an_image_with_no_engine_is_named(cloud, environment, options, tmp_path):
    provider = provider_with(cloud.name, **{"engine-image": cloud.base})
    with pytest.raises(SandboxError, match="Docker engine"):
        await provider.build(spec_of(tmp_path, environment), quiet)
    assert not await provider.list()


@pytest.mark.interop
async def test_a_denylist_shuts_out_its_addresses_alone(provider, base, standin):
    denied = Network("denylist", ("192.0.2.7",))
    async with running(provider, base, later_networks=(denied,)) as sandbox:
        address = await listening_machine(standin)
        assert await reaches(sandbox, address)
        for hosts, reached in (((address,), False), (denied.hosts, True)):
            await sandbox.set_network(replace(denied, hosts=hosts))
            assert await reaches(sandbox, address) == reached


@pytest.mark.interop
async def test_a_kept_machine_can_enter_its_task(lab, task, provider, options, standin):
    result = await lab.run(task(solve="echo wrong > hello.txt"), sandbox_options=options, keep=True)
    (left,) = [each for each in await provider.list() if each.kept]
    try:
        enter = "sed 's/ -it / -i /' /usr/local/bin/enter > /tmp/e; echo cat hello.txt | sh /tmp/e"
        assert (result.reward, docker("exec", f"standin-{left.id}", "sh", "-c", enter)) == (0, "wrong")
    finally:
        await provider.remove(left)


@pytest.mark.interop
async def test_claude_code_works_beside_a_sidecar(lab, task, options):
    with ScriptedServer(shell(ORDER, SOLVE)) as model:
        settings = {"model": "gpt-5.5", "base_url": model.url, "sandbox_options": options}
        result = await lab.run(task(toml=OFFLINE), agent="claude", **settings)
    assert ended(result) == ("passed", None), result.error


@pytest.mark.interop
class TestNested(SandboxConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def image_spec(cls, environment, tmp_path_factory):
        return spec_of(tmp_path_factory.mktemp("task"), environment)
