"""The `openenv` command, with OpenEnv's own client. `test_interop.py` runs this where that is installed."""

import asyncio
import re
import signal
import subprocess
import sys
import time
from contextlib import AsyncExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest
import websockets
from openenv.core import GenericEnvClient

from tests.support.manual import DOCS
from tests.support.tasks import write_task
from tests.trainers.support import BROKEN, SOLVE, Sleeper, stored_results

SESSIONS = 4


@contextmanager
def serving(folder):
    write_task(folder / "tasks/greet", instruction="Greet.")
    write_task(folder / "tasks/unbuilt", dockerfile="RUN exit 1")
    write_task(folder / "tasks/ungraded", test=BROKEN)
    example = DOCS.with_name("example_training") / "tasks/make-folder"
    command = [
        sys.executable,
        "-m",
        "pytest_benchflow",
        "openenv",
        "tasks",
        example,
        "--sandbox=local",
        "--port=0",
    ]
    command += [f"--max-sessions={SESSIONS}", "--job=served", "--command-timeout-sec=600"]
    errors = folder / "stderr"
    with (
        errors.open("w") as stderr,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
    ):
        try:
            url = next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            yield SimpleNamespace(url=url, process=process, job=folder / "jobs/served")
        finally:
            process.terminate()
    assert "Traceback" not in errors.read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served")) as served:
        yield served


def test_it_listens_on_loopback_and_describes_itself(server):
    assert server.url.startswith("http://127.0.0.1:")
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
        assert set(http.get("/schema").json()["action"]["properties"]) == {"command", "submit", "metadata"}
        listed = http.post("/benchflow/tasks", json={"split": "train"}).json()["tasks"]
        assert listed == [{"task": name} for name in ("greet", "unbuilt", "ungraded", "examples/make-folder")]
        assert http.get("/metadata").json()["name"] == "benchflow"


def test_sessions_run_at_once_each_in_its_own_sandbox(server):
    sleeper = Sleeper()

    async def play():
        async with AsyncExitStack() as stack:
            clients = [
                await stack.enter_async_context(GenericEnvClient(base_url=server.url))
                for _ in range(SESSIONS)
            ]
            firsts = await asyncio.gather(*(each.reset(task="greet", policy_step=3) for each in clients))
            assert {(each.observation["instruction"], each.reward) for each in firsts} == {("Greet.", None)}
            blocked = asyncio.create_task(clients[0].step({"command": f"{sleeper.command} & wait"}))
            while not sleeper.count():
                await asyncio.sleep(0.05)
            with pytest.raises((RuntimeError, websockets.ConnectionClosed)):
                async with GenericEnvClient(base_url=server.url) as one_too_many:
                    await one_too_many.reset(task="greet")
            await clients[1].step({"command": "cd /tmp"})
            assert (await clients[1].step({"command": f"pwd; {SOLVE}"})).observation["output"] == "/tmp\n"
            assert (await clients[1].state())["step_count"] == 2
            lasts = await asyncio.gather(*(each.step({"submit": True}) for each in clients[1:]))
            assert [(each.done, each.reward) for each in lasts] == [(True, 1), (True, 0), (True, 0)]
            assert not blocked.done()
            blocked.cancel()

    asyncio.run(play())
    stored = [each for each in stored_results(server.job) if each["policy_step"] == 3]
    assert sorted(each["reward"] for each in stored) == [0, 0, 1]


def test_a_fault_has_no_reward_and_a_mistake_is_an_error(server):
    with GenericEnvClient(base_url=server.url).sync() as client:
        unbuilt = client.reset(task="unbuilt")
        client.reset(task="ungraded")
        for last in (unbuilt, client.step({"command": SOLVE, "submit": True})):
            assert (last.done, last.reward) == (True, None)
            assert last.observation["fault"]
        with pytest.raises(RuntimeError, match="There is no task 'other'"):
            client.reset(task="other")
        with pytest.raises(RuntimeError, match="takes no 'task_id'"):
            client.reset(task_id="greet")


def test_the_client_of_the_docs_solves_its_task(server, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "trainers.md").read_text(), re.S)
    (code,) = [each for each in blocks if "GenericEnvClient" in each]
    exec(code.replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out.splitlines()[-1] == "1.0 None"


def test_a_client_that_leaves_takes_its_sandbox_along(server):
    sleeper = Sleeper()
    with GenericEnvClient(base_url=server.url).sync() as client:
        client.reset(task="greet")
        client.step({"command": f"{sleeper.command} &"})
        while not sleeper.count():
            time.sleep(0.05)
    while sleeper.count():
        time.sleep(0.05)


def test_work_is_graded_though_its_client_gave_up_waiting(server):
    with GenericEnvClient(base_url=server.url, message_timeout_s=5).sync() as client:
        client.reset(task="greet", policy_step="impatient")
        with pytest.raises(TimeoutError):
            client.step({"command": f"sleep 7; {SOLVE}", "submit": True})
    while not (stored := [each for each in stored_results(server.job) if each["policy_step"] == "impatient"]):
        time.sleep(0.05)
    assert stored[0]["reward"] == 1


def test_a_web_page_is_refused(server):
    async def connect():
        await websockets.connect(server.url.replace("http", "ws") + "/ws", origin="null", proxy=None)

    with pytest.raises(websockets.InvalidStatus, match="403"):
        asyncio.run(connect())
    assert httpx.post(f"{server.url}/reset", headers={"Origin": "null"}, trust_env=False).status_code == 403


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_server_removes_a_busy_sandbox(tmp_path, number):
    sleeper = Sleeper()

    async def play(server):
        async with GenericEnvClient(base_url=server.url) as client:
            await client.reset(task="greet")
            busy = asyncio.create_task(client.step({"command": sleeper.command}))
            while not sleeper.count():
                await asyncio.sleep(0.05)
            server.process.send_signal(number)
            with pytest.raises(websockets.ConnectionClosed):
                await busy

    with serving(tmp_path) as server:
        asyncio.run(play(server))
        assert server.process.wait() == 0
    assert sleeper.count() == 0
    assert stored_results(server.job) == []
