"""The ACP client, against a fake that behaves as real agents were seen to."""

import json

import pytest

from pytest_benchflow.agents.drivers import base
from pytest_benchflow.agents.drivers.acp_updates import UpdateCollector
from tests.support.agents import FAKES, OFFLINE, ROOT, SOLVE, ended, log_of, texts
from tests.support.tasks import TEST

PUPPET = "acp:python3 /opt/puppet.py"


@pytest.fixture
def play(roll, python_task):
    def play(*prompts, toml="", test=TEST, answers=None, agent=PUPPET, **settings):
        files = {"environment/puppet.py": (FAKES / "puppet.py").read_text()}
        task = python_task("COPY puppet.py /opt/", toml=toml, test=test, files=files)
        env = {"PUPPET_ANSWERS": json.dumps(answers or {})}
        return roll(task, agent, prompts=[json.dumps(steps) for steps in prompts], agent_env=env, **settings)

    return play


def stop(reason):
    return ["answer", {"result": {"stopReason": reason}}]


def error(code):
    return ["answer", {"error": {"code": code, "message": "No."}}]


async def test_a_conversation_with_permissions_noise_and_a_huge_message(play):
    kinds = {"no": "reject_once", "ever": "allow_always", "now": "allow_once"}
    permission = [
        "ask",
        "session/request_permission",
        {"options": [{"optionId": id, "kind": kind} for id, kind in kinds.items()]},
    ]
    noise = [["print", "Loading..."], ["print", "[1]"], ["update", {"sessionUpdate": "tool_call"}]]
    toml = '[[environment.mcp_servers]]\nname = "web"\ntransport = "http"\nurl = "http://web/mcp"\n'
    result = await play(
        [["recite"]],
        [permission],
        [["ask", "fs/read_text_file", {"path": "/etc/passwd"}]],
        [*noise, ["run", SOLVE], ["flood", 6_000_000], ["say", "!"]],
        toml=toml,
    )
    assert (*ended(result), result.agent) == ("passed", None, "puppet")
    recital, permitted, unknown, flood = texts(result, "message")
    hello, session, mode = (message["params"] for message in json.loads(recital))
    assert hello["clientCapabilities"] == {
        "fs": {"readTextFile": False, "writeTextFile": False},
        "terminal": False,
    }
    assert session == {
        "cwd": "/app",
        "mcpServers": [{"type": "http", "name": "web", "url": "http://web/mcp", "headers": []}],
    }
    assert mode["modeId"] == "yolo"
    assert json.loads(permitted) == {"outcome": {"outcome": "selected", "optionId": "now"}}
    assert unknown == "-32601"
    assert flood == "é" * 6_000_000 + "!"
    assert "Loading..." in log_of(result)


BROKEN = {
    "sessionUpdate": "session_info_update",
    "_meta": {"codex": {"threadStatus": {"type": "systemError"}}},
}


@pytest.mark.parametrize(
    ("steps", "outcome", "kind"),
    [
        ([["run", SOLVE], ["exit", 3]], "passed", "agent-crash"),
        ([["run", "true"], error(-32603)], "failed", "agent-crash"),
        ([["run", "true"], ["answer", {"result": None}]], "failed", "agent-crash"),
        ([stop("refusal")], "failed", "agent-refusal"),
        ([["run", SOLVE], stop("max_turn_requests")], "passed", "agent-cap"),
        ([["say", "Cannot start."], ["exit", 3]], "errored", "agent-install"),
        ([["run", "true"], error(-32000)], "errored", "provider"),
        ([["update", BROKEN], ["say", "Over the retry limit."]], "errored", "provider"),
        ([], "errored", "empty-turn"),
    ],
)
async def test_whose_fault_an_end_is(play, steps, outcome, kind):
    assert ended(await play(steps)) == (outcome, kind)


@pytest.mark.parametrize(
    ("reply", "steps", "outcome"),
    [
        ({"status": 429}, [["model"], ["say", "All done."]], "errored"),
        ({"text": "Hello."}, [["model"]], "failed"),
        ({"text": "Hello."}, [["model"], error(-32000)], "failed"),
    ],
)
async def test_behind_the_proxy_only_the_proxy_blames_the_provider(play, reply, steps, outcome):
    result = await play(steps, script=[{"replies": [reply]}], model="m", model_retry_sec=0.2)
    assert result.outcome == outcome


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"initialize": {"result": {"protocolVersion": 9}}}, "version 9"),
        ({"session/new": {"error": {"code": -32000, "message": "Sign in."}}}, "Sign in."),
        ({"session/set_mode": {"error": {"code": -32602, "message": "Not as root."}}}, "Not as root."),
    ],
)
async def test_a_failed_handshake_is_not_graded(play, answers, words):
    result = await play([["run", SOLVE]], answers=answers)
    assert ended(result) == ("errored", "agent-install")
    assert words in result.error


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("no-such-agent", "needs no-such-agent"),
        ("ls /missing", "No such file"),
        ("sleep 99", "did not answer"),
    ],
)
async def test_a_command_that_is_no_agent_is_not_graded(roll, make_task, command, words, monkeypatch):
    if "sleep" in command:
        monkeypatch.setattr(base, "START_LIMIT_SEC", 0.1)
    result = await roll(make_task(), f"acp:{command}")
    assert ended(result) == ("errored", "agent-install")
    assert words in result.error


