"""The conformance checks of running, watching and killing commands."""

import asyncio
import random

import pytest

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.sandbox.commands import KEPT_BYTES
from pytest_benchflow.sandbox.conformance.check_context import CheckContext


async def check_streams_and_exit_codes(context: CheckContext) -> None:
    result = await context.sandbox.exec("echo out; echo err >&2; exit 3")
    assert (result.exit_code, result.stdout, result.stderr, result.timed_out) == (3, "out\n", "err\n", False)
    assert (await context.sandbox.exec("kill -TERM $$")).exit_code == 143
    missing = await context.sandbox.exec(["no-such-program"])
    assert (missing.exit_code, missing.stderr) == (127, "no-such-program: not found\n")
    assert (await context.sandbox.exec("true", cwd="/no/such/folder")).exit_code == 126


async def check_arguments_stay_text(context: CheckContext) -> None:
    words = ["a b", "$(id)", "", "'\"\n", "日本語"]
    assert (await context.sandbox.exec(["printf", "%s|", *words])).stdout == "|".join(words) + "|"


async def check_variables_are_layered_and_in_no_argv(context: CheckContext) -> None:
    assert await context.sh("echo $FROM_SPEC $HOME") == "spec /root\n"
    assert await context.sh("echo $FROM_SPEC", env={"FROM_SPEC": "call"}) == "call\n"
    every_argv = await context.sh("cat /proc/[0-9]*/cmdline || true", env={"KEY": "canary"})
    assert "cmdline" in every_argv, "the command did not even see its own argv"
    assert "canary" not in every_argv


async def check_stdin_is_closed(context: CheckContext) -> None:
    assert await context.sh("cat") == ""
    assert await context.sh("echo early", stdin=bytes(5 << 20)) == "early\n"


async def check_long_commands_and_heredocs(context: CheckContext) -> None:
    assert (await context.sh(f"wc -c <<'END'\n{'x' * 200_000}\nEND")).strip() == "200001"


async def check_bytes_cross_both_ways_unchanged(context: CheckContext) -> None:
    data = random.Random(0).randbytes(3 << 20)
    echoed = bytearray()
    await context.sandbox.exec(["cat"], stdin=data, on_output=echoed.extend)
    assert echoed == data
    assert await context.sh(r"printf '\346\227'; sleep 0.05; printf '\245'") == "日"


async def check_a_conversation(context: CheckContext) -> None:
    process = await context.sandbox.spawn(["cat"])
    for line in (b"one\n", b"two\n"):
        await process.write(line)
        assert await process.read() == (1, line)
    await process.close_stdin()
    assert (await process.read(), await process.wait()) == (None, 0)


async def check_many_at_once(context: CheckContext) -> None:
    outputs = await asyncio.gather(*(context.sh(f"echo {number}") for number in range(40)))
    assert outputs == [f"{number}\n" for number in range(40)]


async def check_long_output_keeps_its_ends(context: CheckContext) -> None:
    output = await context.sh("echo first; head -c 12000000 /dev/zero; echo last")
    assert output.startswith("first\n") and output.endswith("last\n")
    assert "bytes left out" in output and len(output) < 2 * KEPT_BYTES + 100


async def check_an_unread_flood_holds_up_nothing(context: CheckContext) -> None:
    flood = await context.sandbox.spawn(["cat", "/dev/zero"])
    await flood.read()
    assert await context.sh("echo through") == "through\n"
    await flood.kill()
    assert await flood.wait() == 137


async def check_a_daemon_outlives_its_command(context: CheckContext) -> None:
    await context.sh("(until [ -e go ]; do sleep 0.02; done; head -c 3000000 /dev/zero && exec sleep 901) &")
    await context.sh("touch go")
    (daemon,) = await context.await_sleepers("901", 1)
    await context.sandbox.kill([daemon.pid])
    assert not await context.sleepers("901")


async def check_a_timeout_kills_the_tree_and_keeps_the_output(context: CheckContext) -> None:
    # The output comes last, so it shows that there was a detached process to kill when the time ran out.
    script = "(set -m; sleep 902 &); trap '' TERM; echo partial; sleep 902"
    for limit in (0.3, 3, 30):
        result = await context.sandbox.exec(script, timeout_sec=limit)
        if result.stdout:
            break
    assert (result.timed_out, result.stdout) == (True, "partial\n")
    assert not await context.sleepers("902")


async def check_a_cancellation_kills_the_tree(context: CheckContext) -> None:
    running = asyncio.create_task(context.sh("(sleep 903 &); sleep 903"))
    await context.await_sleepers("903", 2)
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() and not await context.sleepers("903")


async def check_kill_spares_the_background_until_asked(context: CheckContext) -> None:
    process = await context.sandbox.spawn("(set -m; sleep 904 &); sleep 905; true")
    await context.await_sleepers("905", 1)
    await process.kill()
    assert not await context.sleepers("905")
    assert [daemon.origin for daemon in await context.await_sleepers("904", 1)] == [process.id]
    await process.kill(background=True)
    assert not await context.sleepers("904")


async def check_a_parent_can_be_killed_alone(context: CheckContext) -> None:
    process = await context.sandbox.spawn("sleep 910; true")
    (child,) = await context.await_sleepers("910", 1)
    await context.sandbox.kill([child.parent], descendants=False)
    assert await process.wait() == 137 and await context.sleepers("910")
    await process.kill(background=True)


async def check_a_command_may_kill_its_parent(context: CheckContext) -> None:
    assert (
        await context.sandbox.exec("kill -STOP $PPID; kill -KILL $PPID; sleep 0.05; exit 7")
    ).exit_code == 7


async def check_users(context: CheckContext) -> None:
    context.needs("users")
    user = await context.sandbox.add_user("conformer")
    assert user == await context.sandbox.add_user("conformer") and user.uid != 0
    assert (
        await context.sh("id -u; touch ~/mine; echo $HOME", user="conformer") == f"{user.uid}\n{user.home}\n"
    )
    assert await context.sh("id -u; id -g", user="4321:99") == "4321\n99\n"
    assert (await context.sandbox.exec(["touch", f"{context.folder}/file"], user="conformer")).exit_code != 0
    await context.sandbox.chown(context.folder, "conformer")
    await context.sh("touch file", user="conformer")
    with pytest.raises(ConfigError, match="no-such-user"):
        await context.sandbox.exec("true", user="no-such-user")


async def check_the_relay(context: CheckContext) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write((await reader.readline()).upper() * 1_000_000)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = await context.sandbox.relay(server.sockets[0].getsockname()[1])
        script = f"exec 3<>/dev/tcp/127.0.0.1/{port}; echo hi >&3; grep -c HI <&3"
        first, second = await asyncio.gather(context.sh(script), context.sh(script))
        assert first == second == "1000000\n"
