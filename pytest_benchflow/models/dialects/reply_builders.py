"""Building a reply from a stream's events, in each dialect and in the ways that its servers split one."""

from typing import Any

from pytest_benchflow.models.dialects.wire import Dialect, Json, objects, parse_object

#: Strings that arrive whole, and that some servers repeat in every piece. Other strings come in parts.
_WHOLE_FIELDS = frozenset({"id", "role", "type", "name", "format", "channel", "thought_signature"})
#: Lists of parts, and the types of part that go on in the next piece's first part.
_LISTS_OF_PARTS = ("content", "thinking", "reasoning_details")
_CONTINUED_PARTS = ("text", "thinking", "reasoning.text", "reasoning.summary")
#: Keys that describe a message or a part. A value under any other key is something that the model produced.
_LABELS = _WHOLE_FIELDS | {"index", "status", "thought", "closed", "phase"}
_CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


class ReplyBuilder:
    """A reply that is being built from events. Each dialect has a subclass."""

    def __init__(self) -> None:
        self.complete = False
        self.has_content = False
        self._reply: Json = {}
        #: The text that is still to be added to an object's field, by the object's `id` and the field's name.
        #: Adding each piece as it came would copy the whole text each time.
        self._pieces: dict[tuple[int, str], tuple[Json, list[str]]] = {}

    def add(self, event: Json) -> None:
        """Take an ordinary event."""
        raise NotImplementedError

    def add_done(self) -> None:
        """Take the `[DONE]` that some servers end a stream with."""

    def add_error(self, event: Json) -> None:
        """Take an event that reports an error, which may also say what the call has used."""

    def build(self) -> Json:
        """The reply so far."""
        for (_, key), (owner, pieces) in self._pieces.items():
            owner[key] += "".join(pieces)
        self._pieces.clear()
        return self._reply

    def _merge(self, whole: Json, piece: Json) -> None:
        """Add a piece to an object in place: objects are merged, and lists and most strings are extended."""
        for key, value in piece.items():
            known = whole.get(key)
            if not value:
                if known is None:
                    whole[key] = type(value)()
            elif type(value) is str and type(known) is str and key not in _WHOLE_FIELDS:
                if waiting := self._pieces.get((id(whole), key)):
                    waiting[1].append(value)
                else:
                    self._pieces[id(whole), key] = (whole, [value])
            elif key in _LISTS_OF_PARTS and list in (type(value), type(known)):
                self._merge_parts(whole, key, value)
            elif type(value) is dict:
                if type(known) is not dict:
                    known = self._replace(whole, key, {})
                self._merge(known, value)
            elif type(value) is list and type(known) is list:
                known += value
            else:
                self._replace(whole, key, value.copy() if type(value) is list else value)

    def _merge_parts(self, whole: Json, key: str, value: Any) -> None:
        """Extend a list of parts. Mistral sends one field as parts and as plain text in the same stream."""
        parts = whole.get(key)
        if type(parts) is not list:
            text = self._text_of(whole, key)
            parts = self._replace(whole, key, [{"type": "text", "text": text}] if text else [])
        for part in [{"type": "text", "text": value}] if type(value) is str else objects(value):
            if not parts or not _continues_part(parts[-1], part):
                parts.append({})
            self._merge(parts[-1], part)

    def _replace(self, owner: Json, key: str, value: Any) -> Any:
        """Give a field a new value, and return that."""
        self._pieces.pop((id(owner), key), None)
        owner[key] = value
        return value

    def _text_of(self, owner: Json, key: str) -> str:
        """The whole text so far of a field, which is empty if the field holds no text."""
        if waiting := self._pieces.pop((id(owner), key), None):
            owner[key] += "".join(waiting[1])
        text = owner.get(key)
        return text if type(text) is str else ""

    def _add_usage(self, key: str, usage: Json) -> None:
        """Take later counts, which are running totals. One that is left out or zero keeps its value."""
        known = self._reply.get(key) or {}
        self._reply[key] = merged = known | usage
        if not all(usage.values()):
            merged |= {name: count for name, count in known.items() if count and not merged[name]}


def _continues_part(previous: Json, part: Json) -> bool:
    return (
        part.get("type") in _CONTINUED_PARTS
        and (part["type"], part.get("index")) == (previous.get("type"), previous.get("index"))
        and not previous.get("signature")
    )