async def test_a_transport_that_the_agent_lacks_is_refused_by_name(play):
    result = await play([], toml='[[environment.mcp_servers]]\nname = "old"\nurl = "http://old/sse"\n')
    assert ended(result) == ("errored", "unsupported")
    assert "'old' needs `sse`" in result.error


async def test_an_interrupt_records_what_the_agent_still_says_and_spends(play, time_runs_out, monkeypatch):
    monkeypatch.setattr(base, "DRAIN_SEC", 120)
    steps = [["run", f"{SOLVE}; touch done"], ["listen"], ["model"], ["say", "Stopping."], stop("cancelled")]
    result = await play(steps, script=[], model="m", **time_runs_out("/app/done"))
    assert (*ended(result), texts(result, "message")) == ("passed", "agent-timeout", ["Stopping."])
    assert (result.usage.calls, result.usage.output_tokens) == (1, 20)


async def test_an_agent_that_ignores_the_interrupt_is_killed(play, time_runs_out, monkeypatch):
    monkeypatch.setattr(base, "DRAIN_SEC", 0.1)
    # The answer to its question shows that its words have arrived.
    steps = [["say", "Working."], ["ask", "unknown", {}], ["start", "touch began"], ["sleep", 600]]
    test = "! grep -qs 'pupp[e]t' /proc/[0-9]*/cmdline; echo $((1 - $?)) > /logs/verifier/reward.txt"
    result = await play(steps, test=test, **time_runs_out("/app/began"))
    assert ended(result) == ("passed", "agent-timeout")
    assert texts(result, "message")[0].startswith("Working.")


async def test_a_service_under_an_idle_agent_outlives_it(play):
    test = """commands=$(cat /proc/[0-9]*/cmdline | tr '\\0' ' ')
    [[ $commands == *'sleep 601'* && $commands != *puppet* ]]; echo $((1 - $?)) > /logs/verifier/reward.txt"""
    result = await play([["start", "sleep 601"], ["say", "It is up."]], test=test)
    assert (*ended(result), result.agent_exit_code) == ("passed", None, None)


async def test_the_worked_acp_agent_brings_its_own_python(roll, make_task):
    task = make_task(toml=OFFLINE + '[environment.env]\nPYTHONHOME = "/nowhere"\n')
    check = "! command -v python || exit 1\n[ $PYTHONHOME$PYTHONPATH = /nowhere ]"
    script = [{"match": "hello", "replies": ["```sh\nexit 4\n```", f"```bash\n{check}\n{SOLVE}\n```"]}]
    agent = ROOT / "agents/acp_planner/agent.toml"
    result = await roll(
        task, agent, script=script, model="any", sandbox_user="worker", agent_options={"attempts": "2"}
    )
    assert (*ended(result), result.agent) == ("passed", None, "acp_planner")
    assert [event.is_error for event in result.trajectory if event.type == "tool_result"] == [True, False]


def gathered(*reports):
    events = []
    updates = UpdateCollector(lambda kind, time=None, **fields: events.append((kind, fields)))
    for report in reports:
        updates.add({"sessionUpdate": "tool_call_update", "toolCallId": "c", **report})
    updates.finish()
    return events


@pytest.mark.parametrize(
    "reports",
    [
        [
            {"sessionUpdate": "tool_call", "status": "pending", "kind": "execute", "rawInput": {"cwd": "/"}},
            {
                "rawInput": {"command": "id"},
                "content": [{"type": "content", "content": {"text": "A description."}}],
            },
            {"status": "completed", "rawOutput": "0\n", "content": [{"content": {"text": "```\n0\n```"}}]},
            {"status": "completed"},
        ],
        [
            {
                "sessionUpdate": "tool_call",
                "status": "in_progress",
                "kind": "execute",
                "rawInput": {"command": "id"},
            },
            {"_meta": {"terminal_output": {"data": "0"}}, "content": [{"type": "terminal"}]},
            {"status": "completed", "_meta": {"terminal_output_delta": {"data": "\n"}}},
        ],
    ],
)
def test_partial_tool_reports_become_one_call_and_one_result(reports):
    assert gathered(*reports) == [
        ("tool_call", {"call_id": "c", "name": "execute", "arguments": {"command": "id"}}),
        ("tool_result", {"call_id": "c", "text": "0\n", "is_error": False}),
    ]


def test_a_call_that_never_finished_is_still_recorded():
    assert gathered({"title": "sleep 9"}) == [
        ("tool_call", {"call_id": "c", "name": "tool", "arguments": {"input": "sleep 9"}})
    ]
