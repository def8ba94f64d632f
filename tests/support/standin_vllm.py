"""A stand-in for vLLM's chat server, which keeps the token ids that it saw and sampled.

It follows the serving code of vLLM 0.36 and SGLang 1.0: a chat template in the style of Qwen's turns the
messages into text, a tokenizer turns that into ids, and a parser finds tool calls in the sampled text. Like a
real model, it can sample a text in other tokens than the tokenizer would choose. `flavour` sets its habits:

- `vllm`: `prompt_token_ids` at the top of a reply or of its first chunk, and `token_ids` in each choice.
- `vllm-0.11`: the same, but a stream leaves out the tokens that the tool parser held back.
- `sglang`: both in the choice, as `prompt_token_ids` and `response_token_ids`, and never in a stream. It
  refuses a conversation with a tool call whose arguments are not JSON.
- `plain`: it ignores `return_token_ids`, as most other servers do.
"""

import json
import random
import re
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass

from pytest_benchflow.models.dialects.wire import parse_object
from tests.support.models import endpoint, send_events

END = "<|im_end|>"
PIECE = re.compile(r"<\|im_\w+\|>|</?tool_call>|</?think>| ?\w+|.", re.S)
TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)


class Misspelt(str):
    """A reply that is sampled letter by letter, and so in other tokens than its text would be given."""


@dataclass
class Sample:
    """What the server saw and sampled in one call."""

    prompt: list[int]
    sampled: list[int]
    logprobs: list[float]


def tool_call(name, **arguments):
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"


def text_of(content):
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content or ())


def has_readable_calls(message):
    return all(
        parse_object(call["function"]["arguments"]) is not None for call in message.get("tool_calls") or ()
    )


def render(messages, tools):
    """The prompt's text. Reasoning is shown only for the replies since the last user's message."""
    turns = [("system", "# Tools\n" + "\n".join(map(json.dumps, tools)))] if tools else []
    last_user = max(index for index, message in enumerate(messages) if message["role"] == "user")
    for index, message in enumerate(messages):
        parts = [text_of(message.get("content"))]
        for call in message.get("tool_calls") or ():
            parts.append(tool_call(call["function"]["name"], **json.loads(call["function"]["arguments"])))
        text = "\n".join(filter(None, parts))
        if index > last_user and (thought := message.get("reasoning") or message.get("reasoning_content")):
            text = f"<think>{thought}</think>{text}"
        turns.append((message["role"], text))
    return "".join(f"<|im_start|>{role}\n{text}{END}\n" for role, text in turns) + "<|im_start|>assistant\n"


def parse(text):
    """The assistant's message in a sampled text."""
    message = {"role": "assistant"}
    if thought := re.match(r"<think>(.*?)</think>", text, re.S):
        message["reasoning"], text = thought[1], text[thought.end() :]
    message["content"] = text.partition("<tool_call>")[0].removesuffix("\n") or None
    message["tool_calls"] = [
        {
            "id": f"chatcmpl-tool-{uuid.uuid4().hex[:16]}",
            "type": "function",
            "function": {
                "name": call["name"],
                "arguments": json.dumps(call["arguments"], ensure_ascii=False),
            },
        }
        for call in map(json.loads, TOOL_CALL.findall(text))
    ]
    return message


