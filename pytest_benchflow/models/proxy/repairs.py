"""Changing a request so that its endpoint accepts it, and learning from the endpoint's errors how.

`request_facts.toml` says which repair each provider needs and which error calls for it. A request that needs
none stays as it is, and no repair touches a field that the user set.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.models.dialects import chat_reasoning, fields, message_edits, tool_schemas
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.fields import FieldPlace
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, Purpose
from pytest_benchflow.models.providers.endpoints import Endpoint
from pytest_benchflow.models.providers.table import load_table
from pytest_benchflow.models.proxy.output_limit import LIMIT_FIELDS, OutputLimit
from pytest_benchflow.models.proxy.request_facts import RepairFact, request_facts
from pytest_benchflow.models.proxy.upstream_request import beta_flags, merged_fields, with_settings

#: The repairs in `request_facts.toml` that need nothing but the request.
_EDITS: dict[str, Callable[[ModelRequest], Json]] = {
    "alternate-roles": message_edits.alternate_roles,
    "assistant-after-tool": message_edits.assistant_after_tool,
    "blank-reasoning": chat_reasoning.blank_reasoning,
    "cache-marks": message_edits.cache_marks,
    "developer-as-system": message_edits.developer_as_system,
    "high-effort": fields.high_effort,
    "named-results": message_edits.named_results,
    "no-empty-tools": fields.no_empty_tools,
    "no-empty-messages": message_edits.no_empty_messages,
    "no-pictures": message_edits.no_pictures,
    "no-system-message": message_edits.no_system_message,
    "object-arguments": message_edits.object_arguments,
    "one-system-message": message_edits.one_system_message,
    "pictures-after-results": message_edits.pictures_after_results,
    "placeholder-signatures": chat_reasoning.placeholder_signatures,
    "plain-schemas": tool_schemas.plain_schemas,
    "short-call-ids": message_edits.short_call_ids,
    "string-content": message_edits.string_content,
    "thinking-budget": fields.thinking_budget,
    "tool-references-as-text": message_edits.tool_references_as_text,
}
#: A chat template's complaint comes as a 500, and a picture or an API that a model lacks as a 404.
_REPAIRABLE = ("request", "overflow", "unavailable", "not-found")


def with_edits(request: ModelRequest, names: Iterable[str]) -> ModelRequest:
    """A request with the repairs that `RequestRepairs.edits_for` named. Unknown ones are left out."""
    for name in names:
        if name in _EDITS:
            request = replace(request, body=_EDITS[name](request))
    return request


@dataclass
class _Needs:
    """What the requests for one model, in one dialect, are known to need."""

    repairs: set[RepairFact]
    #: Each field that is left out, with the error that named it. That is None where we knew in advance.
    dropped: dict[FieldPlace, str | None]
    #: Fields that were left out to no avail, each with the error that came all the same.
    not_the_cause: set[tuple[FieldPlace, str]] = field(default_factory=set)
    output_limit: OutputLimit = field(default_factory=OutputLimit)


class RequestRepairs:
    """The changes that one route's requests need before its endpoint accepts them."""

    def __init__(self, endpoint: Endpoint, config: RunSettings, purpose: Purpose = "agent") -> None:
        #: A sentence for each change that was made without an error calling for it.
        self.notes: list[str] = []
        self._endpoint = endpoint
        self._provider = _provider_of(endpoint)
        # The user's settings are for the agents, and not for judges or simulated users.
        self._settings = config if purpose == "agent" else None
        self._needs: dict[tuple[str, Dialect], _Needs] = {}
        self._reasoning = chat_reasoning.ChatReasoning()
        #: It turned out that there is no Responses API to move to.
        self._lacks_responses = "responses" not in endpoint.apis
        #: The beta flags that the endpoint refused, and the ones that were sent last.
        self._refused_flags: set[str] = set()
        self._sent_flags: list[str] = []

    def required_dialect(self, model: str) -> Dialect | None:
        """The dialect that alone serves `model`, where that is known and the endpoint has it."""
        is_needed = any(fact.repair == "use-responses" for fact in self._needs_of(model, "chat").repairs)
        return "responses" if is_needed and not self._lacks_responses else None

    def apply(self, request: ModelRequest, *, translated: bool) -> ModelRequest:
        """The request as it should be sent, before the user's settings go over it. It is not edited.

        Values that need no change are the same objects as in `request`, which is how the proxy tells cheaply
        that it can send the caller's own bytes.
        """
        if self._caller_knows_endpoint(request, translated):
            return request
        needs = self._needs_of(request.model, request.dialect)
        if request.dialect == "chat" and request.stream:
            # Without this, a stream does not say what it used.
            request = replace(
                request, body=merged_fields(request.body, {"stream_options": {"include_usage": True}})
            )
        if request.dialect == "chat" and not translated:
            signed = self._reasoning.return_signatures(request)
            request = self._changed(request, signed, "gives the model's thought signatures back to it")
        for fact in request_facts().repairs if needs.repairs else ():
            if fact in needs.repairs:
                is_known = fact.is_known_for(self._provider, request.model)
                request = self._changed(
                    request, self._repaired(request, fact), fact.note if is_known else None
                )
        for place, error in needs.dropped.items():
            if not self._is_users(request, place.name):
                body = fields.without_field(request.body, place)
                request = self._changed(request, body, None if error else f"leaves out the field {place}")
        return self._changed(request, needs.output_limit.apply(request), None)

    def edits_for(self, request: ModelRequest, *, translated: bool) -> list[str]:
        """The names of the repairs that `apply` makes from the request alone, which `with_edits` repeats."""
        needed = self._needs_of(request.model, request.dialect).repairs
        if not needed or self._caller_knows_endpoint(request, translated):
            return []
        return [fact.repair for fact in request_facts().repairs if fact in needed and fact.repair in _EDITS]

    def headers(self, request: ModelRequest, forwarded: Mapping[str, str]) -> dict[str, str]:
        """The caller's forwarded headers, without the beta flags that the endpoint refuses."""
        headers = dict(forwarded)
        flags = beta_flags(headers)
        facts = request_facts().beta_flags
        kept = [flag for flag in flags if flag not in self._refused_flags]
        if (cloud := self._endpoint.settings.cloud) in facts.taken and request.dialect == "anthropic":
            kept = facts.taken_by(str(cloud), kept)
            if left_out := [flag for flag in flags if flag not in kept]:
                self._note(f"leaves out the beta flags {', '.join(left_out)}")
        self._sent_flags = kept
        if kept != flags:
            del headers["anthropic-beta"]
            headers |= {"anthropic-beta": ",".join(kept)} if kept else {}
        return headers

    def learn(self, sent: ModelRequest, failure: Failure, *, translated: bool) -> str | None:
        """Find a change that may cure `failure`, which `apply` makes from now on.

        Returns a note for the result if there is one, and the call is then prepared and sent again at once.
        The proxy stops when that gives the same request as before.
        """
        if failure.kind not in _REPAIRABLE or self._caller_knows_endpoint(sent, translated):
            return None
        needs = self._needs_of(sent.model, sent.dialect)
        error = failure.message
        if failure.kind == "not-found" and sent.dialect == "responses" and self._moved_on_a_guess(sent.model):
            self._lacks_responses = True
            return "The endpoint has no Responses API, so the proxy went back to Chat Completions."

        change = None
        if failure.kind != "overflow":
            change = self._learn_repair(sent, error, needs, translated) or self._learn_flags(sent, error)
        if not change and not any(self._is_users(sent, name) for name in LIMIT_FIELDS):
            change = needs.output_limit.learn(sent, error, is_overflow=failure.kind == "overflow")
        if change:
            return f"The endpoint refused a request, so the proxy {change}."
        if failure.kind == "request" and (place := self._learn_field(sent, error, needs, translated)):
            return f"The endpoint refused the field {place}, so the proxy left it out."
        return None

    def reply_received(self, sent: ModelRequest, reply: Json) -> None:
        """Take from a whole reply, in the endpoint's dialect, what later requests must give back."""
        if sent.dialect == "chat":
            self._reasoning.keep(reply)

    # Making a repair

    def _needs_of(self, model: str, dialect: Dialect) -> _Needs:
        if (model, dialect) not in self._needs:
            facts = [fact for fact in request_facts().repairs if dialect in fact.dialects]
            known = {fact for fact in facts if fact.is_known_for(self._provider, model)}
            drops = [fact for fact in facts if fact in known and fact.repair == "drop-fields"]
            places = [FieldPlace(name) for fact in drops for name in fact.fields]
            self._needs[model, dialect] = _Needs(known.difference(drops), dict.fromkeys(places))
        return self._needs[model, dialect]

    def _repaired(self, request: ModelRequest, fact: RepairFact) -> Json:
        """The request's body with one repair made, or the body itself if that changes nothing."""
        if fact.repair == "rename-field":
            return self._renamed(request, *fact.fields)
        if fact.repair == "return-reasoning":
            return self._reasoning.return_reasoning(request)
        if fact.repair == "use-responses":  # The relay makes this one, by `required_dialect`.
            return request.body
        return _EDITS[fact.repair](request)

    def _renamed(self, request: ModelRequest, old: str, new: str) -> Json:
        value = request.body.get(old)
        if self._settings and old == "max_tokens" and old not in self._settings.extra_body:
            # `with_settings` spells the user's limit as the request does, so the request must have one.
            value = self._settings.sampling.get(old, value)
        elif self._is_users(request, old):
            return request.body
        return request.body if value is None else merged_fields(request.body, {old: None, new: value})

    def _changed(self, request: ModelRequest, body: Json, change: str | None) -> ModelRequest:
        """The request with another body. If that is a change and has words, it goes in `notes`."""
        if body is request.body:
            return request
        if change:
            self._note(change)
        return replace(request, body=body)

    def _note(self, change: str) -> None:
        note = f"For this endpoint, the proxy {change}."
        if note not in self.notes:
            self.notes.append(note)

    def _caller_knows_endpoint(self, request: ModelRequest, translated: bool) -> bool:
        """Whether the call goes to the one maker of its dialect, whose errors the agent handles itself."""
        return self._endpoint.native and not translated and request.dialect != "chat"

    def _is_users(self, request: ModelRequest, name: str) -> bool:
        """Whether the user gave a field its value."""
        settings = self._settings
        if settings is None:
            return False
        if settings.effort and name in fields.EFFORT_FIELDS:
            return True
        chosen = with_settings(replace(request, body={}), settings.sampling, settings.extra_body)
        names = {*chosen, *(key for value in chosen.values() if isinstance(value, dict) for key in value)}
        return name in names

    # Learning from an error. Each returns what it learned, or None.

    def _learn_repair(self, sent: ModelRequest, error: str, needs: _Needs, translated: bool) -> str | None:
        """Take up the first repair that the error calls for, and that makes another request of `sent`."""
        for fact in request_facts().repairs:
            if sent.dialect not in fact.dialects or not fact.is_asked_by(error):
                continue
            if fact.repair == "use-responses":
                helps = not self._lacks_responses
            elif fact.repair == "high-effort" and not translated and self._is_users(sent, "effort"):
                helps = False  # Only in another dialect may the user's effort have another name.
            else:
                helps = self._repaired(sent, fact) != sent.body
            if helps:
                if fact.repair == "rename-field":  # Forget the opposite one.
                    needs.repairs -= {other for other in needs.repairs if other.fields == fact.fields[::-1]}
                needs.repairs.add(fact)
                return fact.note
        return None

    def _moved_on_a_guess(self, model: str) -> bool:
        return self._endpoint.guessed and self.required_dialect(model) is not None

    def _learn_flags(self, sent: ModelRequest, error: str) -> str | None:
        """Leave out the beta flags that the error names, or else all that Bedrock does not take."""
        facts = request_facts().beta_flags
        if sent.dialect != "anthropic" or not re.search(facts.errors, error, re.I):
            return None
        flags = self._sent_flags
        taken = facts.taken_by("aws", flags)
        refused = (
            [flag for flag in flags if flag in error]
            or [flag for flag in flags if flag not in taken]
            or flags
        )
        self._refused_flags.update(refused)
        return f"leaves out the beta flags {', '.join(refused)}" if refused else None

    def _learn_field(
        self, sent: ModelRequest, error: str, needs: _Needs, translated: bool
    ) -> FieldPlace | None:
        """Leave out a field that the error names. One whose absence did not end the same error goes back."""
        suspects = self._suspects(sent, error, translated)
        if place := next((each for each in suspects if (each, error) not in needs.not_the_cause), None):
            needs.dropped[place] = error
            return place
        for in_vain in [each for each, cause in needs.dropped.items() if cause == error]:
            del needs.dropped[in_vain]
            needs.not_the_cause.add((in_vain, error))
        return None

    def _suspects(self, sent: ModelRequest, error: str, translated: bool) -> Iterator[FieldPlace]:
        """The fields of `sent` that the error may be about and that may go, the likeliest first."""
        wording = request_facts().fields
        places = [place for path in wording.unknown_paths(error) for place in fields.places_for(sent, path)]
        # An error about one of the messages may use a word such as "thinking" for a part of that message.
        if not re.match(r"\W*(messages|input|contents)[.\[]\d", error):
            # The proxy chose a translated call's fields itself, and so gives one up at a mere mention.
            names = wording.named_in(error, fields.OPTIONAL_FIELDS, as_refused=not translated)
            names += wording.named_in(error, ["stream_options"], as_refused=False)
            places += [fields.setting_place(sent, name) for name in names]
        for place in places:
            is_required = sent.dialect == "anthropic" and place.name == "max_tokens"
            is_present = fields.without_field(sent.body, place) is not sent.body
            if is_present and not is_required and not self._is_users(sent, place.name):
                yield place


def _provider_of(endpoint: Endpoint) -> str:
    """The name of the built-in provider that has the endpoint's host, or else the endpoint's own."""
    hosts = {api.host for api in endpoint.apis.values()}
    for name, provider in load_table().items():
        if hosts.intersection(urlsplit(url).netloc for url in provider.urls.values()):
            return endpoint.provider if provider.key_optional else name  # Anything may be on a local port.
    return endpoint.provider
