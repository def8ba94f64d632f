"""A recording answers an honest second run, and says where any other departs from it."""

import pytest

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.models import proxied

FIRST = "Made /tmp/tmp.Ab3dEf9hIj on localhost:40111 at 2026-01-05T10:00:01Z (Mon), id 3f2a9c1b77, in 0.52s"
SECOND = "Made /tmp/tmp.zzQ81kLmno on localhost:51999 at 2027-11-30T23:59:59Z (Tue), id 00e1d2c3b4, in 11.0s"
SCRIPT = [{"match": "Write 42", "replies": [{"shell": "mktemp"}, {"shell": "cat /tmp/tmp.Ab3dEf9hIj"}]}]


async def run(rig, *, prompt="Write 42", output=FIRST, system="Today is May 1, 2026", title_first=False):
    """Two turns and a title. Gives the last command."""
    messages = [{"role": "system", "content": system}, prompt]
    if title_first:
        await rig.chat("Name this: Write 42", tools=False)
    reply = (await rig.chat(*messages)).json()
    if "error" in reply:
        return None
    if not title_first:
        await rig.chat("Name this: Write 42", tools=False)
    messages += [reply["choices"][0]["message"], {"role": "tool", "tool_call_id": "x", "content": output}]
    return (await rig.chat(*messages)).text


@pytest.fixture
async def recordings(tmp_path):
    """A folder that holds a recording of `run`."""
    with ScriptedServer(SCRIPT) as server:
        async with proxied(tmp_path / "recorded", base_url=server.url, record=tmp_path / "my tapes") as rig:
            await run(rig)
    return tmp_path / "my tapes"


async def test_dates_ids_paths_and_the_order_of_side_calls_may_differ(folder, recordings):
    async with proxied(folder, replay=recordings, replay_strict=True) as rig:
        last = await run(rig, output=SECOND, system="Today is November 30, 2027", title_first=True)
        assert (await rig.chat("A new side call", tools=False)).status_code == 400
    assert "cat /tmp/tmp.zzQ81kLmno" in last
    assert rig.proxy.unrecovered_fault("agent") is None
    assert (rig.proxy.usage.calls, rig.proxy.usage.cost_usd, len(rig.journal.notes)) == (3, 0, 1)
    assert all(call.replayed for call in rig.calls)


@pytest.mark.parametrize(
    ("output", "old", "new"),
    [
        (
            "Command running in background with ID: {0}. Output is in /t/tasks/{0}.output.",
            "bolax4bxx",
            "byp2nfqkg",
        ),
        ("Monitor started (task {0}, timeout 300000ms).", "bqwertyui", "b01234567"),
        ("Full output saved to: /h/tool-results/{0}.txt", "b4ut643fo", "bqwertyui"),
        ("agentId: {0} <duration_ms>{1}</duration_ms>", "a31024f7578583665", "ac0008dcb70992505"),
        ("Chunk ID: 92{1}\nProcess running with session ID {0}\nOutput:", "65115", "7731"),
        ('{{"chunk_id":"a7f{1}","wall_time_seconds":0.{1},"session_id":{0},"output":""}}', "77315", "1204"),
    ],
    ids=["background", "monitor", "saved-output", "subagent", "session", "session-in-script"],
)
async def test_a_recorded_command_gets_this_runs_id_of_a_background_task(tmp_path, output, old, new):
    script = [
        {"match": "Write 42", "replies": [{"shell": "start"}, {"shell": f"look at {old}; sleep 1773150"}]}
    ]
    with ScriptedServer(script) as server:
        async with proxied(tmp_path / "first", base_url=server.url, record=tmp_path / "tapes") as rig:
            await run(rig, output=output.format(old, 297))
    async with proxied(tmp_path / "second", replay=tmp_path / "tapes", replay_strict=True) as rig:
        last = await run(rig, output=output.format(new, 1088))
    assert f"look at {new}; sleep 1773150" in last