class StandInVllm:
    """`policy(body)` gives the text to sample, or an HTTP status to fail with."""

    def __init__(self, policy, flavour):
        self.samples = []
        self.url = None
        self._policy, self._flavour = policy, flavour
        self._ids = {}
        self._random = random.Random(0)

    def encode(self, pieces):
        return [self._ids.setdefault(piece, len(self._ids)) for piece in pieces]

    def decode(self, ids):
        pieces = list(self._ids)
        return "".join(pieces[number] for number in ids)

    async def answer(self, exchange, body):
        if not exchange.target.endswith("/chat/completions"):
            return await self._refuse(exchange, 404, "Not Found")
        if body.get("stream_options") and not body.get("stream"):
            return await self._refuse(exchange, 400, "stream_options needs a stream.")
        if self._flavour == "sglang" and body.get("stream") and body.get("return_token_ids"):
            return await self._refuse(exchange, 400, "return_token_ids cannot be streamed.")
        if self._flavour == "sglang" and not all(map(has_readable_calls, body["messages"])):
            return await self._refuse(
                exchange, 400, "Assistant tool call function.arguments must be valid JSON."
            )
        text = self._policy(body)
        if isinstance(text, int):
            return await self._refuse(exchange, text, "The engine is not ready.")

        pieces = [*(text if isinstance(text, Misspelt) else PIECE.findall(text)), END]
        prompt = self.encode(PIECE.findall(render(body["messages"], body.get("tools"))))
        sample = Sample(prompt, self.encode(pieces), [-self._random.random() for _ in pieces])
        self.samples.append(sample)
        reply = self._reply(body, parse(text), pieces, sample)
        if body.get("stream"):
            return await send_events(exchange, self._chunks(reply))
        return await exchange.reply(200, reply)

    def _reply(self, body, message, pieces, sample):
        reason = "tool_calls" if message["tool_calls"] else "stop"
        choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
        usage = {"prompt_tokens": len(sample.prompt), "completion_tokens": len(sample.sampled)}
        reply = {"id": "chatcmpl-1", "object": "chat.completion", "model": body["model"], "usage": usage}
        is_hidden = body.get("include_reasoning") is False
        if body.get("logprobs") and not is_hidden:
            each = zip(pieces, sample.logprobs, strict=True)
            choice["logprobs"] = {"content": [{"token": piece, "logprob": value} for piece, value in each]}
        if body.get("return_token_ids") and self._flavour == "sglang":
            choice |= {"prompt_token_ids": sample.prompt, "response_token_ids": sample.sampled}
        elif body.get("return_token_ids") and self._flavour != "plain":
            reply["prompt_token_ids"] = sample.prompt
            choice["token_ids"] = None if is_hidden else sample.sampled
        return reply | {"choices": [choice]}

    def _chunks(self, reply):
        """The role with the prompt's ids, a chunk for each token, the tool calls, and the usage."""
        (choice,) = reply["choices"]
        message = choice["message"]

        def chunk(delta, **fields):
            return {
                "id": reply["id"],
                "choices": [{"index": 0, "delta": delta, "finish_reason": None} | fields],
            }

        yield chunk({"role": "assistant", "content": ""}) | {
            "prompt_token_ids": reply.get("prompt_token_ids")
        }
        yield chunk({"content": message["content"], "reasoning": message.get("reasoning")})
        for index, token in enumerate(choice.get("token_ids") or ()):
            if not (self._flavour == "vllm-0.11" and "tool_call>" in self.decode([token])):
                logprobs = choice["logprobs"] and {"content": [choice["logprobs"]["content"][index]]}
                yield chunk({}, token_ids=[token], logprobs=logprobs)
        calls = [call | {"index": index} for index, call in enumerate(message["tool_calls"])]
        yield chunk({"tool_calls": calls}, finish_reason=choice["finish_reason"])
        yield {"id": reply["id"], "choices": [], "usage": reply["usage"]}
        yield "[DONE]"

    @staticmethod
    async def _refuse(exchange, status, message):
        await exchange.reply(status, {"error": {"message": message, "type": "Error", "code": status}})


@asynccontextmanager
async def standin_vllm(policy, flavour="vllm"):
    server = StandInVllm(policy, flavour)
    async with endpoint(server.answer) as (url, _):
        server.url = f"{url}/v1"
        yield server


def in_turn(*replies):
    """A policy that gives the reply whose number is that of the replies in the conversation so far."""
    return lambda body: replies[sum(message["role"] == "assistant" for message in body["messages"])]


def calls_in(sequences):
    """The samples that some sequences hold: one for each run of 1s in a mask, after all that precedes it."""
    samples = []
    for sequence in sequences:
        mask = "".join(map(str, sequence.loss_mask))
        assert len(sequence.token_ids) == len(mask) == len(sequence.logprobs)
        runs = [run.span() for run in re.finditer("1+", mask)]
        for number, (start, end) in zip(sequence.calls, runs, strict=True):
            sample = Sample(
                sequence.token_ids[:start], sequence.token_ids[start:end], sequence.logprobs[start:end]
            )
            samples.append((number, sample))
    return [sample for _, sample in sorted(samples, key=lambda pair: pair[0])]