def _says_something(value: Any) -> bool:
    """Whether a message, a part or a list of them holds anything that the model produced."""
    if isinstance(value, dict):
        return any(_says_something(inner) for key, inner in value.items() if key not in _LABELS)
    if isinstance(value, list):
        return any(map(_says_something, value))
    return bool(value)


class AnthropicBuilder(ReplyBuilder):
    """A builder of a Messages reply."""

    def __init__(self) -> None:
        super().__init__()
        #: Each block by the index that the stream gives it, which not every server counts from 0.
        self._blocks: dict[Any, Json] = {}
        #: Each tool call's block and the pieces of its input's JSON, by the block's `id`.
        self._inputs: dict[int, tuple[Json, list[str]]] = {}

    def add(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            self._add_delta(event.get("index"), event["delta"])
        elif kind == "content_block_start":
            self._start_block(event.get("index"), event["content_block"])
        elif kind == "message_start":
            self._reply = {**event["message"], "content": []}
            self._blocks.clear()
            for index, block in enumerate(objects(event["message"].get("content"))):
                self._start_block(index, block)
        elif kind == "message_delta":
            delta = event.get("delta") or {}
            self._reply |= {key: value for key, value in delta.items() if value or not self._reply.get(key)}
            self._add_final_usage(event.get("usage") or {})
            # Some servers and gateways never send `message_stop`.
            self.complete = self.complete or bool(delta.get("stop_reason"))
        elif kind == "message_stop":
            self._reply.setdefault("content", [])
            self.complete = True

    def _start_block(self, index: Any, start: Json) -> Json:
        block = self._blocks[index] = {}
        self._merge(block, start)
        self._reply.setdefault("content", []).append(block)
        if start.get("name") or _says_something(start):
            self.has_content = True
        return block

    def _add_delta(self, index: Any, delta: Json) -> None:
        block = self._blocks.get(index)
        if block is None:
            blocks = self._reply.get("content")
            kind = "thinking" if "thinking" in delta else "text"
            block = blocks[-1] if blocks else self._start_block(index, {"type": kind})
        piece = delta.copy()
        piece.pop("type", None)
        if "partial_json" in piece:
            self._inputs.setdefault(id(block), (block, []))[1].append(str(piece["partial_json"] or ""))
        elif "citation" in piece:
            self._merge(block, {"citations": [piece["citation"]]})
        else:
            self._merge(block, piece)
        if not self.has_content:
            self.has_content = _says_something(piece)

    def _add_final_usage(self, usage: Json) -> None:
        """Take the counts in `message_delta`, without counting cached tokens twice.

        Moonshot and Qwen give the whole prompt as input at first, and split it only here, perhaps into
        nothing but cached tokens. A gateway may do the reverse.
        """
        known = self._reply.get("usage") or {}
        if any(usage.get(name) for name in _CACHE_COUNTS):
            split = [name for name in ("input_tokens", *_CACHE_COUNTS) if usage.get(name) is not None]
            self._reply["usage"] = known | {name: usage[name] for name in split}
        elif usage.get("input_tokens") == sum(
            known.get(name) or 0 for name in ("input_tokens", *_CACHE_COUNTS)
        ):
            usage = usage | {"input_tokens": known.get("input_tokens", 0)}
        self._add_usage("usage", usage)

    def build(self) -> Json:
        reply = super().build()
        for block, pieces in self._inputs.values():
            self._replace(block, "input", parse_object("".join(pieces)) or block.get("input") or {})
        return reply


class ChatBuilder(ReplyBuilder):
    """A builder of a Chat Completions reply."""

    def __init__(self) -> None:
        super().__init__()
        self._choices: dict[Any, Json] = {}
        #: The tool call that is being built at each choice's index and call's index.
        self._open_calls: dict[tuple[Any, Any], Json] = {}

    def add(self, event: Json) -> None:
        reply = self._reply
        for key, value in event.items():
            if not value:
                continue
            if key == "choices":
                for piece in value:
                    self._add_choice(piece)
            elif key == "usage":
                self._add_usage("usage", value)
            else:
                reply[key] = value
        if "x_groq" in event and (usage := (event["x_groq"] or {}).get("usage")):
            self._add_usage("usage", usage)

    def add_done(self) -> None:
        if self._choices:  # Some servers give no reason for ending.
            self.complete = True

    def add_error(self, event: Json) -> None:
        if isinstance(event.get("usage"), dict):
            self._add_usage("usage", event["usage"])

    def build(self) -> Json:
        reply = super().build()
        if reply or self._choices:
            reply |= {"object": "chat.completion", "choices": list(self._choices.values())}
        return reply

    def _add_choice(self, piece: Json) -> None:
        index = piece.get("index") or 0
        choice = self._choices.get(index)
        if choice is None:
            message = {"role": "assistant", "content": None}
            choice = self._choices[index] = {"index": index, "message": message, "finish_reason": None}
        for key, value in piece.items():
            if not value:
                if key not in choice and key != "delta":
                    choice[key] = type(value)()
            elif key == "delta":
                self._add_delta(choice, value)
            elif key in ("logprobs", "token_ids"):
                self._merge(choice, {key: value})
            elif key == "usage":  # Moonshot's is here.
                self._add_usage("usage", value)
            elif key not in ("message", "finish_reason"):
                choice[key] = value
        if (reason := piece.get("finish_reason")) and reason != "null":
            self._finish(choice, reason, piece.get("message"))

    def _finish(self, choice: Json, reason: Any, whole_message: Json | None) -> None:
        """End a choice. Its last piece may hold the whole message, which counts only if no delta came."""
        if whole_message and not self.has_content:
            self._add_delta(choice, whole_message)
        if reason != "stop" or not choice["finish_reason"]:  # Gateways add a `stop` after the real reason.
            choice["finish_reason"] = reason
        self.complete = self.complete or all(other["finish_reason"] for other in self._choices.values())

    def _add_delta(self, choice: Json, delta: Json) -> None:
        if not self.has_content:
            self.has_content = bool(delta.get("tool_calls") or delta.get("function_call")) or _says_something(
                delta
            )
        if "tool_calls" in delta:
            delta = delta.copy()
            for piece in objects(delta.pop("tool_calls")):
                self._add_call_piece(choice, piece)
        self._merge(choice["message"], delta)

    def _add_call_piece(self, choice: Json, piece: Json) -> None:
        """Add a piece to the tool call that it continues, or start a new call with it."""
        calls = choice["message"].setdefault("tool_calls", [])
        place = (choice["index"], piece.get("index"))
        call = self._open_calls.get(place)
        if piece.get("id") and (call is None or call.get("id") != piece["id"]):
            # Without indexes, only the id shows which of several open calls a piece belongs to.
            same_id = [other for other in calls if other.get("id") == piece["id"]]
            if same_id and not (piece.get("function") or {}).get("name"):
                call = same_id[-1]
        elif call is None and calls and piece.get("index") is None:
            call = calls[-1]
        if call is not None and self._repeats(call, piece):
            return
        if call is None or self._starts_another(call, piece):
            call = {}
            calls.append(call)
        self._open_calls[place] = call

        piece = {
            key: value
            for key, value in piece.items()
            if key != "index" and not (key == "id" and call.get("id"))
        }
        function, new = call.get("function") or {}, piece.get("function") or {}
        name, new_name = function.get("name"), new.get("name")
        if name and new_name and not new_name.startswith(name):  # A name may come in parts, or grow.
            piece["function"] = new | {"name": name + new_name}
        if _opens_object(new) and self._text_of(function, "arguments") == "{}":  # It only held the place.
            function["arguments"] = ""
        self._merge(call, piece)

    def _repeats(self, call: Json, piece: Json) -> bool:
        """Whether a piece is a whole call again, as some servers send once they have streamed it."""
        new = piece.get("function") or {}
        return bool(
            piece.get("id")
            and piece["id"] == call.get("id")
            and _opens_object(new)
            and new["arguments"] == self._text_of(call.get("function") or {}, "arguments")
            and parse_object(new["arguments"]) is not None
        )

    def _starts_another(self, call: Json, piece: Json) -> bool:
        """Whether a piece starts a new call in the place of an open one.

        Some servers give every call the index 0 or none, some give no ids, and some a new id to every piece.
        """
        function, new = call.get("function") or {}, piece.get("function") or {}
        if piece.get("id") and call.get("id") and piece["id"] != call["id"]:
            return bool(new.get("name")) or not new
        if not new.get("name") or not function.get("name"):
            return False
        if isinstance(function.get("arguments"), dict):
            return True
        unlabelled = piece.get("index") is None and not piece.get("id")
        may_start = _opens_object(new) or new["name"] != function["name"] or unlabelled
        if not may_start or not (arguments := self._text_of(function, "arguments")).rstrip().endswith("}"):
            return False
        only_held_place = arguments == "{}" and not unlabelled and new["name"] == function["name"]
        return not only_held_place and parse_object(arguments) is not None


def _opens_object(function: Json) -> bool:
    """Whether a piece of a tool call could hold the start of the call's arguments."""
    arguments = function.get("arguments")
    return type(arguments) is str and arguments.startswith("{")


class ResponsesBuilder(ReplyBuilder):
    """A builder of a Responses reply, whose items and whose last event repeat all that the deltas said."""

    #: The events that end a reply, and the status that each stands for if the reply names none.
    _STATUS_BY_LAST_EVENT = {
        "response.completed": "completed",
        "response.done": "completed",
        "response.incomplete": "incomplete",
        "response.cancelled": "cancelled",
    }

    def add(self, event: Json) -> None:
        kind = event.get("type")
        if "delta" in event:
            if event["delta"]:
                self.has_content = True
        elif kind == "response.output_item.added":
            # A message or a reasoning item is announced before the model has written any of it.
            if event["item"].get("type") not in ("message", "reasoning"):
                self.has_content = True
        elif kind == "response.output_item.done":
            self._reply.setdefault("output", []).append(event["item"])
            self.has_content = self.has_content or _says_something(event["item"])
        elif kind in self._STATUS_BY_LAST_EVENT:
            self._add_response(event["response"])
            self._reply["status"] = self._reply.get("status") or self._STATUS_BY_LAST_EVENT[kind]
            self.has_content = self.has_content or _says_something(self._reply["output"])
            self.complete = True

    def add_error(self, event: Json) -> None:
        if isinstance(event.get("response"), dict):
            self._add_response(event["response"])

    def _add_response(self, response: Json) -> None:
        # The endpoint for subscriptions leaves the items out of its last event.
        self._reply = response | {"output": objects(response.get("output")) or self._reply.get("output", [])}


class GeminiBuilder(ReplyBuilder):
    """A builder of a Gemini reply, each of whose events is a small reply."""

    def __init__(self) -> None:
        super().__init__()
        self._candidates: dict[Any, Json] = {}

    def add(self, event: Json) -> None:
        for key, value in event.items():
            if key == "candidates":
                for piece in value or ():
                    self._add_candidate(piece)
            elif key == "usageMetadata":
                self._add_usage(key, value or {})
            else:
                self._reply[key] = value
        if "promptFeedback" in event and (event["promptFeedback"] or {}).get("blockReason"):
            self.complete = True

    def _add_candidate(self, piece: Json) -> None:
        index = piece.get("index") or 0
        candidate = self._candidates.get(index)
        if candidate is None:
            candidate = self._candidates[index] = {"index": index, "content": {"role": "model", "parts": []}}
            self._reply["candidates"] = list(self._candidates.values())
        for key, value in piece.items():
            if key == "content":
                for part in (value or {}).get("parts") or ():
                    self._add_part(candidate["content"]["parts"], part)
            elif value or key not in candidate:
                candidate[key] = value
        if piece.get("finishReason") not in (None, "", "FINISH_REASON_UNSPECIFIED"):
            self.complete = True

    def _add_part(self, parts: list[Json], part: Json) -> None:
        """Add a part. Bare text goes on in the last part if that is the same, and so does bare reasoning."""
        if not self.has_content:
            self.has_content = "functionCall" in part or _says_something(part)
        last = parts[-1] if parts else {}
        is_bare = "text" in part and len(part) == len(last) == 1 + ("thought" in part)
        if is_bare and part.keys() == last.keys() and part.get("thought") == last.get("thought"):
            self._merge(last, {"text": part["text"]})
        else:
            parts.append(dict(part))


BUILDERS: dict[Dialect, type[ReplyBuilder]] = {
    "anthropic": AnthropicBuilder,
    "chat": ChatBuilder,
    "responses": ResponsesBuilder,
    "gemini": GeminiBuilder,
}