async def test_another_prompt_diverges_and_says_where(folder, recordings):
    async with proxied(folder, replay=recordings) as rig:
        await run(rig, prompt="Write 43")
        reason = await rig.proxy.wait_for_halt()
    assert (reason.kind, reason.graded, reason.retryable) == ("replay", False, False)
    assert "call 1 of agent" in str(reason)
    assert (
        ".jsonl:1, a prompt (part 2 of the request) was recorded as 'Write 42' and is now 'Write 43'"
        in str(reason)
    )


@pytest.mark.parametrize(
    ("change", "subject"), [("output", "a tool's result"), ("system", "the system prompt")]
)
async def test_other_output_is_noted_and_diverges_only_when_strict(tmp_path, recordings, change, subject):
    async with proxied(tmp_path / "lax", replay=recordings) as rig:
        await run(rig, **{change: "Something else"})
    assert rig.proxy.unrecovered_fault("agent") is None
    assert subject in rig.journal.notes[-1]
    async with proxied(tmp_path / "strict", replay=recordings, replay_strict=True) as rig:
        await run(rig, **{change: "Something else"})
    assert subject in str(rig.proxy.unrecovered_fault("agent"))


async def test_a_call_too_many_diverges_and_one_too_few_is_noted(tmp_path, recordings):
    async with proxied(tmp_path / "long", replay=recordings) as rig:
        await run(rig)
        await rig.chat("More")
    assert "at call 3 of agent" in str(rig.proxy.unrecovered_fault("agent"))
    async with proxied(tmp_path / "short", replay=recordings) as rig:
        await rig.chat({"role": "system", "content": "Today is May 1, 2026"}, "Write 42")
    assert "left out 1" in rig.journal.notes[-1]


async def test_a_judges_verdict_is_never_replayed_for_other_work(tmp_path):
    work = [{"role": "system", "content": "Grade this."}, "the work"]
    with ScriptedServer() as server:
        async with proxied(tmp_path / "a", purpose="judge", base_url=server.url, record=tmp_path) as rig:
            await rig.chat(*work, tools=False)
    async with proxied(tmp_path / "b", purpose="judge", replay=tmp_path) as rig:
        assert (await rig.chat(work[0] | {"content": "Grade that."}, work[1], tools=False)).status_code == 400
        assert rig.route.fault().kind == "replay"


async def test_an_overflow_replays_and_a_provider_fault_spares_the_old_recording(tmp_path):
    recordings = tmp_path / "tapes"
    for reply in ({"status": 400, "code": "context_length_exceeded"}, {"status": 401}):
        with ScriptedServer([{"match": "big", "replies": [reply]}]) as server:
            async with proxied(tmp_path / "a", base_url=server.url, record=recordings) as rig:
                await rig.chat("small")
                await rig.chat("big")
    assert len(list(recordings.iterdir())) == 1
    async with proxied(tmp_path / "b", replay=recordings) as rig:
        assert [(await rig.chat(text)).status_code for text in ("small", "big")] == [200, 400]
    assert rig.proxy.unrecovered_fault("agent").kind == "agent-overflow"


async def test_a_recording_survives_an_editor_and_a_bad_one_is_named(folder, recordings):
    (file,) = recordings.iterdir()
    text = file.read_text()
    assert text.count("Today is") == 1
    file.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    async with proxied(folder, replay=recordings) as rig:
        assert "cat" in await run(rig)
    file.write_text(text[:-20])
    for path, words in [(recordings, r"\.jsonl:3: is not a recorded call"), (folder, "no such recording")]:
        with pytest.raises(ConfigError, match=words):
            async with proxied(folder, replay=path):
                pass


@pytest.mark.parametrize("model", ["deepseek/deepseek-chat", "Qwen/Qwen3"])
async def test_a_replay_needs_neither_the_base_url_nor_a_key(tmp_path, model):
    with ScriptedServer(SCRIPT) as server:
        async with proxied(tmp_path / "a", model=model, base_url=server.url, record=tmp_path) as rig:
            await run(rig)
    async with proxied(tmp_path / "b", model=model, replay=tmp_path) as rig:
        assert "cat" in await run(rig)
