"""A host agent that runs a model's shell commands until the model stops giving any."""

import json

import httpx2

from tests.support.models import BASH

AGENT = "python:tests.support.tool_loop:ToolLoop"


class ToolLoop:
    def __init__(self, system: str = "You have a shell."):
        self._messages = [{"role": "system", "content": system}]

    async def prompt(self, text, session):
        self._messages.append({"role": "user", "content": text})
        link = session.model
        headers = {"authorization": f"Bearer {link.token}"}
        async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False, verify=False) as http:
            while True:
                body = {"model": link.model, "messages": self._messages, "tools": [BASH]}
                reply = await http.post(f"{link.url}/v1/chat/completions", json=body)
                message = reply.raise_for_status().json()["choices"][0]["message"]
                self._messages.append(message)
                if not message.get("tool_calls"):
                    return message["content"]
                for call in message["tool_calls"]:
                    ran = await session.shell(json.loads(call["function"]["arguments"])["command"])
                    output = ran.stdout + ran.stderr
                    self._messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
