"""The actions of an agent that reports no tool calls, from what its model told it to do."""

import heapq
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pytest_benchflow.core import layout
from pytest_benchflow.core.call_log import logged_lines
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.review.rules.transcript import Action, read_events

#: How many of the largest calls are searched for one of the agent's own. The others may be a judge's.
_CANDIDATES = 8


def logged_actions(result: RolloutResult) -> list[Action]:
    """The tool calls and commands in the agent's longest conversation with its model, if it had one."""
    if result.usage is None:
        return []
    events = [event for message in _longest_conversation(result) for event in _events_of(message)]
    # A command in the last reply is taken to have been run, although no output follows it.
    actions = read_events([*events, Event(type="thought")]).actions
    for passage in (each for action in actions for each in (action.call, action.output) if each):
        passage.step, passage.file = None, layout.MODEL_CALLS
    return actions


def _longest_conversation(result: RolloutResult) -> list[dict[str, Any]]:
    from pytest_benchflow.core.model_call import ModelCall
    from pytest_benchflow.models.proxy.calls import as_chat

    for line in heapq.nlargest(_CANDIDATES, logged_lines(result.rollout_dir), key=len):
        with suppress(ValueError, BenchError):  # A crash cut it short, or it cannot be translated.
            call = ModelCall.model_validate_json(line)
            if call.purpose == "agent" and (chat := as_chat(call)):
                return [*chat.messages, {**(chat.reply or {}), "role": "assistant"}]
    return []


def _events_of(message: dict[str, Any]) -> Iterator[Event]:
    """The events in a message of Chat Completions."""
    text = message.get("content") or ""
    if isinstance(text, list):
        text = "\n".join(str(part.get("text", "")) for part in text if isinstance(part, dict))
    if message.get("role") == "tool":
        yield Event(type="tool_result", text=text, call_id=message.get("tool_call_id"))
    elif text:
        yield Event(type="message" if message.get("role") == "assistant" else "prompt", text=text)
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        arguments = {"input": function.get("arguments")}
        with suppress(ValueError, TypeError):
            arguments = {**json.loads(arguments["input"] or "")}
        yield Event(type="tool_call", call_id=call.get("id"), name=function.get("name"), arguments=arguments)
