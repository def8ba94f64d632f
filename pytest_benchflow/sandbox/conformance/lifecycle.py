"""The conformance checks of what a backend does itself: starting, isolating and removing sandboxes."""

import asyncio
from dataclasses import replace

import pytest

from pytest_benchflow.core.backend import Mount, Network
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.conformance.check_context import CheckContext, eventually
from pytest_benchflow.sandbox.live import LiveSandbox

_CAP_LEASE = 1 << 28


async def _permitted_capabilities(sandbox: LiveSandbox) -> int:
    result = await sandbox.exec("grep CapPrm /proc/self/status")
    return int(result.stdout.split()[1], 16)


async def check_sandboxes_are_apart_and_leave_nothing(context: CheckContext) -> None:
    await context.sh("touch mine; sleep 906 &")
    (mine,) = await context.await_sleepers("906", 1)
    assert not await context.sandbox.alone()
    async with context.fresh(workdir="/not/there/yet") as other:
        assert (await other.exec("pwd")).stdout == "/not/there/yet\n"
        assert await other.read_file(f"{context.folder}/mine") is None
        assert not await replace(context, sandbox=other).sleepers("906")
        listed = await context.provider.list(other.spec.job_id)
        assert {leftover.job_id for leftover in listed} == {other.spec.job_id}
    await other.stop()
    with pytest.raises(SandboxError):
        await other.exec("true")

    async def gone() -> bool:
        return not await context.provider.list(other.spec.job_id)

    await eventually(gone)
    await context.sandbox.kill([mine.pid])


async def check_a_lost_sandbox_is_an_error(context: CheckContext) -> None:
    async with context.fresh() as sandbox:
        running = asyncio.create_task(sandbox.exec(["sleep", "907"]))
        await replace(context, sandbox=sandbox).await_sleepers("907", 1)
        for leftover in await context.provider.list(sandbox.spec.job_id):
            if leftover.kind == "sandbox":
                await context.provider.remove(leftover)
        with pytest.raises(SandboxError):
            await running


async def check_mounts_are_read_only(context: CheckContext) -> None:
    (context.host / "tool").write_text("#!/bin/sh\necho mounted\n")
    (context.host / "tool").chmod(0o755)
    mount = Mount("conformance-tool", context.host, "/opt/conformance")
    async with context.fresh(mounts=(mount,)) as sandbox:
        assert (await sandbox.exec(["/opt/conformance/tool"])).stdout == "mounted\n"
        await sandbox.exec("echo changed > /opt/conformance/tool")
    assert "mounted" in (context.host / "tool").read_text()


async def check_no_network_leaves_the_relay(context: CheckContext) -> None:
    context.needs("no-network")

    def greet(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(b"hello")
        writer.close()

    server = await asyncio.start_server(greet, "127.0.0.1", 0)
    async with server, context.fresh(network=Network("no-network")) as sandbox:
        routes = await sandbox.exec("tail -n +2 /proc/net/route")
        port = await sandbox.relay(server.sockets[0].getsockname()[1])
        relayed = await sandbox.exec(f"cat </dev/tcp/127.0.0.1/{port}")
        assert (routes.stdout, relayed.stdout) == ("", "hello")


async def check_the_memory_limit(context: CheckContext) -> None:
    context.needs("memory")
    async with context.fresh(memory_mb=64) as sandbox:
        assert (await sandbox.exec("dd if=/dev/zero of=/dev/null bs=300M count=1")).exit_code == 137
        assert (await sandbox.exec("true")).exit_code == 0


async def check_the_private_view(context: CheckContext) -> None:
    sandbox = context.sandbox
    private = f"{context.folder}/logs/verifier"
    await context.sh("echo work > answer")
    async with sandbox.private_view([private]) as view:
        if view is None:
            pytest.skip("the backend gives no private view")
        await view.write_file(f"{private}/reward", b"0")
        await view.spawn(["sleep", "908"])
        (verifier,) = await context.await_sleepers("908", 1)
        assert await context.sh("ls logs/verifier; echo 1 > logs/verifier/reward") == ""
        for attack in (
            f"cat /proc/{verifier.pid}/root{private}/reward",
            "mv logs moved",
            "rm -r logs/verifier",
        ):
            assert (await sandbox.exec(attack, cwd=context.folder)).exit_code != 0, attack
        seen = await view.exec("cat answer logs/verifier/reward; echo back > note", cwd=context.folder)
        assert (seen.stdout, await context.sh("cat note")) == ("work\n0", "back\n")
        outside = await _permitted_capabilities(sandbox)
        assert await _permitted_capabilities(view) == outside | _CAP_LEASE
    assert not await context.sleepers("908")
    await context.sh("rm -r logs")


async def check_the_private_view_of_a_plain_user(context: CheckContext) -> None:
    context.needs("users")
    async with context.sandbox.private_view([f"{context.folder}/tests"]) as view:
        if view is None:
            pytest.skip("the backend gives no private view")
        await view.spawn(["sleep", "909"], user="4321")
        (verifier,) = await context.await_sleepers("909", 1)
        assert verifier.uid == 4321
        assert (await context.sandbox.exec(["ls", f"/proc/{verifier.pid}/root/"], user="4321")).exit_code != 0
