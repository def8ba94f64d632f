"""What agents leave running: servers that must reach the verifier, and commands that must be waited for."""

import json

import pytest

from pytest_benchflow.agents.drivers import claude_background
from pytest_benchflow.models.scripted import server, shells
from tests.support.agents import FAKES, SOLVE, ended, sent, shell, texts

MODELS = {"claude": "claude-sonnet-4-6", "codex": "gpt-5.5"}
#: It writes more for each client than a pipe holds, so it answers only while its output is being read.
SERVER = """import socket, sys
family, address = (socket.AF_UNIX, "/app/socket") if sys.argv[1:] else (socket.AF_INET, ("127.0.0.1", 8123))
server = socket.socket(family)
server.bind(address)
server.listen()
open("/app/up", "w").close()
while True:
    client, _ = server.accept()
    print("a client " * 20_000, flush=True)
    client.sendall(b"served")
    client.close()
"""
CLIENT = """import os, socket
for _ in range(10):
    local = os.path.exists("/app/socket")
    client = socket.socket(socket.AF_UNIX if local else socket.AF_INET)
    client.settimeout(30)
    client.connect("/app/socket" if local else ("127.0.0.1", 8123))
    assert client.recv(6) == b"served"
"""
SERVE = "python3 /opt/server.py"
WAIT = "until [ -e /app/up ]; do sleep 0.05; done"
HANG = "touch /app/began; sleep 602; touch /app/late"
TEST = """commands=$(cat /proc/[0-9]*/cmdline | tr '\\0' ' ')
python3 /opt/client.py && [[ $commands != *'sleep 602 '* && ! -e late ]]
echo $((1 - $?)) > /logs/verifier/reward.txt"""


@pytest.fixture
def server_task(python_task):
    """A task that passes if the server answers and the command `HANG` is not running."""
    files = {"environment/server.py": SERVER, "environment/client.py": CLIENT}
    files["environment/puppet.py"] = (FAKES / "puppet.py").read_text()
    return lambda **parts: python_task("COPY *.py /opt/", files=files, test=TEST, **parts)


def in_background(command):
    return {"tool": "Bash", "arguments": {"command": command, "run_in_background": True}}


def in_session(command, **more):
    return {"tool": "exec_command", "arguments": {"cmd": command, "yield_time_ms": 250, **more}}


@pytest.mark.parametrize(
    "start",
    [in_session(SERVE), in_session(SERVE, tty=True), in_session(f"exec {SERVE} </dev/null >log 2>&1")],
    ids=["pipe", "terminal", "file"],
)
async def test_a_server_in_a_session_of_codex_reaches_the_verifier(roll, server_task, start):
    script = [{"replies": [start, {"shell": WAIT}, "It is up."]}]
    assert ended(await roll(server_task(), "codex", script=script, model="gpt-5.5")) == ("passed", None)


@pytest.mark.parametrize(
    ("agent", "start"),
    [
        ("claude", in_background(f"{SERVE} & sleep 600; touch late")),
        ("codex", in_session(f"{SERVE} unix | tee log")),
    ],
    ids=["claude", "codex"],
)
async def test_a_time_limit_stops_the_command_and_keeps_the_server(
    roll, server_task, time_runs_out, agent, start
):
    script = [{"replies": [start, {"shell": WAIT}, {"shell": HANG}, {"delay": 60}]}]
    limit = time_runs_out("/app/began")
    result = await roll(server_task(), agent, script=script, model=MODELS[agent], **limit)
    assert ended(result) == ("passed", "agent-timeout")


async def test_a_scripts_server_outlives_its_time_limit(roll, server_task, write, time_runs_out):
    script = write("agent.sh", f"#!/bin/bash\n({SERVE} | cat >/dev/null & {WAIT}; {HANG})\n")
    result = await roll(server_task(), f"script:{script}", **time_runs_out("/app/began"))
    assert ended(result) == ("passed", "agent-timeout")


async def test_an_acp_agent_stays_to_read_its_servers_output(roll, server_task, backend):
    prompt = json.dumps([["start_and_read", SERVE], ["run", WAIT]])
    result = await roll(server_task(), "acp:python3 /opt/puppet.py", prompts=[prompt], sandbox=backend)
    assert ended(result) == ("passed", None)


