"""An ACP agent whose prompt is a JSON list of steps, so that a test can make it behave as real ones do."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request

received = []


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False), flush=True)


def receive():
    received.append(json.loads(sys.stdin.readline()))
    return received[-1]


def update(**fields):
    send(method="session/update", params={"sessionId": "s", "update": fields})


def say(text):
    update(sessionUpdate="agent_message_chunk", content={"type": "text", "text": text})


def run(command):
    update(sessionUpdate="tool_call", toolCallId=command, status="in_progress", rawInput={"command": command})
    subprocess.run(command, shell=True, stdin=subprocess.DEVNULL)
    update(sessionUpdate="tool_call_update", toolCallId=command, status="completed")


def start_and_read(command):
    output = subprocess.Popen(command.split(), stdout=subprocess.PIPE).stdout
    threading.Thread(target=output.read, daemon=True).start()


def ask(method, params):
    send(id="question", method=method, params=params)
    answer = receive()
    say(json.dumps(answer.get("result") or answer["error"]["code"]))


def call_model():
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi."}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    with contextlib.suppress(OSError):
        urllib.request.urlopen(
            urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
        )


STEPS = {
    "say": say,
    "flood": lambda count: say("é" * count),
    "update": lambda fields: update(**fields),
    "print": lambda text: print(text, flush=True),
    "run": run,
    "start": lambda command: subprocess.Popen(command.split()),
    "start_and_read": start_and_read,
    "ask": ask,
    "model": call_model,
    "recite": lambda: say(json.dumps(received[:-1])),
    "repeat": lambda: say(received[-1]["params"]["prompt"][0]["text"]),
    "listen": receive,
    "sleep": time.sleep,
    "exit": sys.exit,
}
ANSWERS = {
    "initialize": {
        "result": {"protocolVersion": 1, "agentCapabilities": {"mcpCapabilities": {"http": True}}}
    },
    "session/new": {
        "result": {"sessionId": "s", "modes": {"availableModes": [{"id": "ask"}, {"id": "yolo"}]}}
    },
    **json.loads(os.environ.get("PUPPET_ANSWERS", "{}")),
}

while True:
    request = receive()
    answer = ANSWERS.get(request["method"], {"result": {}})
    if request["method"] == "session/prompt":
        answer = {"result": {"stopReason": "end_turn"}}
        text = request["params"]["prompt"][0]["text"]
        for step, *arguments in json.loads(text[text.index("[") :]):
            if step == "answer":
                answer = arguments[0]
            else:
                STEPS[step](*arguments)
    if "id" in request:
        send(id=request["id"], **answer)
