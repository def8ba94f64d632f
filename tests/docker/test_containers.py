"""Sandboxes of one container: their limits, their faults, and that they leave nothing behind."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest

from pytest_benchflow.cli.main import main
from pytest_benchflow.core.backend import ImageSpec, Mount, SandboxSpec
from pytest_benchflow.core.errors import ConfigError, SandboxError, UnsupportedError
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.live import start_sandbox
from pytest_benchflow.sandbox.sweep import hold_job, is_alive, sweep_dead, sweep_job
from tests.support.engines import (
    PausingRelay,
    Relay,
    is_gone,
    output,
    provider_with,
    quiet,
    running,
    start_long_command,
    unique,
    until,
    write_files,
)
from tests.support.images import docker


@pytest.fixture
async def spec(base_image):
    image = await provider_with().build(ImageSpec("t", prebuilt=base_image), quiet)
    return SandboxSpec("t", image, unique())


async def test_limits_labels_and_more_cpus_than_the_engine_has(base_image):
    async with running(cpus=4096, memory_mb=64) as sandbox:
        (found,) = json.loads(docker("inspect", sandbox.raw.name))
        host = found["HostConfig"]
        assert (host["Memory"], host["PidsLimit"]) == (64 * 2**20, 8192)
        assert host["NanoCpus"] == provider_with().engine.info["NCPU"] * 10**9
        assert found["Config"]["Labels"][labels.JOB] == sandbox.spec.job_id
        assert (await sandbox.exec("head -c 1G /dev/zero | tail")).exit_code == 137
        assert await output(sandbox, "echo still up") == "still up"


async def test_a_gpu_that_is_not_there_is_refused(base_image):
    with pytest.raises(UnsupportedError, match="GPU"):
        async with running(gpus=1, gpu_types=("no-such-kind",)):
            pass


async def test_a_mount_is_filled_once_and_again_if_it_was_removed(tmp_path, base_image):
    mount = Mount(unique(), write_files(tmp_path, {"sub/file": "first"}), "/opt/bundle")
    (tmp_path / "sub").chmod(0o700)
    key = f"label={labels.MOUNT}={short_hash(mount.key, 24)}"

    async def read():
        async with running(mounts=(mount,)) as sandbox:
            assert (await sandbox.exec("touch /opt/bundle/new")).exit_code
            return (await sandbox.exec("cat /opt/bundle/sub/file", user="nobody")).stdout

    try:
        assert await asyncio.gather(read(), read()) == ["first", "first"]
        (tmp_path / "sub/file").write_text("second")
        assert await read() == "first"
        _marker, filled = sorted(docker("volume", "ls", "-qf", key).split())
        docker("volume", "rm", filled)
        assert await read() == "second"
    finally:
        docker("volume", "rm", *docker("volume", "ls", "-qf", key).split())


@pytest.mark.parametrize(
    ("request_text", "states"),
    [
        pytest.param("/volumes?", [], id="finding the shim's volume"),
        pytest.param("/containers/create?name=benchflow-t-", ["created"], id="creating"),
        pytest.param("/attach?", ["created"], id="attaching"),
        pytest.param("/start?", ["running"], id="starting"),
    ],
)
async def test_an_interrupted_start_leaves_nothing(spec, engine_socket, socket_path, request_text, states):
    """The start is cancelled when the engine has carried out a request, and its answer has not arrived."""
    relay = PausingRelay(engine_socket, request_text)
    ours = f"--filter=label={labels.JOB}={spec.job_id}"
    async with await asyncio.start_unix_server(relay.serve, socket_path):
        starting = asyncio.create_task(provider_with(host=f"unix://{socket_path}").create(spec, quiet))
        try:
            await until(lambda: relay.paused.is_set() or starting.done())
            assert not starting.done(), starting.result()
            assert docker("ps", "--all", ours, "--format={{.State}}").split() == states
        finally:
            starting.cancel()
            relay.resume.set()
            await asyncio.wait([starting])
        assert starting.cancelled()
        assert await provider_with().list(spec.job_id) == []


async def test_a_container_killed_from_outside_is_a_fault_and_no_exit_code(base_image):
    async with running() as sandbox:
        raw = await sandbox.raw.spawn(["sh", "-c", "echo up; sleep 999"])
        waiting = await start_long_command(sandbox)
        assert await raw.read() == (1, b"up\n")
        docker("kill", sandbox.raw.name)
        for outcome in (waiting, raw.wait()):
            with pytest.raises(SandboxError) as caught:
                await outcome
            assert caught.value.retryable


async def test_a_dropped_connection_is_a_fault_and_leaves_nothing(engine_socket, socket_path):
    relay = Relay(engine_socket)
    async with (
        await asyncio.start_unix_server(relay.serve, socket_path),
        running(provider_with(host=f"unix://{socket_path}")) as sandbox,
    ):
        with pytest.raises(SandboxError) as caught:
            await sandbox.exec("echo up; sleep 999", on_output=lambda _: relay.cut())
        assert caught.value.retryable
        await until(lambda: is_gone(provider_with(), sandbox.spec.job_id))


async def test_a_container_that_does_not_end_by_itself_is_removed(base_image):
    async with running() as sandbox:
        docker("pause", sandbox.raw.name)
        await sandbox.stop()
        assert await is_gone(provider_with(), sandbox.spec.job_id)


async def test_teardown_has_a_deadline_and_the_sandbox_ends_anyway(engine_socket, socket_path, spec):
    relay = Relay(engine_socket)
    stalled = asyncio.Event()

    async def serve(reader, writer):
        if stalled.is_set():
            await reader.read()
        else:
            await relay.serve(reader, writer)
        writer.close()

    async with await asyncio.start_unix_server(serve, socket_path):
        sandbox = await provider_with(host=f"unix://{socket_path}", teardown_sec="0.2").create(spec, quiet)
        stalled.set()
        with pytest.raises(SandboxError, match="pytest-benchflow clean"):
            await sandbox.stop()
        await until(lambda: is_gone(provider_with(), spec.job_id))


async def test_output_that_arrives_with_the_upgrade_is_kept(socket_path):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 101 UPGRADED\r\nUpgrade: tcp\r\n\r\n\1\0\0\0\0\0\0\2hi\2\0\0\0\0\0\0\1!")
        writer.close()

    async with await asyncio.start_unix_server(serve, socket_path):
        stream = await provider_with(host=f"unix://{socket_path}").engine.attach("any")
        assert [await stream.read() for _ in range(3)] == [(1, b"hi"), (2, b"!"), None]


async def test_a_missing_engine_suggests_the_local_sandbox(socket_path):
    with pytest.raises(SandboxError, match="--sandbox local") as caught:
        await provider_with(host=f"unix://{socket_path}").check()
    assert socket_path in str(caught.value) and not caught.value.retryable


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hots": "x"}, "hots: is not a known key"),
        ({"builds": "many"}, "builds"),
        ({"host": "npipe://x"}, "not an engine's address"),
        ({"host": "tcp://host:port"}, "not an engine's address"),
        ({"host": "no-such-context"}, "no Docker context"),
    ],
)
async def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        await provider_with(**options).check()


#: A program that starts a sandbox, prints its job's id, and waits to be killed.
HOLDER = """
import asyncio, sys, pathlib
from pytest_benchflow.core.backend import ImageSpec
from tests.support.engines import running

