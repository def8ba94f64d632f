"""Images, limits and faults. A test that asks for `standin` looks at what the service got, or breaks it."""

import asyncio
import random
import secrets
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from pytest_benchflow.core.backend import ImageSpec, Mount, Network, ProviderSettings, SandboxSpec
from pytest_benchflow.core.errors import BuildError, ConfigError, SandboxError, UnsupportedError
from pytest_benchflow.sandbox.conformance.check_context import eventually
from pytest_benchflow.sandbox.live import start_sandbox
from pytest_benchflow.sandbox.registry import BACKENDS
from tests.support.engines import quiet, until

daytona_only = pytest.mark.parametrize("cloud", ["daytona"], indirect=True)
modal_only = pytest.mark.parametrize("cloud", ["modal"], indirect=True)


def fresh_provider(cloud, **options):
    """A provider that shares only the disk with the others, as another worker's does."""
    return BACKENDS.load(cloud.name)(ProviderSettings(options))


def context_with(folder, dockerfile, files=None):
    for name, text in {"Dockerfile": dockerfile, **(files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return ImageSpec("task", folder, folder / "Dockerfile")


@pytest.fixture
def job():
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def running(cloud, image_spec, job):
    @asynccontextmanager
    async def running(image=image_spec, provider=None, **changes):
        provider = provider or cloud.provider
        spec = SandboxSpec("test", await provider.build(image, quiet), job, lifetime_sec=900)
        sandbox = await start_sandbox(provider, replace(spec, **changes), quiet)
        try:
            yield sandbox
        finally:
            await sandbox.stop()

    return running


@pytest.fixture
def made(standin, job):
    """A function that lists the machines that the stand-in has made for this test's job."""
    return lambda: [each for each in standin.machines.values() if job in each.labels.values()]


IMAGE = """\ufeffFROM {base} AS first\r
ENTRYPOINT ["/bin/sh", "-c", "echo $(id -u) $PWD $GREETING $OWN $@ > /tmp/started; exec \\"$@\\"", "-"]\r
FROM first\r
ARG WHO=nobody\r
ENV GREETING="hello there" HOME=/srv\r
WORKDIR /srv/a b\r
COPY . .\r
ADD kept.txt /srv/added.txt\r
USER $WHO\r
CMD ["never"]\r
"""


async def test_an_image_runs_as_it_does_on_docker(cloud, running, tmp_path):
    files = {".dockerignore": "*.log\n", "kept.txt": "kept\n", "left.log": "", "deep/日本語.txt": ""}
    spec = context_with(tmp_path, IMAGE.format(base=cloud.base), files)
    async with running(spec, env={"OWN": "own"}) as sandbox:
        await eventually(lambda: sandbox.read_file("/tmp/started"))
        assert (
            await sandbox.read_file("/tmp/started")
            == b"65534 /srv/a b hello there own sh -c sleep infinity\n"
        )
        seen = await sandbox.exec(
            'echo $(id -un) "$PWD" $HOME $GREETING [$WHO] $(cat ../added.txt) $(ls -A . deep)'
        )
        assert seen.stdout.split("]")[0] == "nobody /srv/a b /srv hello there ["
        assert set(seen.stdout.split("]")[1].split()) == {
            *("kept", ".:", ".dockerignore", "Dockerfile", "deep", "kept.txt", "deep:", "日本語.txt")
        }


async def test_a_prebuilt_image_takes_a_layer_with_links_and_modes(cloud, running, tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\necho mounted\n")
    (tmp_path / "tool").chmod(0o700)
    (tmp_path / "link").symlink_to("tool")
    (tmp_path / "large").write_bytes(random.Random(0).randbytes(5 << 20))
    mounts = (Mount("links", tmp_path, "/.benchflow/a b"),)
    prebuilt = ImageSpec("task", prebuilt=cloud.base)
    async with running(prebuilt, mounts=mounts) as sandbox:
        script = "cd '/.benchflow/a b'; ./link; readlink link; wc -c < large; touch tool"
        result = await sandbox.exec(script, user="nobody")
        assert (result.stdout.split(), result.exit_code) == (["mounted", "tool", "5242880"], 1)
    if cloud.standin:
        before = cloud.standin.calls["image"]
        async with running(prebuilt, fresh_provider(cloud), mounts=mounts):
            assert cloud.standin.calls["image"] == before


async def test_workers_build_once_and_share_a_failure(cloud, standin, tmp_path):
    async def builds(steps):
        spec = context_with(tmp_path, f"FROM {cloud.base}\n{steps}")
        before = standin.calls["image"]
        work = (fresh_provider(cloud).build(spec, quiet) for _ in range(3))
        return await asyncio.gather(*work, return_exceptions=True), standin.calls["image"] - before

    # Modal is asked for each of our layers, and once more to finish the Dockerfile's.
    one_build = {"daytona": 1, "modal": 3}[cloud.name]
    (first, *others), asked = await builds("WORKDIR /once")
    assert (first.workdir, others, asked) == ("/once", [first, first], one_build)
    assert await builds("WORKDIR /once") == ([first] * 3, 0)
    errors, asked = await builds("RUN echo the last $((6 * 7)) words; exit 3")
    assert asked == 1
    for error in errors:
        assert isinstance(error, BuildError) and not error.retryable
        assert "the last 42 words" in str(error) and str(tmp_path / "Dockerfile") in str(error)


async def test_a_slow_build_is_a_timeout(cloud, tmp_path):
    spec = context_with(tmp_path, f"FROM {cloud.base}\nRUN sleep 2 # {secrets.token_hex(4)}")
    with pytest.raises(BuildError, match="build_timeout_sec") as caught:
        await cloud.provider.build(replace(spec, timeout_sec=0.3), quiet)
    assert caught.value.kind == "build-timeout"


@modal_only
async def test_modal_refuses_to_build_as_a_user(cloud, tmp_path):
    with pytest.raises(UnsupportedError, match="USER nobody"):
        await cloud.provider.build(context_with(tmp_path, f"FROM {cloud.base}\nUSER nobody\nRUN id"), quiet)


async def test_limits_reach_the_service(cloud, running, made):
    limits = {"cpus": 3, "memory_mb": 512, "storage_mb": 4096, "gpus": 2, "gpu_types": ("H100", "A100")}
    async with running(**limits, network=Network("no-network")) as sandbox:
        assert (await sandbox.exec("echo up")).stdout == "up\n"
    (machine,) = made()
    expected = {
        "cpus": 3,
        "memory_mb": 512,
        "gpus": [("H100", 2), ("A100", 2)],
        "lifetime": 1200,
        "idles": False,
    }
    expected |= {"storage_mb": 4096} if cloud.name == "daytona" else {"sealed": True}
    assert (machine.asked, machine.networks, machine.alive) == (expected, [()], False)


async def test_the_service_ends_a_sandbox_that_nobody_stops(cloud, image_spec, made, job):
    provider = fresh_provider(cloud, **{"lifetime-sec": "2"})
    sandbox = await provider.create(SandboxSpec("test", await provider.build(image_spec, quiet), job), quiet)
    await eventually(lambda: asyncio.sleep(0.1, not made()[0].alive))
    await sandbox.stop()


async def test_the_network_changes_between_phases(running, made):
    listed, shut = Network("allowlist", ("*.Example.test", "192.0.2.7")), Network("no-network")
    async with running(network=shut, later_networks=(Network(), listed)) as sandbox:
        routed = [bool((await sandbox.exec("tail -n +2 /proc/net/route")).stdout)]
        for network in (Network(), listed):
            await sandbox.set_network(network)
            routed.append(bool((await sandbox.exec("tail -n +2 /proc/net/route")).stdout))
    assert routed == [False, True, False]
    assert made()[0].networks == [(), "public", ("*.example.test", "192.0.2.7/32")]


async def test_refusals_lost_answers_and_cut_streams_cost_nothing(cloud, image_spec, running, standin, made):
    await cloud.provider.build(image_spec, quiet)
    standin.faults.update(create=["limit", "full", "lost"], start=["lost"], delete=["full", "lost"])
    standin.faults["stdin"] = [None, "limit", "limit"] if cloud.name == "daytona" else [None, "lost", "full"]
    standin.faults["chunk"] = ["cut", None, None, "cut", "cut", None, "cut"]
    data = random.Random(0).randbytes(2 << 20)
    echoed = bytearray()
    async with running() as sandbox:
        await sandbox.exec(["cat"], stdin=data, on_output=echoed.extend)
    (machine,) = made()
    assert (echoed == data, len(machine.executions), machine.alive) == (True, 1, False)


@daytona_only
async def test_a_queued_sandbox_is_awaited_and_a_doomed_one_removed(
    cloud, image_spec, running, standin, made
):
    await cloud.provider.build(image_spec, quiet)
    standin.faults["create"] = ["queued", "doomed", "quota"]
    async with running() as sandbox:
        assert (await sandbox.exec("true")).exit_code == 0
    for kind in ("sandbox", "quota"):
        with pytest.raises(SandboxError) as caught:
            async with running():
                pass
        assert caught.value.kind == kind
    assert [each.alive for each in made()] == [False, False]


@daytona_only
@pytest.mark.parametrize(("operation", "fault"), [("stdin", "lost"), ("chunk", "evict")])
async def test_bytes_in_doubt_are_a_fault(running, standin, operation, fault):
    async with running() as sandbox:
        standin.faults[operation] = [fault]
        with pytest.raises(SandboxError) as caught:
            await sandbox.exec("echo up; sleep 999")
    assert caught.value.retryable


async def test_a_start_that_is_given_up_leaves_nothing(cloud, image_spec, standin, made, job):
    spec = SandboxSpec("test", await cloud.provider.build(image_spec, quiet), job)
    standin.may_boot.clear()
    starting = asyncio.create_task(cloud.provider.create(spec, quiet))
    try:
        # The service has the request and has not answered, so we do not know the sandbox's id.
        await until(made)
        assert starting.cancel()
    finally:
        standin.may_boot.set()
    await asyncio.wait([starting])
    assert starting.cancelled()
    standin.faults["create"] = ["lost", "limit"] if cloud.name == "modal" else ["lost"]
    with pytest.raises(SandboxError):
        await fresh_provider(cloud, **{"capacity-sec": "0.01"}).create(spec, quiet)
    assert [each.alive for each in made()] == [False, False]


async def test_a_kept_sandbox_stays_and_says_so(cloud, running, job):
    async with running(keepable=True) as sandbox:
        command = await sandbox.keep()
    provider = fresh_provider(cloud)
    await eventually(lambda: provider.list(job))
    (left,) = await provider.list(job)
    await provider.remove(left)
    assert left.kept and (command[0], command[-1]) == (cloud.name, left.id)
    assert not await provider.list(job)


async def test_credentials_are_named_and_may_come_from_a_file(cloud, standin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()
    for name in standin.credentials:
        monkeypatch.delenv(name)
    with pytest.raises(ConfigError, match=f"{' and '.join(standin.credentials)} .* not set"):
        await fresh_provider(cloud).check()
    (tmp_path / ".env").write_text("".join(f"{name}=wrong\r\n" for name in standin.credentials))
    with pytest.raises(ConfigError, match="refused the"):
        await fresh_provider(cloud).check()
    (tmp_path / ".env").write_text(
        "".join(f"{name}={value}\r\n" for name, value in standin.credentials.items())
    )
    await fresh_provider(cloud).check()


def test_a_bad_option_and_a_missing_extra_are_named(cloud, monkeypatch):
    with pytest.raises(ConfigError, match="keys are: region, lifetime-sec, capacity-sec"):
        fresh_provider(cloud, regoin="x")
    monkeypatch.setitem(sys.modules, cloud.name, None)
    monkeypatch.delitem(sys.modules, f"pytest_benchflow.sandbox.{cloud.name}.provider")
    with pytest.raises(ConfigError, match=rf"pip install 'pytest-benchflow\[{cloud.name}\]'"):
        fresh_provider(cloud)