@pytest.mark.interop
@pytest.mark.parametrize(("agent", "start"), [("vibe", f"{SERVE} >log 2>&1 &"), ("openhands", f"{SERVE} &")])
async def test_a_real_acp_agents_server_reaches_the_verifier(roll, server_task, agent, start):
    assert ended(await roll(server_task(), agent, script=shell(start, WAIT), model="any")) == ("passed", None)


async def test_hardening_stops_an_agent_that_stayed_for_an_unwanted_server(roll, server_task):
    task = server_task(toml="[metadata]\nx-keep-services = []\n")
    prompt = json.dumps([["start_and_read", SERVE], ["run", WAIT]])
    result = await roll(task, "acp:python3 /opt/puppet.py", prompts=[prompt])
    assert ended(result) == ("failed", None)
    stopped = {finding.subject for finding in result.findings if finding.action == "stopped"}
    assert stopped == {"python3 /opt/puppet.py", f"{SERVE} (port 8123)"}


async def test_claude_waits_for_a_build_and_not_for_a_server(roll, server_task, monkeypatch):
    monkeypatch.setattr(claude_background, "SERVER_QUIET_SEC", 1)
    # The build outlasts the time in which a server alone would be recognised.
    replies = [in_background(SERVE), in_background(f"{WAIT}; sleep 3; echo built"), "Waiting."]
    script = [{"match": "Write the word", "replies": replies}]
    result = await roll(server_task(), "claude", script=script, model=MODELS["claude"])
    assert ended(result) == ("passed", None)
    assert texts(result, "message") == ["Waiting.", "Done."]
    assert "completed (exit code 0)" in sent(roll.requests[-1])


async def test_claudes_daemon_is_waited_for_until_the_limit_and_then_kept(
    roll, make_task, time_runs_out, tmp_path
):
    def has_answered():
        logs = tmp_path.glob("jobs/*/*/agent/*.jsonl")
        return any('"state":"idle"' in log.read_text() for log in logs)

    test = """rm -f alive; for _ in $(seq 100); do [ -e alive ] || sleep 0.1; done
    [[ -e alive && -e hello.txt ]]; echo $((1 - $?)) > /logs/verifier/reward.txt"""
    script = [
        {"match": "First", "replies": [in_background("while sleep 0.1; do touch alive; done"), "It is up."]},
        {"match": "Second", "replies": [{"shell": SOLVE}]},
    ]
    settings = {"model": MODELS["claude"], "prompts": ["First", "Second"], **time_runs_out(has_answered)}
    result = await roll(make_task(test=test), "claude", script=script, **settings)
    assert ended(result) == ("passed", "agent-timeout")
    assert any("still waiting for work in the background: while sleep" in note for note in result.notes)


async def test_a_subagent_of_codex_starts_nothing_after_the_limit(
    roll, server_task, time_runs_out, monkeypatch
):
    def in_turn(*commands, wait_ms=30_000):
        """One script of Codex's, in which each command starts as soon as the one before it has ended."""
        calls = [json.dumps({"cmd": command, "yield_time_ms": wait_ms}) for command in commands]
        return {"shell": "".join(f"await tools.exec_command({call});" for call in calls)}

    monkeypatch.setattr(server, "shell_call", lambda request, code: shells.tool_call(request, "exec", code))
    spawn = {"task_name": "helper", "message": "Help out", "fork_turns": "none"}
    main = [
        in_turn(SERVE, wait_ms=250),
        {"tool": "spawn_agent", "arguments": spawn},
        in_turn(f"{WAIT}; until [ -e helping ]; do sleep 0.05; done; {HANG}"),
    ]
    helper = [in_turn("touch helping; sleep 602", "touch late")]
    script = [{"match": "Write the word", "replies": main}, {"replies": helper}]
    result = await roll(server_task(), "codex", script=script, **time_runs_out("/app/began"))
    assert ended(result) == ("passed", "agent-timeout")
    (log,) = result.rollout_dir.glob("agent/*.jsonl")
    ends = [line for line in log.read_text().splitlines() if '"turn/completed"' in line]
    assert [json.loads(line)["params"]["turn"]["status"] for line in ends] == ["interrupted"] * 2