async def main():
    compose = pathlib.Path(sys.argv[2]) if sys.argv[2] else None
    async with running(image=ImageSpec("t", prebuilt=sys.argv[1], compose=compose)) as sandbox:
        print(sandbox.spec.job_id, flush=True)
        await sandbox.exec("sleep 999")

asyncio.run(main())
"""


@pytest.mark.parametrize("compose", [False, True], ids=["plain", "compose"])
async def test_a_killed_process_leaves_nothing(base_image, tmp_path, pytestconfig, compose, request):
    file = tmp_path / "docker-compose.yaml"
    file.write_text(f"services:\n  side: {{image: '{base_image}', command: sleep 999}}\n")
    if compose:
        request.getfixturevalue("has_compose")
    argv = [sys.executable, "-c", HOLDER, base_image, str(file) if compose else ""]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath) as holder:
        job = holder.stdout.readline().strip()
        was_alive = is_alive(job)
        held = await provider_with().list(job)
        holder.send_signal(signal.SIGKILL)
    assert was_alive and held and not is_alive(job)
    await until(lambda: is_gone(provider_with(), job))


async def clean(*arguments):
    return await asyncio.to_thread(main, ["clean", "--sandbox=docker", *arguments])


async def test_only_dead_jobs_are_swept(base_image, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTEST_BENCHFLOW_CACHE", str(tmp_path))
    names = dead, alive, elsewhere, stranger = [unique() for _ in range(4)]
    for job in (dead, alive, elsewhere):
        docker("create", "--name", job, "--label", f"{labels.JOB}={job}", base_image)
    docker("create", "--name", stranger, base_image)

    def left():
        return set(names) & set(docker("ps", "--all", "--format", "{{.Names}}").split())

    try:
        with hold_job(dead):
            pass
        with hold_job(alive):
            assert await clean("--list") == 0
            assert f"would remove sandbox {dead}" in capsys.readouterr().out
            assert left() == set(names)
            assert dead in [each.id for each in await sweep_dead(provider_with())]
            assert left() == {alive, elsewhere, stranger}
            assert await clean("--job", alive, "--job", elsewhere) == 0
            assert left() == {alive, stranger}
            assert "its job is running" in capsys.readouterr().out
    finally:
        docker("rm", "--force", *names, check=False)


async def test_a_kept_sandbox_stays_until_it_is_asked_for(spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs/named").mkdir(parents=True)
    JobRecord(name="named", run_id=spec.job_id).write(tmp_path / "jobs/named")
    provider = provider_with()
    with hold_job(spec.job_id):
        sandbox = await start_sandbox(provider, spec, quiet)
        await output(sandbox, "echo work > /tmp/file")
        enter = ["-i" if word == "-it" else word for word in await sandbox.keep()]
        await sandbox.stop()
    try:
        assert await sweep_job(provider, spec.job_id) == []
        assert await clean("--job", spec.job_id) == 0
        assert subprocess.run(enter, input=b"cat /tmp/file", capture_output=True).stdout == b"work\n"
    finally:
        assert await clean("--job", "named", "--kept") == 0
    assert await provider.list(spec.job_id) == []


async def test_our_images_can_be_listed_and_removed(tmp_path, base_image):
    provider = provider_with()
    write_files(tmp_path, {"Dockerfile": f"FROM {base_image}\nENV A={unique()}\n"})
    image = await provider.build(ImageSpec("t", tmp_path, tmp_path / "Dockerfile"), quiet)
    cached = {each.id: each for each in await provider.list_cached()}
    assert base_image not in cached
    await provider.remove(cached[docker("inspect", "-f", "{{index .RepoTags 0}}", image.ref)])
    assert not docker("images", "-q", "--no-trunc").count(image.ref)
